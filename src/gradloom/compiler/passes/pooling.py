"""Pooling and its gradients as short reductions over views."""

import math

from gradloom.compiler.passes.windows import Covers, Readers, patches_of, tap_axes_of, window_view
from gradloom.dtypes import INT32_MAX
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op


def _sum_pool(node: Node) -> Node:
    window = node.attribute
    return build.reduce(Op.SUM, patches_of(node.operands[0], window), tap_axes_of(window))


def _sum_pool_gradient(node: Node) -> Node:
    (gradient,), window = node.operands, node.attribute
    if window.size == window.stride and max(window.dilation) == 1:
        return window_view(Covers, gradient, window, node.shape[1:-1], (1,) * len(window.size))
    readers = window_view(Readers, gradient, window, node.shape[1:-1], window.size)
    return build.reduce(Op.SUM, readers, tap_axes_of(window))


def _max_pool(node: Node) -> Node:
    window = node.attribute
    return build.reduce(
        Op.MAX, patches_of(node.operands[0], window, -math.inf), tap_axes_of(window)
    )


def _max_pool_gradient(node: Node) -> Node:
    """Each input element collects from the windows that it won, so nothing is scattered."""
    (gradient, images), window = node.operands, node.attribute
    axes, extent, ones = tap_axes_of(window), images.shape[1:-1], (1,) * len(window.size)
    positions = build.iota((1, *extent, 1))

    # This repeats the forward pass's maximum, and so joins its kernel.
    values = patches_of(images, window, -math.inf)
    largest = build.kept_as(build.reduce(Op.MAX, values, axes), images.dtype)
    largest = build.reshape(largest, (*largest.shape[:-1], *ones, largest.shape[-1]))
    is_largest = build.apply(Op.EQUAL, values, build.broadcast(largest, values.shape))
    candidates = build.apply(
        Op.WHERE,
        build.apply(Op.OR, is_largest, build.apply(Op.IS_NAN, values)),
        build.broadcast(patches_of(positions, window, INT32_MAX), values.shape),
        build.constant(INT32_MAX, values.shape, positions.dtype),
    )
    winners = build.reduce(Op.MIN, candidates, axes)

    reach = tuple(-(-span // step) for span, step in zip(window.span, window.stride, strict=True))
    winners = window_view(Covers, winners, window, extent, reach, -1)
    own = build.broadcast(build.reshape(positions, (1, *extent, *ones, 1)), winners.shape)
    shares = build.apply(
        Op.WHERE,
        build.apply(Op.EQUAL, winners, own),
        window_view(Covers, gradient, window, extent, reach),
        build.constant(0, winners.shape, gradient.dtype),
    )
    return build.reduce(Op.SUM, shares, axes)


EXPANSIONS = {
    Op.MAX_POOL: _max_pool,
    Op.MAX_POOL_GRADIENT: _max_pool_gradient,
    Op.SUM_POOL: _sum_pool,
    Op.SUM_POOL_GRADIENT: _sum_pool_gradient,
}
