"""Operations that rearrange elements, and their gradient rules."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.checks import checked_choice
from gradloom.dtypes import DType, Scalar, Shape, require_fit
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.tensors.ops.arithmetic import common_shape, sum_to_shape
from gradloom.tensors.ops.axes import as_shape, resolve_axes, resolve_axis, whole_numbers
from gradloom.tensors.ops.promotion import promote, same_gradient
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.tensor import Axes, Rule, Tensor


def spread_or_sequence(arguments: tuple[Any, ...]) -> Any:
    """Methods take both `reshape(2, 3)` and `reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


@dataclass(frozen=True, slots=True)
class ReshapeRule:
    """The gradient rule of a reshape. Unlike a closure it can be compared, as a tape needs."""

    shape: Shape  # of the operand

    def __call__(self, gradient: Tensor, result: Tensor) -> Tensor:
        return reshape(gradient, self.shape)


def reshape(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """The same elements in a new shape, one of whose lengths may be -1."""
    x = as_tensor(x)
    asked = whole_numbers("The lengths of a shape", shape)
    known = math.prod(extent for extent in asked if extent != -1)
    resolved = asked
    if asked.count(-1) == 1 and known > 0:
        resolved = tuple(x.size // known if extent == -1 else extent for extent in asked)
    if math.prod(resolved) != x.size or any(extent < 0 for extent in resolved):
        raise ShapeError(
            f"Cannot reshape {x.shape}, which has {x.size} elements, to {asked}. "
            f"Give lengths whose product is {x.size}; one of them may be -1."
        )
    if resolved == x.shape:
        return as_tensor(x)
    return record(build.reshape(x._node, resolved), (x, ReshapeRule(x.shape)))


def _permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    inverse = sorted(range(x.ndim), key=axes.__getitem__)
    node = build.transpose(x._node, axes)
    return record(node, (x, lambda gradient, _: _permute(gradient, inverse)))


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in the order given; by default, reverse them."""
    x = as_tensor(x)
    if axes is None:
        return _permute(x, range(x.ndim)[::-1])
    order = resolve_axes("transpose", axes, x.shape)
    if len(order) != x.ndim or order == (0, 1):
        raise ShapeError(
            f"transpose takes all the axes in their new order, as in NumPy, so {tuple(axes)} on "
            f"shape {x.shape} {'changes nothing' if len(order) == x.ndim else 'is incomplete'}. "
            "To exchange two axes, use swapaxes(a, b)."
        )
    return _permute(x, order)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    first, second = (resolve_axis("swapaxes", axis, x.shape) for axis in (axis1, axis2))
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return _permute(x, order)


def moveaxis(x: TensorLike, source: Axes, destination: Axes) -> Tensor:
    """`x` with some axes in new places, and the others in their order."""
    x = as_tensor(x)
    sources, targets = (resolve_axes("moveaxis", axes, x.shape) for axes in (source, destination))
    if len(sources) != len(targets):
        raise ShapeError(f"moveaxis needs one destination a source, but got {source, destination}.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return _permute(x, order)


@numpy_keywords
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """`x` with a new axis of length 1 at `axis`."""
    x = as_tensor(x)
    count = len(whole_numbers("The axes of expand_dims", axis))
    shape = list(x.shape)
    for position in sorted(resolve_axes("expand_dims", axis, x.shape, count)):
        shape.insert(position, 1)
    return reshape(x, shape)


@numpy_keywords
def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """`x` without `axis`, which has length 1; by default without all such axes."""
    x = as_tensor(x)
    axes = resolve_axes("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[position] != 1 for position in axes):
        raise ShapeError(
            f"squeeze removes axes of length 1, but got axis {axis} of shape {x.shape}."
        )
    return reshape(x, [n for position, n in enumerate(x.shape) if n != 1 or position not in axes])


def broadcast_to(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new axes and those of length 1, to have `shape`."""
    x, target = as_tensor(x), as_shape(shape)
    if common_shape("broadcast_to", [x.shape, target]) != target:
        raise ShapeError(
            f"broadcast_to only stretches axes of length 1, so {x.shape} cannot become {target}."
        )
    node = build.broadcast(x._node, target)
    return record(node, (x, lambda gradient, _: sum_to_shape(gradient, x.shape)))


def recomputed(x: Tensor) -> Tensor:
    """`x`, marked so that what a gradient rule derives from it is computed again, not stored."""
    return record(build.barrier(x._node), (x, lambda gradient, _: gradient))


def strided_slice(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at `ranges`, one an axis."""

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        if gradient.size == 0:
            return Tensor._of(build.constant(0, x.shape, DType.FLOAT32))
        for axis, picked in enumerate(ranges):
            gradient = _spread(gradient, axis, picked, x.shape[axis])
        return gradient

    return record(build.strided_slice(x._node, ranges), (x, rule))


def whole_slice(x: Tensor, axes: int) -> Tensor:
    """`x[:n]` along so many `axes`, each n being the whole length, with the nodes of a shorter one.

    A model's longest input then has the same operations as the others, and shares their plan.
    """
    starts = (0,) * x.ndim

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        for _axis in range(axes):
            fill = build.encode(0, gradient._node.dtype)
            node = Node(Op.PAD, (gradient._node,), x.shape, gradient._node.dtype, (starts, fill))
            gradient = record(node, (gradient, same_gradient))
        return gradient

    attribute = tuple((start, 1) for start in starts)
    return record(Node(Op.SLICE, (x._node,), x.shape, x._node.dtype, attribute), (x, rule))


def slice_axis(x: Tensor, axis: int, picked: range) -> Tensor:
    return strided_slice(x, [picked if at == axis else range(n) for at, n in enumerate(x.shape)])


def _pad_axis(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)])


def _spread(x: Tensor, axis: int, picked: range, extent: int) -> Tensor:
    """Undo a slice along one axis, with zeros where it took nothing."""
    if picked == range(extent):
        return x
    if picked.step < 0:
        x, picked = flip(x, axis), picked[::-1]
    if picked.step > 1 and len(picked) > 1:
        spaced = _pad_axis(expand_dims(x, axis + 1), axis + 1, 0, picked.step - 1)
        x = reshape(spaced, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))
        x = slice_axis(x, axis, range(picked[-1] - picked[0] + 1))
    return _pad_axis(x, axis, picked[0], extent - picked[-1] - 1)


@numpy_keywords
def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """`x` in reverse order along `axis`, by default along all."""
    x = as_tensor(x)
    axes = resolve_axes("flip", axis, x.shape)
    return strided_slice(x, [range(n)[:: -1 if at in axes else 1] for at, n in enumerate(x.shape)])


def pad(
    x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Scalar = 0
) -> Tensor:
    """Surround `x` with a border. `pad_width` is n, (before, after), or one such pair an axis.

    `mode` is NumPy's "constant", "reflect", "symmetric", "edge" or "wrap".
    """
    checked_choice("The mode of pad", mode, "constant", "reflect", "symmetric", "edge", "wrap")
    x = as_tensor(x)
    try:
        pairs = np.broadcast_to(pad_width, (x.ndim, 2))
        is_valid = pairs.size == 0 or (pairs.dtype.kind in "iu" and pairs.min() >= 0)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ShapeError(
            f"pad needs one (before, after) pair of counts from 0 up for each axis of {x.shape}, "
            f"first axis first, but got {pad_width!r}."
        )
    if not isinstance(constant_values, int | float | np.number | np.bool_):
        raise DTypeError(
            f"pad fills with one Python number, but got {type(constant_values).__name__}. "
            "For other borders, use gl.concatenate."
        )
    require_fit(constant_values, x._node.dtype)
    widths = [(int(before), int(after)) for before, after in pairs]
    if mode != "constant":
        return _padded_with_itself(x, widths, mode)
    inside = [range(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True)]
    node = build.pad(x._node, widths, constant_values)
    return record(node, (x, lambda gradient, _: strided_slice(gradient, inside)))


@fused
def _padded_with_itself(x: Tensor, widths: Sequence[tuple[int, int]], mode: str) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            if x.shape[axis] == 0:
                raise ShapeError(f"pad has nothing to repeat along axis {axis} of {x.shape}.")
            first = flip(_border(flip(x, axis), axis, before, mode), axis)
            x = concatenate([first, x, _border(x, axis, after, mode)], axis)
    return as_tensor(x)


def _border(x: Tensor, axis: int, width: int, mode: str) -> Tensor:
    """The `width` elements that follow the end of `axis`. They are one period, repeated."""
    whole = range(x.shape[axis])
    if mode == "edge" or len(whole) == 1:
        period = [whole[-1:]]
    else:
        periods = {"wrap": [whole], "symmetric": [whole[::-1], whole]}
        period = periods.get(mode, [whole[-2::-1], whole[1:]])
    if width <= len(period[0]):
        return slice_axis(x, axis, period[0][:width])
    once = expand_dims(concatenate([slice_axis(x, axis, part) for part in period], axis), axis)
    copies = -(-width // once.shape[axis + 1])
    repeated = broadcast_to(once, (*once.shape[:axis], copies, *once.shape[axis + 1 :]))
    joined = (*x.shape[:axis], copies * once.shape[axis + 1], *x.shape[axis + 1 :])
    return slice_axis(reshape(repeated, joined), axis, range(width))


@numpy_keywords
def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """The tensors joined along an axis that they have."""
    parts = promote(*tensors)
    if not parts:
        raise UsageError("concatenate needs at least one tensor, but got none.")
    axis = resolve_axis("concatenate", axis, parts[0].shape)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ShapeError(
            f"concatenate needs shapes that differ only along axis {axis}, but got "
            f"{', '.join(str(part.shape) for part in parts)}. Check the axis, or pad them."
        )

    def rule(start: int, extent: int) -> Rule:
        return lambda gradient, _: slice_axis(gradient, axis, range(start, start + extent))

    extents = [part.shape[axis] for part in parts]
    rules = map(rule, itertools.accumulate(extents, initial=0), extents)
    node = build.concatenate([part._node for part in parts], axis)
    return record(node, *zip(parts, rules, strict=True))


@numpy_keywords
def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    parts = promote(*tensors)
    if len({part.shape for part in parts}) != 1:
        raise ShapeError(
            "stack needs one or more tensors of one shape, but got "
            f"{[part.shape for part in parts]}. Use concatenate to join along an existing axis."
        )
    axis = resolve_axis("stack", axis, parts[0].shape, added=1)
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@numpy_keywords
@fused
def split(x: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `x` into that many equal parts, or before each of the positions given."""
    x = as_tensor(x)
    axis = resolve_axis("split", axis, x.shape)
    extent = x.shape[axis]
    cuts = whole_numbers("The sections of split", indices_or_sections)
    if np.ndim(indices_or_sections) == 0:
        (count,) = cuts
        if count < 1 or extent % count:
            raise ShapeError(
                f"split cannot cut axis {axis} of {x.shape} into {count} equal parts. As in NumPy, "
                "give the number of parts (not their length), or a list of positions."
            )
        cuts = tuple(extent // count * part for part in range(1, count))
    edges = itertools.pairwise([0, *cuts, extent])
    return [slice_axis(x, axis, range(extent)[start:stop]) for start, stop in edges]
