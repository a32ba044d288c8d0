"""Convolution and pooling as matrix products and reductions over views.

The views are never stored. They become index arithmetic in the loads of the kernel that uses them.
"""

import math
from dataclasses import dataclass

from gradloom.dtypes import INT32_MAX, Scalar, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import within
from gradloom.kernel.index import Coordinates, Index


@dataclass(frozen=True)
class Taps:
    """[batch, *source, channels] seen as [batch, *places, *taps, channels].

    Along each spatial axis, tap t of place p is at p * stride + t * dilation - padding.
    """

    window: Window
    fill: bytes  # the value outside the source

    def source(self, at: Coordinates, shape: Shape) -> tuple[Coordinates, list[Index]]:
        """The element's coordinates in a source of `shape`, and the conditions that it exists."""
        rank = len(self.window.size)
        coordinates, conditions = [], []
        for axis in range(rank):
            coordinate, needs = self._along(axis, at[1 + axis], at[1 + rank + axis])
            coordinates.append(coordinate)
            conditions += [*needs, *within(coordinate, shape[1 + axis])]
        return (at[0], *coordinates, at[-1]), conditions

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        _, stride, padding, dilation = self.window
        return place * stride[axis] + tap * dilation[axis] - padding[axis][0], []


class Readers(Taps):
    """The reverse of Taps: for an input element and a tap, the window that has it there."""

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        _, stride, padding, dilation = self.window
        window, rest = divmod(place + padding[axis][0] - tap * dilation[axis], stride[axis])
        return window, [rest * -1]


class Covers(Taps):
    """For an input element, the few windows whose span can include it, last first."""

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        return (place + self.window.padding[axis][0]) // self.window.stride[axis] - tap, []


def _view(
    kind: type[Taps], x: Node, window: Window, places: Shape, taps: Shape, fill: Scalar = 0
) -> Node:
    shape = (x.shape[0], *places, *taps, x.shape[-1])
    return Node(Op.REINDEX, (x,), shape, x.dtype, kind(window, build.encode(fill, x.dtype)))


def _matrix(x: Node, row_axes: int) -> Node:
    return build.reshape(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


def _patches(images: Node, window: Window) -> Node:
    """[batch * places, taps * channels]"""
    places = window.output_extent(images.shape[1:-1])
    return _matrix(_view(Taps, images, window, places, window.size), 1 + len(places))


def _convolution(node: Node) -> Node:
    images, weights = node.operands
    return build.matmul(
        _patches(images, node.attribute), build.transpose_matrices(_matrix(weights, 1))
    )


def _convolution_input_gradient(node: Node) -> Node:
    gradient, weights = node.operands
    last = len(weights.shape) - 1
    readers = _view(Readers, gradient, node.attribute, node.shape[1:-1], node.attribute.size)
    by_tap = build.transpose(weights, (*range(1, last), 0, last))
    return build.matmul(_matrix(readers, last), _matrix(by_tap, last))


def _convolution_weight_gradient(node: Node) -> Node:
    gradient, images = node.operands
    by_channel = build.transpose_matrices(_matrix(gradient, len(gradient.shape) - 1))
    return build.matmul(by_channel, _patches(images, node.attribute))


def _tap_axes(window: Window) -> range:
    return range(1 + len(window.size), 1 + 2 * len(window.size))


def _pooled(x: Node, window: Window, fill: Scalar) -> Node:
    return _view(Taps, x, window, window.output_extent(x.shape[1:-1]), window.size, fill)


def _max_pool(node: Node) -> Node:
    window = node.attribute
    return build.reduce(Op.MAX, _pooled(node.operands[0], window, -math.inf), _tap_axes(window))


def _max_pool_gradient(node: Node) -> Node:
    """Each input element collects from the windows that it won, so nothing is scattered."""
    (gradient, images), window = node.operands, node.attribute
    axes, extent, ones = _tap_axes(window), images.shape[1:-1], (1,) * len(window.size)
    positions = build.iota((1, *extent, 1))

    # This repeats the forward pass's maximum, and so joins its kernel.
    values = _pooled(images, window, -math.inf)
    largest = build.reduce(Op.MAX, values, axes)
    largest = build.reshape(largest, (*largest.shape[:-1], *ones, largest.shape[-1]))
    is_largest = build.apply(Op.EQUAL, values, build.broadcast(largest, values.shape))
    candidates = build.apply(
        Op.WHERE,
        build.apply(Op.OR, is_largest, build.apply(Op.IS_NAN, values)),
        build.broadcast(_pooled(positions, window, INT32_MAX), values.shape),
        build.constant(INT32_MAX, values.shape, positions.dtype),
    )
    winners = build.reduce(Op.MIN, candidates, axes)

    reach = tuple(-(-span // step) for span, step in zip(window.span, window.stride, strict=True))
    winners = _view(Covers, winners, window, extent, reach, -1)
    own = build.broadcast(build.reshape(positions, (1, *extent, *ones, 1)), winners.shape)
    shares = build.apply(
        Op.WHERE,
        build.apply(Op.EQUAL, winners, own),
        _view(Covers, gradient, window, extent, reach),
        build.constant(0, winners.shape, gradient.dtype),
    )
    return build.reduce(Op.SUM, shares, axes)


_EXPANSIONS = {
    Op.CONVOLUTION: _convolution,
    Op.CONVOLUTION_INPUT_GRADIENT: _convolution_input_gradient,
    Op.CONVOLUTION_WEIGHT_GRADIENT: _convolution_weight_gradient,
    Op.MAX_POOL: _max_pool,
    Op.MAX_POOL_GRADIENT: _max_pool_gradient,
}


def expand_windows(node: Node) -> Node:
    if node.op not in _EXPANSIONS:
        return node
    return build.reshape(_EXPANSIONS[node.op](node), node.shape)
