"""Branches, loops and sequences. Only Scan is a loop on the device; the rest run on the host."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gradloom.frontends.onnx.elements import UnsupportedError
from gradloom.frontends.onnx.graph import Body
from gradloom.frontends.onnx.operators.shapes import split_into
from gradloom.frontends.onnx.operators.table import (
    AsIs,
    Call,
    Static,
    Value,
    as_numbers,
    on_device,
    one,
    operator,
)
from gradloom.tensors.context import context
from gradloom.tensors.ops.shapes import concatenate, moveaxis, stack
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.scan import scan

Tensors = list[Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]

_LONGEST_SEQUENCE = 65_536


def over_steps(
    step: Step, carry: Tensors, sequences: Tensors, *, reverse: bool = False, unroll: bool = False
) -> tuple[Tensors, Tensors]:
    """`gl.scan`, which is unrolled inside another, since those do not nest."""
    if not (unroll or context.is_scanning):
        return scan(step, carry, sequences, reverse=reverse)
    order, rows = -1 if reverse else 1, []
    for at in range(len(sequences[0]))[::order]:
        carry, outputs = step(carry, [x[at] for x in sequences])
        rows.append(outputs)
    return carry, [stack(column) for column in zip(*rows[::order], strict=True)]


@operator("If")
def if_(
    condition: Static, *, then_branch: Body, else_branch: Body, call: Call
) -> tuple[Value, ...]:
    return tuple(call.run(then_branch if one(condition) else else_branch, []))


@operator("Loop")
def loop(
    most_steps: Static = None, condition: Static = None, *carry: AsIs, body: Body, call: Call
) -> tuple[Value, ...]:
    goes_on, carried, rows = condition is None or one(condition), list(carry), []
    for step in itertools.count() if most_steps is None else range(one(most_steps)):
        if not goes_on:
            break
        wish, *results = call.run(body, [np.array(step, np.int64), np.array(True), *carried])
        goes_on = condition is None or one(as_numbers(wish))
        carried = results[: len(carry)]
        rows.append([on_device(x) for x in results[len(carry) :]])
    if not rows and any(call.node.outputs[len(carry) :]):
        raise UnsupportedError("It takes no step, so the shapes of its outputs are unknown.")
    return *carried, *(stack(column) for column in zip(*rows, strict=True))


@operator("Scan")
def scan_(
    *operands: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    call: Call,
) -> tuple[Tensor, ...]:
    carried = len(operands) - num_scan_inputs

    def step(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        results = [on_device(x) for x in call.run(body, [*carry, *items])]
        return results[:carried], results[carried:]

    sequences = [
        moveaxis(x, axis or 0, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in itertools.zip_longest(
            operands[carried:], scan_input_axes, scan_input_directions
        )
    ]
    carry, stacked = over_steps(step, list(operands[:carried]), sequences)
    outputs = itertools.zip_longest(stacked, scan_output_axes, scan_output_directions)
    return *carry, *(moveaxis(x[:: -1 if back else 1], 0, axis or 0) for x, axis, back in outputs)


@operator("SequenceEmpty")
def empty_sequence(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct_sequence(*items: AsIs) -> list[Value]:
    return list(items)


@operator("SequenceInsert")
def insert(sequence: AsIs, item: AsIs, position: Static = None) -> list[Value]:
    at = len(sequence) if position is None else one(position)
    return [*sequence[:at], item, *sequence[at:]]


@operator("SequenceAt")
def item_at(sequence: AsIs, position: Static) -> Value:
    return sequence[one(position)]


@operator("SequenceLength")
def sequence_length(sequence: AsIs) -> Value:
    return np.array(len(sequence), np.int64)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Static = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if isinstance(split, list):
        return split_into(x, split, axis)
    count = math.ceil(x.shape[axis] / (split or 1))
    if count > _LONGEST_SEQUENCE:
        raise UnsupportedError(f"It makes {count:,} parts, and the limit is {_LONGEST_SEQUENCE:,}.")
    parts = split_into(x, [split or 1] * count, axis)
    return parts if keepdims or split else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence")
def join_sequence(sequence: AsIs, *, axis: int, new_axis: int = 0) -> Tensor:
    parts = [on_device(x) for x in sequence]
    return stack(parts, axis) if new_axis else concatenate(parts, axis)
