"""Recurrent layers over sequences [batch, time, features].

A step is traced once and scanned, so compiling takes no longer for a long sequence.
"""

import math
from typing import Any, ClassVar

from gradloom.dtypes import Shape
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.cells import NONLINEARITIES, Memory, gru_step, lstm_step
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.nn.module import Module
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, zeros
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import concatenate, stack
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.scan import scan


class Recurrent(Module):
    """What the recurrent layers share. Each of them adds `_step`."""

    _argument_names: ClassVar[tuple[str, ...]] = (
        "input_size",
        "hidden_size",
        "num_layers",
        "dropout",
        "bidirectional",
    )
    _gates: ClassVar[int]
    _memories: ClassVar[int] = 1
    # Whether a step only ever adds its two products, so that their biases can be added early.
    _joins_biases: ClassVar[bool] = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_choice(self, "batch_first", batch_first, True)
        self.input_size = checked_size(self, "input_size", input_size)
        self.hidden_size = hidden = checked_size(self, "hidden_size", hidden_size)
        self.num_layers = checked_size(self, "num_layers", num_layers)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.bias, self.bidirectional = bool(bias), bool(bidirectional)
        rows, bound = self._gates * hidden, 1 / math.sqrt(hidden)
        for layer in range(self.num_layers):
            inputs = hidden * (1 + self.bidirectional) if layer else self.input_size
            shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, initial.uniform(shape, bound))

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "bias": self.bias}

    def _suffixes(self, layer: int) -> list[str]:
        """How the names of a layer's parameters end, for each of its directions."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _step(self, from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
        """The next memory, given both products, each [batch, gates * hidden_size]."""
        raise NotImplementedError

    def forward(
        self, input: TensorLike, hx: Any = None, lengths: TensorLike = None
    ) -> tuple[Tensor, Any]:
        """The output [batch, time, directions * hidden_size], and the final state.

        A state is [layers * directions, batch, hidden_size], or for an LSTM a pair of them.
        Steps from a sequence's `lengths` on leave its state alone, and give zeros.
        The batch axis may be left out everywhere.
        """
        x = self._checked_input(input)
        starts = self._checked_state(hx, x.shape[:-2])
        counts = None if lengths is None else self._checked_lengths(lengths, x.shape[:-2])
        output, *finals = self._run(x, starts, counts)
        return output, finals[0] if self._memories == 1 else tuple(finals)

    @fused
    def _run(self, x: Tensor, starts: Memory, lengths: Tensor | None) -> list[Tensor]:
        *leading, time, _ = x.shape
        batch = math.prod(leading)
        x = x.reshape(batch, time, self.input_size).swapaxes(0, 1)
        is_real = None if lengths is None else arange(time)[:, None, None] < lengths.reshape(-1, 1)
        finals: list[Memory] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                start = tuple(part[len(finals)].reshape(batch, self.hidden_size) for part in starts)
                final, output = self._direction(x, start, is_real, suffix)
                finals.append(final)
                outputs.append(output)
            x = concatenate(outputs, -1)
        states = [stack(parts).reshape(starts[0].shape) for parts in zip(*finals, strict=True)]
        return [x.swapaxes(0, 1).reshape(*leading, time, x.shape[-1]), *states]

    def _direction(
        self, x: Tensor, start: Memory, is_real: Tensor | None, suffix: str
    ) -> tuple[Memory, Tensor]:
        """One layer in one direction, over [time, batch, features]."""
        input_weight, hidden_weight, input_bias, hidden_bias = (
            getattr(self, name + suffix, None)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        if self._joins_biases and input_bias is not None:
            input_bias, hidden_bias = input_bias + hidden_bias, None

        def step(memory: Memory, items: tuple[Tensor, ...]) -> tuple[Memory, Tensor]:
            new = self._step(items[0], F.linear(memory[0], hidden_weight, hidden_bias), memory)
            if is_real is None:
                return new, new[0]
            kept = tuple(where(items[1], *pair) for pair in zip(new, memory, strict=True))
            return kept, where(items[1], new[0], 0)

        from_input = F.linear(x, input_weight, input_bias)  # one product for all the steps
        sequences = (from_input,) if is_real is None else (from_input, is_real)
        final, output = scan(step, start, sequences, reverse=suffix.endswith("reverse"))
        return final, output

    def _checked_input(self, input: TensorLike) -> Tensor:
        x, name = as_float(input), type(self).__name__
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[-2]:
            if x.ndim != 3:
                remedy = "Put an nn.Embedding before it for ids, or add an axis with x[..., None]."
            elif x.shape[-2]:
                remedy = f"Use nn.{name}({x.shape[-1]}, {self.hidden_size})."
            else:
                remedy = "Give it at least one step."
            raise ShapeError(
                f"{name} expects sequences [batch, time, {self.input_size}], but got shape "
                f"{x.shape}. {remedy}"
            )
        return x

    def _checked_state(self, given: Any, batch: Shape) -> Memory:
        shape = (self.num_layers * (1 + self.bidirectional), *batch, self.hidden_size)
        if given is None:
            return (zeros(shape),) * self._memories
        is_pair = self._memories > 1 and isinstance(given, tuple | list)
        parts = tuple(map(as_float, given if is_pair else [given]))
        if [part.shape for part in parts] != [shape] * self._memories:
            what = "an initial state" if self._memories == 1 else "a pair (hidden, cell), each"
            raise ShapeError(
                f"{type(self).__name__} expects {what} of shape {shape}, which is [layers * "
                f"directions, batch, hidden_size], but got "
                f"{' and '.join(str(part.shape) for part in parts)}. Pass None for zeros."
            )
        return parts

    def _checked_lengths(self, given: TensorLike, batch: Shape) -> Tensor:
        lengths, name = as_tensor(given), type(self).__name__
        if lengths.shape != batch:
            raise ShapeError(
                f"{name} expects one length a sequence, {batch}, but got shape {lengths.shape}."
            )
        if lengths.dtype.kind not in "iu":
            raise DTypeError(
                f"{name} expects integer lengths, but got {lengths.dtype}. Convert them with "
                ".astype('int32')."
            )
        return lengths


class RNN(Recurrent):
    """hidden = nonlinearity(weight_ih @ input + bias_ih + weight_hh @ hidden + bias_hh)"""

    _argument_names = (*Recurrent._argument_names, "nonlinearity")
    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_choice(self, "nonlinearity", nonlinearity, *NONLINEARITIES)
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )

    def _step(self, from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
        return (NONLINEARITIES[self.nonlinearity](from_input + from_hidden),)


class LSTM(Recurrent):
    """Long short-term memory. Its state is a pair, (hidden, cell)."""

    _gates = 4
    _memories = 2
    _step = staticmethod(lstm_step)


class GRU(Recurrent):
    """Gated recurrent units. The reset gate applies after the product, as in PyTorch."""

    _gates = 3
    _joins_biases = False
    _step = staticmethod(gru_step)


def _output_and_hidden(layer: Module, result: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(
            f"{type(layer).__name__} takes the pair (output, state) of an RNN, LSTM or GRU, but "
            f"got {type(result).__name__}. Put it right after such a layer."
        )
    output, state = result
    return output, state[0] if isinstance(state, tuple) else state


class EveryStep(Module):
    """After a recurrent layer in a Sequential: its output, [batch, time, features]."""

    def forward(self, result: tuple[Tensor, Any]) -> Tensor:
        return _output_and_hidden(self, result)[0]


class LastStep(Module):
    """After a recurrent layer: its top layer's final hidden state, [batch, features].

    With two directions, each has read the whole sequence.
    """

    def forward(self, result: tuple[Tensor, Any]) -> Tensor:
        output, hidden = _output_and_hidden(self, result)
        directions = output.shape[-1] // hidden.shape[-1]
        return concatenate([hidden[place] for place in range(-directions, 0)], -1)
