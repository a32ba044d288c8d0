"""Implicit GEMM: convolution and its two gradients as products whose im2col matrix is a view."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradloom.compiler.passes.windows import (
    Readers,
    Taps,
    own_taps,
    patches_of,
    tap_axes_of,
    window_view,
)
from gradloom.dtypes import INT32_MAX, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node, behind_views
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import ceiling_divide, round_up

_FEW_CHANNELS = 8  # no more than these leave most of a product's tile empty
_SHORTEST_RUN = 5  # elements in a row of a window, for which a copy of the windows pays
_LARGEST_IM2COL = 2**27  # elements; beyond that, its memory matters more than the time it saves
_CHUNK = 8  # elements that matrix units load together


def _matrix(x: Node, row_axes: int) -> Node:
    return build.reshape(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


def _by_group(x: Node, row_axes: int, groups: int) -> Node:
    """[*rows, *others, channels] as [groups, rows, others * the channels of one group]."""
    if groups == 1:
        return _matrix(x, row_axes)
    rows, others = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:-1])
    channels = x.shape[-1] // groups
    x = build.transpose(build.reshape(x, (rows, others, groups, channels)), (2, 0, 1, 3))
    return build.reshape(x, (groups, rows, others * channels))


def _side_by_side(x: Node) -> Node:
    """The reverse of `_by_group`, for a result."""
    return x if len(x.shape) == 2 else build.transpose(x, (1, 0, 2))


def _is_depthwise(images: Shape, weights: Shape) -> bool:
    """Whether each group has one channel in and out, so a product would have nothing to reuse."""
    return weights[-1] == 1 and weights[0] == images[-1] > 1


def _weighted_taps(view: Node, weights: Node, window: Window) -> Node:
    """A depthwise convolution of [batch, *places, *taps, channels]."""
    by_tap = build.transpose_matrices(_matrix(weights, 1))
    by_tap = build.broadcast(build.reshape(by_tap, (*window.size, weights.shape[0])), view.shape)
    return build.reduce(Op.SUM, build.apply(Op.MULTIPLY, view, by_tap), tap_axes_of(window))


def _is_thin(window: Window, made: int, source: Node) -> bool:
    """Whether an unstrided window makes a few channels from many, such as a picture."""
    is_plain = max(window.stride) == 1 and math.prod(window.size) > 1
    shares, taken = made * math.prod(window.size), source.shape[-1]
    # The shares of all taps are stored, and must not take much more memory than the source.
    has_room = shares <= 3 * taken and source.size // taken * shares <= INT32_MAX
    return is_plain and made <= _FEW_CHANNELS and taken >= 4 * made and has_room


def _summed_shares(
    kind: type[Taps], source: Node, window: Window, places: Shape, filters: Node
) -> Node:
    """A thin convolution by kn2row, with filters [1, taps, in, out].

    One product makes each position's share for every tap, and each result then sums its shares.
    """
    _, taps, inputs, outputs = filters.shape
    by_share = build.reshape(build.transpose(filters, (0, 1, 3, 2)), (taps * outputs, inputs))
    shares = build.matmul(_matrix(source, 1 + len(places)), build.transpose_matrices(by_share))
    shares = build.reshape(shares, (*source.shape[:-1], taps * outputs))
    return build.reduce(Op.SUM, own_taps(kind, shares, window, places), tap_axes_of(window))


def _with_folded_columns(images: Node, window: Window) -> tuple[Node, Window] | None:
    """Images of a few channels, copied with each row of a window as the channels of one position.

    Three channels fill no vector, so the windows of a first layer would have to be gathered an
    element at a time, or stored whole. This copy is several times smaller than that. It comes with
    the window that is left, which is one column wide. None if nothing would be gained.
    """
    channels, (*rows, columns) = images.shape[-1], window.size
    is_narrow = channels < _FEW_CHANNELS and channels * columns >= 2 * _CHUNK - 1
    if not is_narrow or math.prod(rows) < 2 * math.prod(window.stride[:-1]):
        return None
    (size, stride, padding, dilation), ones = window, (1,) * len(rows)
    unpadded = ((0, 0),) * len(rows)
    across = Window(
        (*ones, columns), (*ones, stride[-1]), (*unpadded, padding[-1]), (*ones, dilation[-1])
    )
    down = Window((*size[:-1], 1), (*stride[:-1], 1), (*padding[:-1], (0, 0)), (*dilation[:-1], 1))
    patches = patches_of(images, across)
    patches = build.reshape(patches, (*patches.shape[: len(images.shape) - 1], columns * channels))
    shape = (*patches.shape[:-1], round_up(columns * channels, _CHUNK))
    return build.copy_of(build.padded_to(patches, shape)), down


def _stored_patches(images: Node, window: Window) -> Node | None:
    """The im2col matrix of a few channels as a copy, for a CPU, whose vectors need no alignment.

    Once the images are padded, each row of a window is one run of memory, and loads as a vector.
    """
    channels, (*rows, columns) = images.shape[-1], window.size
    run, places = columns * channels, window.output_extent(images.shape[1:-1])
    if channels >= _FEW_CHANNELS or run < _SHORTEST_RUN or window.dilation[-1] > 1:
        return None
    if math.prod(window.size) == 1:
        return None
    sides = [(before, max(after, 0)) for before, after in window.padding]
    padded = build.copy_of(build.pad(images, [(0, 0), *sides, (0, 0)]))
    flat = build.reshape(padded, (*padded.shape[:-2], math.prod(padded.shape[-2:]), 1))
    stride = (*window.stride[:-1], window.stride[-1] * channels)
    runs = Window((*rows, run), stride, ((0, 0),) * len(places), window.dilation)
    patches = build.copy_of(window_view(Taps, flat, runs, places, runs.size))
    return build.reshape(patches, (images.shape[0], *places, *window.size, channels))


def _patches(images: Node, window: Window, groups: int, capabilities: Capabilities) -> Node:
    """[batch, *places, *taps, channels], unless the last two axes are joined and padded."""
    plain, copied = patches_of(images, window), None
    if groups == 1 and not capabilities.has_workgroups:
        copied = _stored_patches(images, window)
    elif groups == 1 and (folded := _with_folded_columns(images, window)):
        copied = patches_of(*folded)
    largest = INT32_MAX if capabilities.has_workgroups else _LARGEST_IM2COL
    largest = min(largest, capabilities.page_size(images.dtype))
    return copied if copied and behind_views(copied).size <= largest else plain


def _convolution(node: Node, capabilities: Capabilities) -> Node:
    (images, weights), window = node.operands, node.attribute
    groups = build.group_count(images.shape, weights.shape)
    if _is_depthwise(images.shape, weights.shape):
        return _weighted_taps(patches_of(images, window), weights, window)
    by_group = (groups, weights.shape[0] // groups, math.prod(window.size), weights.shape[-1])
    if groups == 1 and _is_thin(window, weights.shape[0], images):
        filters = build.transpose(build.reshape(weights, by_group), (0, 2, 3, 1))
        return _summed_shares(Taps, images, window, node.shape[1:-1], filters)
    patches = _patches(images, window, groups, capabilities)
    if patches.shape[-1] != images.shape[-1]:
        weights = build.reshape(weights, (*weights.shape[:-2], math.prod(weights.shape[-2:])))
        weights = build.copy_of(build.padded_to(weights, (*weights.shape[:-1], patches.shape[-1])))
    patches = _by_group(patches, len(node.shape) - 1, groups)
    by_output = build.reshape(weights, (*patches.shape[:-2], by_group[1], patches.shape[-1]))
    return _side_by_side(build.matmul(patches, build.transpose_matrices(by_output)))


class _Phases(NamedTuple):
    """Consecutive phases along one axis that equally many taps reach, from the same windows.

    Input element i is at place * stride + phase - shift. Tap t of a phase is the window's tap
    first_tap + t * tap_step + (the phase's number among these), in window place + lead - t * gap.
    """

    length: int
    taps: int
    first_tap: int = 0
    tap_step: int = 1
    lead: int = 0
    gap: int = 1


def _phases(size: int, stride: int, padding: int, dilation: int) -> list[_Phases]:
    common, runs = math.gcd(stride, dilation), list[_Phases]()
    for phase in range(stride):
        taps = [tap for tap in range(size) if (phase + padding - tap * dilation) % stride == 0]
        own = _Phases(1, 0)
        if taps:
            lead = (phase + padding - taps[0] * dilation) // stride
            own = _Phases(1, len(taps), taps[0], stride // common, lead, dilation // common)
        last = runs[-1] if runs else None
        follows = last and last.first_tap + (last.length if taps else 0)
        if last and last._replace(length=1, first_tap=follows or 0) == own:
            runs[-1] = last._replace(length=last.length + 1)
        else:
            runs.append(own)
    return runs


class _StridedAxis(NamedTuple):
    shift: int
    places: int
    runs: list[_Phases]


def _strided_axis(extent: int, size: int, stride: int, padding: int, dilation: int) -> _StridedAxis:
    """The shift that takes the fewest products, and then the fewest places."""
    options = (
        _StridedAxis(
            n, ceiling_divide(extent + n, stride), _phases(size, stride, padding - n, dilation)
        )
        for n in range(stride)
    )
    return min(options, key=lambda axis: (sum(run.taps > 0 for run in axis.runs), axis.places))


def _gradient_of_phases(node: Node, places: Shape, runs: Sequence[_Phases]) -> Node:
    """[batch, *places, *phases, channels], for one run of phases along each axis."""
    (gradient, weights), rank = node.operands, len(runs)
    groups, inputs = build.group_count(node.shape, weights.shape), weights.shape[-1]
    lengths, taps, first_taps, tap_steps, leads, gaps = zip(*runs, strict=True)
    ones = (1,) * rank
    if max(node.attribute.stride) > 1:
        picking = Window(lengths, tap_steps, tuple((-first, 0) for first in first_taps), ones)
        weights = window_view(Taps, weights, picking, taps, lengths)
    by_group = (groups, weights.shape[0] // groups, math.prod(taps), math.prod(lengths) * inputs)
    filters = build.transpose(build.reshape(weights, by_group), (0, 2, 1, 3))
    small = Window(taps, ones, tuple((lead, 0) for lead in leads), gaps)
    if groups == 1 and _is_thin(small, by_group[3], gradient):
        made = _summed_shares(Readers, gradient, small, places, filters)
    else:
        readers = _by_group(window_view(Readers, gradient, small, places, taps), 1 + rank, groups)
        filters = build.reshape(filters, (*readers.shape[:-2], readers.shape[-1], by_group[3]))
        made = build.matmul(readers, filters)
    made = build.reshape(
        made, (groups, node.shape[0] * math.prod(places), math.prod(lengths), inputs)
    )
    made = build.kept_as(build.transpose(made, (1, 2, 0, 3)), node.dtype)
    return build.reshape(made, (node.shape[0], *places, *lengths, node.shape[-1]))


def _joined_phases(node: Node, axes: Sequence[_StridedAxis], chosen: Sequence[_Phases]) -> Node:
    """All phases along the axes after those whose runs are `chosen`. Some may be zeros."""
    if len(chosen) == len(axes):
        return _gradient_of_phases(node, tuple(x.places for x in axes), chosen)
    runs, axis = axes[len(chosen)].runs, 1 + len(axes) + len(chosen)
    starts = [*itertools.accumulate((run.length for run in runs), initial=0)]
    reached = [n for n, run in enumerate(runs) if run.taps]
    parts: list[Node] = []
    for number, following in zip(reached, [*reached[1:], len(runs)], strict=True):
        part = _joined_phases(node, axes, [*chosen, runs[number]])
        zeros = (0 if parts else starts[number], starts[following] - starts[number + 1])
        parts.append(
            build.pad(part, [zeros if n == axis else (0, 0) for n in range(len(part.shape))])
        )
    return build.concatenate(parts, axis)


def _convolution_input_gradient(node: Node, capabilities: Capabilities) -> Node:
    """With a stride, this is the sub-pixel decomposition.

    Most taps never meet a given element, and those that do depend on its *phase* within a stride.
    So each phase is an unstrided convolution with a small window. Phases with equal windows share a
    product, as sets of channels. No zero is multiplied, so an infinity stays in its own windows.
    """
    (gradient, weights), window = node.operands, node.attribute
    (batch, *extent, inputs), rank = node.shape, len(window.size)
    if _is_depthwise(node.shape, weights.shape):
        readers = window_view(Readers, gradient, window, node.shape[1:-1], window.size)
        return _weighted_taps(readers, weights, window)
    befores = (before for before, _ in window.padding)
    axes = list(map(_strided_axis, extent, window.size, window.stride, befores, window.dilation))
    order = _interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
    whole = build.transpose(_joined_phases(node, axes, []), (0, *order, 2 * rank + 1))
    lengths = map(operator.mul, (x.places for x in axes), window.stride)
    inside = (range(x.shift, x.shift + length) for x, length in zip(axes, extent, strict=True))
    whole = build.reshape(whole, (batch, *lengths, inputs))
    return build.strided_slice(whole, [range(batch), *inside, range(inputs)])


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [number for pair in zip(first, second, strict=True) for number in pair]


def _convolution_weight_gradient(node: Node, capabilities: Capabilities) -> Node:
    (gradient, images), window = node.operands, node.attribute
    groups, place_axes = build.group_count(images.shape, node.shape), len(gradient.shape) - 1
    if _is_depthwise(images.shape, node.shape):
        patches = patches_of(images, window)
        spread = (*gradient.shape[:-1], *(1 for _ in window.size), gradient.shape[-1])
        spread_gradient = build.broadcast(build.reshape(gradient, spread), patches.shape)
        products = build.apply(Op.MULTIPLY, patches, spread_gradient)
        by_tap = build.reduce(Op.SUM, products, range(place_axes))
        return build.transpose_matrices(_matrix(by_tap, len(window.size)))
    if groups == 1 and _is_thin(window, node.shape[0], images):
        # The windows are taken of the gradient, which is the smaller operand.
        readers = window_view(Readers, gradient, window, images.shape[1:-1], window.size)
        by_tap = build.transpose_matrices(_matrix(readers, place_axes))
        by_tap = build.matmul(by_tap, _matrix(images, place_axes))
        shape = (math.prod(window.size), node.shape[0], node.shape[-1])
        return build.transpose(build.reshape(by_tap, shape), (1, 0, 2))
    patches = _patches(images, window, groups, capabilities)
    by_channel = build.transpose_matrices(_by_group(gradient, place_axes, groups))
    product = build.matmul(by_channel, _by_group(patches, place_axes, groups))
    if patches.shape[-1] != images.shape[-1]:
        product = build.reshape(product, (*node.shape[:-2], patches.shape[-1]))
        return build.corner(product, (*node.shape[:-2], math.prod(node.shape[-2:])))
    return product


EXPANSIONS = {
    Op.CONVOLUTION: _convolution,
    Op.CONVOLUTION_INPUT_GRADIENT: _convolution_input_gradient,
    Op.CONVOLUTION_WEIGHT_GRADIENT: _convolution_weight_gradient,
}
