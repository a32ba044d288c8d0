"""One step of each recurrent layer: its equations, and a layer that takes that step alone."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from gradloom.errors import ShapeError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import check_choice, checked_size
from gradloom.nn.module import Module
from gradloom.tensors.ops.creation import zeros
from gradloom.tensors.ops.maths import as_float, tanh
from gradloom.tensors.ops.shapes import split
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor

# What one step hands to the next, each [batch, hidden_size]. The first is also the step's output.
Memory: TypeAlias = tuple[Tensor, ...]

NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": tanh,
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "softmax": F.softmax,
    "linear": as_tensor,
}


def lstm_step(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    admit, keep, candidate, show = split(from_input + from_hidden, 4, axis=-1)
    cell = F.sigmoid(keep) * memory[1] + F.sigmoid(admit) * tanh(candidate)
    return F.sigmoid(show) * tanh(cell), cell


def gru_step(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    input_reset, input_keep, input_new = split(from_input, 3, axis=-1)
    hidden_reset, hidden_keep, hidden_new = split(from_hidden, 3, axis=-1)
    candidate = tanh(input_new + F.sigmoid(input_reset + hidden_reset) * hidden_new)
    return (candidate + F.sigmoid(input_keep + hidden_keep) * (memory[0] - candidate),)


class Cell(Module):
    """What the cells share. Each of them adds `_step`."""

    _argument_names: ClassVar[tuple[str, ...]] = ("input_size", "hidden_size")
    _gates: ClassVar[int]
    _memories: ClassVar[int] = 1

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size = checked_size(self, "input_size", input_size)
        self.hidden_size = checked_size(self, "hidden_size", hidden_size)
        rows, bound = self._gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        self.weight_ih = initial.uniform((rows, self.input_size), bound)
        self.weight_hh = initial.uniform((rows, self.hidden_size), bound)
        self.bias_ih = initial.uniform((rows,), bound) if bias else None
        self.bias_hh = initial.uniform((rows,), bound) if bias else None

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "bias": self.bias_ih is not None}

    def _step(self, from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
        """The next memory, given both products, each [batch, gates * hidden_size]."""
        raise NotImplementedError

    @fused
    def forward(self, input: TensorLike, hx: Any = None) -> Any:
        """The next state [batch, hidden_size], or an LSTM's pair, for [batch, input_size]."""
        x = as_float(input)
        shape, count = (*x.shape[:-1], self.hidden_size), self._memories
        if hx is None:
            memory = (zeros(shape),) * count
        else:
            memory = tuple(
                map(as_float, hx if count > 1 and isinstance(hx, tuple | list) else [hx])
            )
        shapes = [part.shape for part in memory]
        if x.shape[-1:] != (self.input_size,) or shapes != [shape] * count:
            state = "a state" if count == 1 else "a pair (hidden, cell), each"
            raise ShapeError(
                f"{type(self).__name__} expects an input [batch, {self.input_size}] and {state} "
                f"[batch, {self.hidden_size}], but got shapes {x.shape} and {shapes}."
            )
        from_hidden = F.linear(memory[0], self.weight_hh, self.bias_hh)
        memory = self._step(F.linear(x, self.weight_ih, self.bias_ih), from_hidden, memory)
        return memory[0] if count == 1 else memory


class RNNCell(Cell):
    """One step of an RNN."""

    _argument_names = (*Cell._argument_names, "nonlinearity")
    _gates = 1

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        check_choice(self, "nonlinearity", nonlinearity, *NONLINEARITIES)
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias)

    def _step(self, from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
        return (NONLINEARITIES[self.nonlinearity](from_input + from_hidden),)


class LSTMCell(Cell):
    """One step of an LSTM. Its state is a pair, (hidden, cell)."""

    _gates = 4
    _memories = 2
    _step = staticmethod(lstm_step)


class GRUCell(Cell):
    """One step of a GRU."""

    _gates = 3
    _step = staticmethod(gru_step)
