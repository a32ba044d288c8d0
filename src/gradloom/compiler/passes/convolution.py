"""Implicit GEMM: convolution and its two gradients as products whose im2col matrix is a view."""

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from gradloom.compiler.passes.windows import Readers, patches_of, tap_axes_of, window_view
from gradloom.dtypes import Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node
from gradloom.graph.ops import Op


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


def _filters(weights: Node, groups: int) -> Node:
    """[groups, out of one group, *taps, in], without the first axis if there is one group."""
    outputs, *others = weights.shape
    return weights if groups == 1 else build.reshape(weights, (groups, outputs // groups, *others))


def _is_depthwise(images: Shape, weights: Shape) -> bool:
    """Whether each group has one channel in and out, so a product would have nothing to reuse."""
    return weights[-1] == 1 and weights[0] == images[-1] > 1


def _weighted_taps(view: Node, weights: Node, window: Window) -> Node:
    """A depthwise convolution of [batch, *places, *taps, channels]."""
    by_tap = build.transpose_matrices(_matrix(weights, 1))
    by_tap = build.broadcast(build.reshape(by_tap, (*window.size, weights.shape[0])), view.shape)
    return build.reduce(Op.SUM, build.apply(Op.MULTIPLY, view, by_tap), tap_axes_of(window))


def _convolution(node: Node) -> Node:
    (images, weights), window = node.operands, node.attribute
    patches, groups = patches_of(images, window), build.group_count(images.shape, weights.shape)
    if _is_depthwise(images.shape, weights.shape):
        return _weighted_taps(patches, weights, window)
    filters = _filters(_matrix(weights, 1), groups)
    patches = _by_group(patches, len(node.shape) - 1, groups)
    return _side_by_side(build.matmul(patches, build.transpose_matrices(filters)))


def _convolution_input_gradient(node: Node) -> Node:
    (gradient, weights), window = node.operands, node.attribute
    groups, rank = build.group_count(node.shape, weights.shape), len(window.size)
    if groups == 1 and max(window.stride) > 1 and max(window.dilation) == 1:
        return _strided_input_gradient(node)
    readers = window_view(Readers, gradient, window, node.shape[1:-1], window.size)
    if _is_depthwise(node.shape, weights.shape):
        return _weighted_taps(readers, weights, window)
    taps, inputs = math.prod(window.size), weights.shape[-1]
    filters = _filters(build.reshape(weights, (weights.shape[0], taps, inputs)), groups)
    *leading, outputs, _, _ = filters.shape
    first = len(leading)
    by_tap = build.transpose(filters, (*range(first), first + 1, first, first + 2))
    by_tap = build.reshape(by_tap, (*leading, taps * outputs, inputs))
    return _side_by_side(build.matmul(_by_group(readers, 1 + rank, groups), by_tap))


class _Phases(NamedTuple):
    """One axis of a strided window, where input element i is (place * stride + phase - shift)."""

    shift: int
    places: int
    lead: int  # how many windows after its own place's can reach an element
    taps: int  # how many windows reach an element
    filler: tuple[int, int]  # zero weights around the real ones, to make them taps * stride


def _phases(extent: int, size: int, stride: int, padding: int) -> _Phases:
    def shifted(shift: int) -> _Phases:
        lead = (stride - 1 + padding - shift) // stride
        before = lead * stride - padding + shift
        taps = -(-(before + size) // stride)
        places = -(-(extent + shift) // stride)
        return _Phases(shift, places, lead, taps, (before, taps * stride - before - size))

    return min(map(shifted, range(stride)), key=lambda phases: phases.places * phases.taps)


def _strided_input_gradient(node: Node) -> Node:
    """The input's gradient of a strided convolution, by sub-pixel decomposition.

    Most taps never meet a given element, and those that do depend on its *phase* within a stride.
    So this is an unstrided convolution with a small window and a set of channels for each phase.
    """
    (gradient, weights), window = node.operands, node.attribute
    (batch, *extent, inputs), rank, stride = node.shape, len(window.size), window.stride
    befores = (before for before, _ in window.padding)
    axes = list(map(_phases, extent, window.size, stride, befores))
    places, taps = tuple(x.places for x in axes), tuple(x.taps for x in axes)
    small = Window(taps, (1,) * rank, tuple((x.lead, 0) for x in axes), (1,) * rank)
    readers = window_view(Readers, gradient, small, places, taps)

    filled = build.pad(weights, [(0, 0), *(x.filler for x in axes), (0, 0)])
    filled = build.reshape(filled, (weights.shape[0], *_interleaved(taps, stride), inputs))
    tap_axes, phase_axes = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    by_tap = build.transpose(filled, (*tap_axes, 0, *phase_axes, 2 * rank + 1))
    product = build.matmul(_matrix(readers, 1 + rank), _matrix(by_tap, 1 + rank))

    product = build.reshape(product, (batch, *places, *stride, inputs))
    order = _interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
    whole = build.transpose(product, (0, *order, 2 * rank + 1))
    whole = build.reshape(whole, (batch, *map(operator.mul, places, stride), inputs))
    inside = (range(x.shift, x.shift + length) for x, length in zip(axes, extent, strict=True))
    return build.strided_slice(whole, [range(batch), *inside, range(inputs)])


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [number for pair in zip(first, second, strict=True) for number in pair]


def _convolution_weight_gradient(node: Node) -> Node:
    (gradient, images), window = node.operands, node.attribute
    patches, place_axes = patches_of(images, window), len(gradient.shape) - 1
    if _is_depthwise(images.shape, node.shape):
        spread = (*gradient.shape[:-1], *(1 for _ in window.size), gradient.shape[-1])
        spread_gradient = build.broadcast(build.reshape(gradient, spread), patches.shape)
        products = build.apply(Op.MULTIPLY, patches, spread_gradient)
        by_tap = build.reduce(Op.SUM, products, range(place_axes))
        return build.transpose_matrices(_matrix(by_tap, len(window.size)))
    groups = build.group_count(images.shape, node.shape)
    by_channel = build.transpose_matrices(_by_group(gradient, place_axes, groups))
    return build.matmul(by_channel, _by_group(patches, place_axes, groups))


EXPANSIONS = {
    Op.CONVOLUTION: _convolution,
    Op.CONVOLUTION_INPUT_GRADIENT: _convolution_input_gradient,
    Op.CONVOLUTION_WEIGHT_GRADIENT: _convolution_weight_gradient,
}
