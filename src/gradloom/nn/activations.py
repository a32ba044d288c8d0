"""Activations and dropout as layers. `inplace` is accepted and unused: tensors never change."""

import math
from typing import Any, ClassVar

from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.nn.functional.activations import channel_dropout
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class Identity(Module):
    """Passes its input on. It can stand in for a layer that is not wanted."""

    def __init__(self, *unused: Any, **unused_keywords: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class ReLU(Module):
    """Turns negative elements into zeros."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.relu(input)


class LeakyReLU(Module):
    """Multiplies negative elements by `negative_slope`."""

    _argument_names = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = checked_number(
            self, "negative_slope", negative_slope, lowest=-math.inf
        )

    def forward(self, input: TensorLike) -> Tensor:
        return F.leaky_relu(input, self.negative_slope)


class ELU(Module):
    """Bends negative elements towards `-alpha`, along an exponential."""

    _argument_names = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = checked_number(self, "alpha", alpha, lowest=-math.inf)

    def forward(self, input: TensorLike) -> Tensor:
        return F.elu(input, self.alpha)


class ReLU6(Module):
    """Limits elements to the range from 0 to 6."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.relu6(input)


class Hardsigmoid(Module):
    """A sigmoid of straight lines, which rises from -3 to 3."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardsigmoid(input)


class Hardswish(Module):
    """x * hardsigmoid(x)"""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.hardswish(input)


class Mish(Module):
    """x * tanh(softplus(x))"""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.mish(input)


class PReLU(Module):
    """Multiplies negative elements by a slope that is learnt: one, or one for each channel."""

    _argument_names = ("num_parameters", "init")

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = checked_size(self, "num_parameters", num_parameters)
        self.init = checked_number(self, "init", init, lowest=-math.inf)
        self.weight = initial.constant((self.num_parameters,), self.init)

    def forward(self, input: TensorLike) -> Tensor:
        return F.prelu(input, self.weight)


class Softplus(Module):
    """log(1 + exp(beta * x)) / beta, a smooth ReLU."""

    _argument_names = ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = checked_number(self, "beta", beta, lowest=-math.inf)
        self.threshold = checked_number(self, "threshold", threshold, lowest=-math.inf)

    def forward(self, input: TensorLike) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Sigmoid(Module):
    """1 / (1 + exp(-x))"""

    def forward(self, input: TensorLike) -> Tensor:
        return F.sigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.tanh(input)


class SiLU(Module):
    """x * sigmoid(x), also called swish."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.silu(input)


class _AlongAxis(Module):
    _argument_names = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        (self.dim,) = whole_numbers(f"{type(self).__name__}'s axes", [dim])


class Softmax(_AlongAxis):
    """Scores to probabilities, along one axis."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongAxis):
    """Scores to log probabilities, along one axis."""

    def forward(self, input: TensorLike) -> Tensor:
        return F.log_softmax(input, self.dim)


class GELU(Module):
    """Weights each element by the normal distribution function, exact or in its "tanh" form."""

    _argument_names = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        check_choice(self, "approximate", approximate, "none", "tanh")
        self.approximate = approximate

    def forward(self, input: TensorLike) -> Tensor:
        return F.gelu(input, self.approximate)


class Dropout(Module):
    """In train mode, zeroes each element with probability `p` and scales up the others."""

    _argument_names = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = checked_number(self, "p", p, highest=1)

    def forward(self, input: TensorLike) -> Tensor:
        # The mode is read only if it matters, which spares compiled functions a second trace.
        return F.dropout(input, self.p, self.p > 0 and self.training)


class _ChannelDropout(Dropout):
    _rank: ClassVar[int]

    def forward(self, input: TensorLike) -> Tensor:
        return channel_dropout(self._rank, input, self.p, self.p > 0 and self.training)


class Dropout1d(_ChannelDropout):
    """Dropout of whole channels of [batch, length, channels]."""

    _rank = 1


class Dropout2d(_ChannelDropout):
    """Dropout of whole channels of [batch, height, width, channels]."""

    _rank = 2


class Dropout3d(_ChannelDropout):
    """Dropout of whole channels of [batch, depth, height, width, channels]."""

    _rank = 3
