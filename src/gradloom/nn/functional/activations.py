"""Activations, softmax and dropout."""

import math
import numbers

from gradloom.dtypes import Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.nn.functional.windows import extent_of
from gradloom.tensors.ops import maths
from gradloom.tensors.ops.arithmetic import maximum, minimum, where
from gradloom.tensors.ops.attention import softmax_gradient
from gradloom.tensors.ops.maths import as_float, erf, exp, expm1, log, log1p
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.randomness import uniform
from gradloom.tensors.ops.shapes import recomputed
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor

# GELU's tanh form is x * sigmoid(x * (linear + cubic * x²)), since 1 + tanh(u) = 2 sigmoid(2u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
# Below this the gate is exactly 0. A bound there keeps -inf from being multiplied by it.
_GELU_CLOSED = -11.0
_GELU_LARGEST_FACTOR = 1e3  # of the gate's slope, which is exactly 0 where a factor is larger


@fused
def relu(input: TensorLike) -> Tensor:
    """`max(x, 0)`."""
    x = as_tensor(input)
    # The rule looks at the result, which the next layer keeps anyway, so `x` need not be stored.
    return with_gradient(
        where(x <= 0, 0, x), (x, lambda gradient, result: where(result <= 0, 0, gradient))
    )


@in_float32("input")
@fused
def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_float(input)

    def rule(gradient: Tensor, result: Tensor) -> Tensor:
        # As in relu, the result tells the sign, unless the slope turns it round.
        return where((x if negative_slope < 0 else result) > 0, gradient, gradient * negative_slope)

    return with_gradient(where(x > 0, x, x * negative_slope), (x, rule))


@in_float32("input")
@fused
def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    x = as_float(input)
    # Clipped, or the branch that is not taken would overflow, and make the gradient NaN.
    return where(x > 0, x, alpha * expm1(x.clip(max=0)))


@in_float32("input", "weight")
@fused
def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with slopes that are learnt: one, or one for each channel of the last axis."""
    x, slopes = as_float(input), as_float(weight)
    if slopes.size != 1 and slopes.shape != x.shape[-1:]:
        raise ShapeError(
            f"prelu takes one slope, or one a channel, but got shape {slopes.shape} for an input "
            f"of shape {x.shape}. Channels come last."
        )
    return where(x > 0, x, x * (slopes.reshape(()) if slopes.size == 1 else slopes))


@fused
def relu6(input: TensorLike) -> Tensor:
    """`min(max(x, 0), 6)`."""
    x = as_tensor(input)
    return where(x <= 0, 0, where(x >= 6, 6, x))


@in_float32("input")
@fused
def hardsigmoid(input: TensorLike) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(as_float(input) + 3) / 6


@in_float32("input")
@fused
def hardswish(input: TensorLike) -> Tensor:
    """`x * hardsigmoid(x)`."""
    x = as_float(input)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        # The product rule would take two divisions, in the epilogue of a convolution's gradient.
        return where(x <= -3, 0, where(x >= 3, gradient, gradient * (x * (1 / 3) + 0.5)))

    return with_gradient(where(x <= -3, 0, x * hardsigmoid(x)), (x, rule))


@in_float32("input")
@fused
def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    x = as_float(input)
    scaled = x * beta
    curve = maximum(scaled, 0) + log1p(exp(-abs(scaled)))
    curve = with_gradient(curve, (scaled, lambda gradient, _: gradient * sigmoid(scaled)))
    return curve / beta if threshold == math.inf else where(scaled > threshold, x, curve / beta)


@in_float32("input")
@fused
def mish(input: TensorLike) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = as_float(input)
    return x * tanh(softplus(x))


def tanh(input: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return maths.tanh(input)


@in_float32("input")
@fused
def sigmoid(input: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    x = as_float(input)
    decay = exp(-abs(x))  # at most 1, whereas exp(-x) would overflow below -88
    return with_gradient(
        where(x < 0, decay, 1) / (1 + decay),
        (x, lambda gradient, result: gradient * result * (1 - result)),
    )


@in_float32("input")
@fused
def silu(input: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_float(input)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        again = recomputed(x)  # cheaper than writing the gate to memory and reading it back
        gate = sigmoid(again)
        return gradient * gate * (1 + again * (1 - gate))

    return with_gradient(x * sigmoid(x), (x, rule))


@in_float32("input")
@fused
def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's share below `x`. "tanh" is GPT-2's approximation."""
    if approximate not in ("none", "tanh"):
        raise UsageError(f"GELU's approximate is 'none' or 'tanh', but got {approximate!r}.")
    x = as_float(input)

    # This is the epilogue of a transformer's largest products, so every operation shows in a step.
    def gate(x: Tensor) -> Tensor:
        if approximate == "none":
            return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
        # The exponential may be infinite, so a second derivative must not go through it.
        exponent = x * (-_GELU_LINEAR - _GELU_CUBIC * (x * x))
        return with_gradient(
            1 / (1 + exp(exponent)),
            (exponent, lambda gradient, result: gradient * result * (result - 1)),
        )

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        # Computing the gate again is cheaper than storing it and reading it back.
        again = maximum(recomputed(x), _GELU_CLOSED)
        opened = gate(again)
        if approximate == "tanh":
            slope = opened * (1 - opened)
            factor = again * (_GELU_LINEAR + 3 * _GELU_CUBIC * (again * again))
        else:
            slope, factor = exp(-0.5 * (again * again)), again * (1 / math.sqrt(2 * math.pi))
        return gradient * (opened + slope * minimum(factor, _GELU_LARGEST_FACTOR))

    # The gate is the same as in the rule, so a kernel that makes both computes it once.
    bounded = maximum(x, _GELU_CLOSED)
    return with_gradient(bounded * gate(bounded), (x, rule))


@in_float32("input")
@fused
def softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """`exp(x)`, divided by its sum along `dim`."""
    x = as_float(input)
    weights = exp(x - x.max(dim, keepdims=True))
    return with_gradient(
        weights * (1 / weights.sum(dim, keepdims=True)),
        (x, lambda gradient, result: softmax_gradient(gradient, result, dim)),
    )


@in_float32("input")
@fused
def log_softmax(input: TensorLike, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    x = as_float(input)
    shifted = x - x.max(dim, keepdims=True)
    return with_gradient(
        shifted - log(exp(shifted).sum(dim, keepdims=True)),
        (x, lambda gradient, result: gradient - exp(result) * gradient.sum(dim, keepdims=True)),
    )


def check_probability(p: float) -> None:
    if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
        raise UsageError(f"A dropout probability is a number from 0 to 1, but got {p!r}.")


def dropout_factors(shape: Shape, p: float) -> Tensor | None:
    """What dropout multiplies by; None if that is 1 everywhere."""
    check_probability(p)
    return where(uniform(size=shape) < p, 0, _kept_scale(p)) if p else None


def _kept_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@in_float32("input")
@fused
def dropout(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    check_probability(p)
    x = as_tensor(input)
    if not training or p == 0:
        return x
    return where(uniform(size=x.shape) < p, 0, x * _kept_scale(p))


@in_float32("input")
@fused
def channel_dropout(rank: int, input: TensorLike, p: float, training: bool) -> Tensor:
    check_probability(p)
    x = as_tensor(input)
    extent_of(f"dropout{rank}d", x, rank)
    if not training or p == 0:
        return x
    is_dropped = uniform(size=(len(x), *(1,) * rank, x.shape[-1])) < p
    return where(is_dropped, 0, x * _kept_scale(p))


def dropout1d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of [batch, length, channels]."""
    return channel_dropout(1, input, p, training)


def dropout2d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of [batch, height, width, channels]."""
    return channel_dropout(2, input, p, training)


def dropout3d(input: TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of [batch, depth, height, width, channels]."""
    return channel_dropout(3, input, p, training)
