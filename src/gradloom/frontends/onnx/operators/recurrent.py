"""RNN, GRU and LSTM, as functions of their weights. ONNX's gates are not in PyTorch's order."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from gradloom.frontends.onnx.elements import UnsupportedError
from gradloom.frontends.onnx.operators.control import Tensors, over_steps
from gradloom.frontends.onnx.operators.table import operator
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, zeros
from gradloom.tensors.ops.shapes import split, stack
from gradloom.tensors.tensor import Tensor

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Tensor], Tensor]
# From the direction's number, the input's share of the gates and the state, to the next state.
Cell: TypeAlias = Callable[[int, Tensor, Tensors], Tensors]

_ACTIVATIONS: dict[str, Activation] = {"sigmoid": F.sigmoid, "tanh": F.tanh, "relu": F.relu}


def _functions(names: Sequence[str] | None, usual: list[str], way: int) -> list[Activation]:
    chosen = names[way * len(usual) :][: len(usual)] if names else usual
    if unknown := [name for name in chosen if name.lower() not in _ACTIVATIONS]:
        raise UnsupportedError(f"gradloom has no recurrent layer with {unknown[0][:30]!r}.")
    return [_ACTIVATIONS[name.lower()] for name in chosen]


def _biases(biases: Tensor | None, weights: Tensor) -> list[Tensor]:
    """Those of the input and of the state, each [directions, gates * hidden]."""
    both = zeros((len(weights), 2 * weights.shape[1]), weights.dtype) if biases is None else biases
    return split(both, 2, axis=1)


def _run(
    cell: Cell,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    starts: Sequence[Tensor | None],
    width: int,
    direction: str,
    layout: int,
) -> tuple[Tensor, ...]:
    """The output at every step, and then each part of the last state."""
    x = x.swapaxes(0, 1) if layout else x  # [steps, batch, features]
    blank = zeros((len(weights), x.shape[1], width), x.dtype)
    states = [blank if s is None else s.swapaxes(0, 1) if layout else s for s in starts]
    masks = [] if lengths is None else [(arange(len(x))[:, None] < lengths)[..., None]]
    outputs, ends = [], []
    for way in range(len(weights)):

        def step(state: Tensors, items: Tensors, way: int = way) -> tuple[Tensors, Tensors]:
            following = cell(way, items[0], state)
            if not masks:
                return following, following[:1]
            # Past the end of its sequence, an example keeps its state and puts out zeros.
            kept = [where(items[1], new, old) for new, old in zip(following, state, strict=True)]
            return kept, [where(items[1], following[0], 0)]

        end, (output,) = over_steps(
            step,
            [state[way] for state in states],
            [F.linear(x, weights[way], bias[way]), *masks],
            reverse=way == 1 or direction == "reverse",
        )
        outputs.append(output)
        ends.append(end)
    lasts = [stack(parts, layout) for parts in zip(*ends, strict=True)]
    every = stack(outputs, 1)  # [steps, directions, batch, hidden]
    return every.transpose(2, 0, 1, 3) if layout else every, *lasts


@operator("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: list[str] | None = None,
) -> tuple[Tensor, ...]:
    by_way = list(recurrences)

    def cell(way: int, given: Tensor, state: Tensors) -> Tensors:
        (activate,) = _functions(activations, ["tanh"], way)
        return [activate(given + F.linear(state[0], by_way[way]))]

    of_input, of_state = _biases(biases, weights)
    bias, width = of_input + of_state, recurrences.shape[-1]
    return _run(cell, x, weights, bias, lengths, [hidden], width, direction, layout)


@operator("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: list[str] | None = None,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    width, (of_input, of_state) = recurrences.shape[-1], _biases(biases, weights)
    # For each direction, the weight and the bias of the two gates, and those of the candidate.
    gates = [(w[: 2 * width], b[: 2 * width]) for w, b in zip(recurrences, of_state, strict=True)]
    news = [(w[2 * width :], b[2 * width :]) for w, b in zip(recurrences, of_state, strict=True)]

    def cell(way: int, given: Tensor, state: Tensors) -> Tensors:
        (old,), (gate, activate) = state, _functions(activations, ["sigmoid", "tanh"], way)
        update, reset = split(gate(given[:, : 2 * width] + F.linear(old, *gates[way])), 2, 1)
        if linear_before_reset:
            recalled = reset * F.linear(old, *news[way])
        else:
            recalled = F.linear(reset * old, *news[way])
        return [(1 - update) * activate(given[:, 2 * width :] + recalled) + update * old]

    return _run(cell, x, weights, of_input, lengths, [hidden], width, direction, layout)


@operator("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: list[str] | None = None,
    input_forget: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    by_way = list(recurrences)
    peeks = [] if peepholes is None else [split(row, 3) for row in peepholes]

    def cell(way: int, given: Tensor, state: Tensors) -> Tensors:
        gate, activate, finish = _functions(activations, ["sigmoid", "tanh", "tanh"], way)
        write, read, keep, new = split(given + F.linear(state[0], by_way[way]), 4, 1)
        if peeks:
            write, keep = write + peeks[way][0] * state[1], keep + peeks[way][2] * state[1]
        held = gate(keep) * state[1] + gate(write) * activate(new)
        return [gate(read + peeks[way][1] * held if peeks else read) * finish(held), held]

    of_input, of_state = _biases(biases, weights)
    bias, width = of_input + of_state, recurrences.shape[-1]
    return _run(cell, x, weights, bias, lengths, [hidden, memory], width, direction, layout)
