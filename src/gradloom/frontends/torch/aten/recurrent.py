"""Recurrent layers, as scans over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradloom.frontends.torch.aten.table import operators
from gradloom.nn import functional as F
from gradloom.tensors.ops.maths import tanh
from gradloom.tensors.ops.shapes import concatenate, split, stack
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.scan import scan

Memory: TypeAlias = tuple[Tensor, ...]
# From the input's product, the hidden state's product and the memory, to the next memory.
Cell: TypeAlias = Callable[[Tensor, Tensor, Memory], Memory]


def _lstm(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    admit, keep, candidate, show = split(from_input + from_hidden, 4, axis=-1)
    cell = F.sigmoid(keep) * memory[1] + F.sigmoid(admit) * tanh(candidate)
    return F.sigmoid(show) * tanh(cell), cell


def _gru(from_input: Tensor, from_hidden: Tensor, memory: Memory) -> Memory:
    input_reset, input_keep, input_new = split(from_input, 3, axis=-1)
    hidden_reset, hidden_keep, hidden_new = split(from_hidden, 3, axis=-1)
    candidate = tanh(input_new + F.sigmoid(input_reset + hidden_reset) * hidden_new)
    return (candidate + F.sigmoid(input_keep + hidden_keep) * (memory[0] - candidate),)


def _direction(
    cell: Cell, x: Tensor, start: Memory, weights: Sequence[Tensor], has_biases: bool, reverse: bool
) -> Any:
    """The weights are those of the input and the hidden state, their biases, and a projection."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    if cell is not _gru and input_bias is not None:  # its step only adds the two products
        input_bias, hidden_bias = input_bias + hidden_bias, None

    def step(memory: Memory, from_input: Tensor) -> tuple[Memory, Tensor]:
        hidden, *others = cell(from_input, F.linear(memory[0], weights[1], hidden_bias), memory)
        if len(weights) % 2:
            hidden = F.linear(hidden, weights[-1])
        return (hidden, *others), hidden

    return scan(step, start, F.linear(x, weights[0], input_bias), reverse=reverse)


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    starts = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    x = x.swapaxes(0, 1) if batch_first else x
    finals: list[Memory] = []
    for layer in range(layers):
        if layer and dropout:
            x = F.dropout(x, dropout, training)
        outputs = []
        for direction in range(directions):
            at = len(finals)
            start, own = tuple(part[at] for part in starts), weights[at * count : (at + 1) * count]
            final, output = _direction(cell, x, start, own, has_biases, direction == 1)
            finals.append(final)
            outputs.append(output)
        x = concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(stack, zip(*finals, strict=True))]


operators(
    {
        "lstm.input": functools.partial(_layers, _lstm),
        "gru.input": functools.partial(_layers, _gru),
        "rnn_tanh.input": functools.partial(_layers, lambda a, b, _: (tanh(a + b),)),
        "rnn_relu.input": functools.partial(_layers, lambda a, b, _: (F.relu(a + b),)),
    }
)
