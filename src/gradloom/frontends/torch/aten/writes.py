"""What a trace records for a write to a tensor: see tracing/recorder.py."""

from collections.abc import Sequence
from typing import Any

from gradloom.frontends.torch.aten import models  # noqa: F401
from gradloom.frontends.torch.aten.indexing import positions, put
from gradloom.frontends.torch.aten.table import OPERATORS, axis_of, operator, operators
from gradloom.tensors.ops.shapes import concatenate, expand_dims, slice_axis, transpose
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor

_RESHAPES = (
    "alias",
    "view",
    "reshape",
    "flatten.using_ints",
    "unsqueeze",
    "squeeze",
    "squeeze.dim",
)


@operator("assign")
def _assign(state: State, value: Tensor) -> None:
    state.assign(value)


@operator("replace_value")
def _replace_value(old: Tensor, new: Tensor) -> Tensor:
    """`new`, whose gradient goes to `old`."""
    return with_gradient(as_tensor(new), (as_tensor(old), lambda gradient, _: gradient))


@operator("read_view")
def _read_view(base: Tensor, name: str, arguments: Sequence[Any], result: int | None) -> Tensor:
    made = OPERATORS[name](base, *arguments)
    view: Tensor = made if result is None else made[result]
    return view


@operator("write_view")
def _write_view(
    base: Tensor, value: Tensor, name: str, arguments: Sequence[Any], result: int | None
) -> Tensor:
    """`base`, with `value` in the elements that the view shows."""
    if name in _RESHAPES:
        return value.reshape(base.shape)
    if name in ("t", "transpose.int"):
        return _read_view(value, name, arguments, None)
    if name == "permute":
        return transpose(
            value, sorted(range(base.ndim), key=lambda at: arguments[0][at] % base.ndim)
        )
    if name == "select.int":
        return _select_scatter(base, value, *arguments)
    if name == "slice.Tensor":
        return _slice_scatter(base, value, *arguments)
    return put(base, _read_view(positions(base), name, arguments, result), value)


def _slice_scatter(
    x: Tensor, value: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis, whole = axis_of(x, dim), range(x.shape[dim])
    picked = whole[start:end:step]
    if not picked:
        return x
    if step != 1:
        return put(x, slice_axis(positions(x), axis, picked), value)
    before, after = (
        slice_axis(x, axis, whole[: picked[0]]),
        slice_axis(x, axis, whole[picked[-1] + 1 :]),
    )
    return concatenate([part for part in (before, value, after) if part.shape[axis]], axis)


def _select_scatter(x: Tensor, value: Tensor, dim: int, index: int) -> Tensor:
    at = range(x.shape[dim])[index]
    return _slice_scatter(x, expand_dims(value, axis_of(x, dim)), dim, at, at + 1, 1)


operators({"slice_scatter": _slice_scatter, "select_scatter": _select_scatter})
