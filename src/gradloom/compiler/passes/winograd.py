"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3).

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A *tile* of 4x4
results reads 6x6 inputs d. With the filter g, it is

    Aᵀ [(G g Gᵀ) * (Bᵀ d B)] A

where G and A evaluate polynomials at six points, and B interpolates from them. Summed over the
channels, the elementwise product is 36 matrix products. On a CPU, where the filters fit the cache,
one kernel does the transforms and the products together.

The same six points serve a 4x4 filter with tiles of 3x3, and a 5x5 filter with tiles of 2x2.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradloom.compiler.passes.windows import patches_of
from gradloom.compiler.queries import matrix_family_of
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import INT32_MAX, Array, DType, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cpu import winograd as schedule
from gradloom.schedules.transforms import Constants

_SIDE = 6  # of the inputs that a tile reads
_WINDOWS = ((3, 3), (4, 4), (5, 5))
# The sixth point is infinity. With these the relative error is 9e-7, half that of 0, ±1 and ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# Making a transformed element, storing it and loading it take as long as so many multiplications.
_ELEMENT_COST = 60
_CACHED_ELEMENT_COST = 24  # the same cost in a fused kernel, where the element stays in the cache


def _evaluating(coefficients: int) -> Array:
    at_infinity = np.eye(coefficients)[-1]
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), at_infinity])


def _tile_side(taps: int) -> int:
    return _SIDE + 1 - taps


def _matrices(taps: int) -> tuple[Array, Array, Array]:
    """A, G and Bᵀ. Scaling Bᵀ's rows to end in 1 makes all its entries exact in float32."""
    interpolating = np.linalg.inv(_evaluating(_SIDE)).T
    scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in interpolating])
    return (
        _evaluating(_tile_side(taps)),
        _evaluating(taps) * scales,
        (interpolating / scales).round(12),
    )


def _constants(*matrices: Array) -> tuple[Constants, ...]:
    return tuple(tuple(map(tuple, matrix.tolist())) for matrix in matrices)


def _transform(matrix: Array, squares: Node, outer: int = 1, middle: int = 1) -> Node:
    """[side, side, *rows, channels] -> [outer, new side, middle, new side, all the rest]"""
    (side, _, *rows, channels), new_side = squares.shape, len(matrix)
    squares = build.reshape(squares, (side, side, math.prod(rows), channels))
    shape = (outer, new_side, middle, new_side, math.prod(rows) * channels // (outer * middle))
    return Node(Op.TRANSFORM, (squares,), shape, DType.FLOAT32, *_constants(matrix))


def _by_element(x: Node) -> Node:
    """[*rows, side, side, channels] -> [side, side, rows, channels]"""
    first = len(x.shape) - 3
    squares = build.transpose(x, (first, first + 1, *range(first), first + 2))
    return build.reshape(squares, (*squares.shape[:2], math.prod(x.shape[:first]), x.shape[-1]))


def _at_points(matrix: Array, squares: Node) -> Node:
    """[side, side, rows, channels] -> [6, 6, rows, channels]"""
    return build.reshape(_transform(matrix, squares), (_SIDE, _SIDE, *squares.shape[2:]))


def _tiles(extent: Shape, taps: int) -> Shape:
    return tuple(-(-length // _tile_side(taps)) for length in extent)


def _squares(images: Node, side: int, befores: Shape, tiles: Shape, taps: int) -> Node:
    """[side, side, all tiles, channels]: what each tile reads, with zeros past the edges."""
    step = _tile_side(taps)
    padding = tuple(
        (before, (count - 1) * step + side - before - length)
        for before, count, length in zip(befores, tiles, images.shape[1:-1], strict=True)
    )
    return _by_element(patches_of(images, Window((side, side), (step, step), padding, (1, 1))))


def _filter_panels(g: Array, weights: Node, width: int) -> Node:
    """[in, taps, taps, out] -> [panels, 6, 1, 6, in * width], with zeros past the last channel."""
    inputs, taps, _, outputs = weights.shape
    panels = -(-outputs // width)
    # The weights are copied first. Otherwise the transform would test each element's bounds.
    filled = build.copy_of(build.pad(weights, [(0, 0)] * 3 + [(0, panels * width - outputs)]))
    filled = build.reshape(filled, (inputs, taps, taps, panels, width))
    return _transform(g, build.transpose(filled, (1, 2, 3, 0, 4)), panels)


def _convolve(squares: Node, filters: Node, shape: Shape, taps: int, *, is_fused: bool) -> Node:
    """`filters` are [6, 6, in, out], or in panels for the fused kernel. `shape` is the result's."""
    (batch, *extent, channels), (a, _, b) = shape, _matrices(taps)
    (down, across), side = _tiles(tuple(extent), taps), _tile_side(taps)
    if is_fused:
        by_tile = (batch * down, side, across, side, channels)
        whole = Node(Op.WINOGRAD, (squares, filters), by_tile, DType.FLOAT32, _constants(b, a.T))
    else:
        whole = _transform(a.T, build.matmul(_at_points(b, squares), filters), batch * down, across)
    whole = build.reshape(whole, (batch, down * side, across * side, channels))
    return build.strided_slice(whole, [range(length) for length in shape])


def _filter_gradient(gradients: Node, squares: Node, shape: Shape, *, is_fused: bool) -> Node:
    """The formula's adjoint. In separate kernels, it shares Bᵀ d B with the forward pass."""
    a, g, b = _matrices(shape[1])
    if is_fused:
        parts = (schedule.parts_of_gradient(squares.shape[2]), *shape)
        operands, matrices = (gradients, squares), _constants(a, b, g.T)
        partial = Node(Op.WINOGRAD_FILTER_GRADIENT, operands, parts, DType.FLOAT32, matrices)
        return build.reshape(build.reduce(Op.SUM, partial, [0]), shape)
    by_channel = build.transpose_matrices(_at_points(a, gradients))
    products = build.matmul(by_channel, _at_points(b, squares))
    return build.reshape(_transform(g.T, products, shape[0]), shape)


def _is_worthwhile(window: Window, outputs: Shape, weights: Shape, *, is_fused: bool) -> bool:
    is_plain = window.size in _WINDOWS and window.stride == window.dilation == (1, 1)
    if not is_plain or min(outputs) == 0:
        return False
    pairs, channels = weights[0] * weights[-1], weights[0] + weights[-1]
    tiles = outputs[0] * math.prod(_tiles(outputs[1:-1], window.size[0]))
    if _SIDE**2 * tiles * max(weights[0], weights[-1]) > INT32_MAX:
        return False  # the transformed tiles would be too large for a tensor
    tile = pairs + (_CACHED_ELEMENT_COST if is_fused else _ELEMENT_COST) * channels
    own = _SIDE**2 * (tiles * tile + _ELEMENT_COST * pairs)
    return own < 0.9 * math.prod(window.size) * math.prod(outputs[:-1]) * pairs


def use_winograd(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(
        results, lambda node: build.kept_as(_by_winograd(node, target.capabilities), node.dtype)
    )


def _by_winograd(node: Node, capabilities: Capabilities) -> Node:
    """A convolution or one of its gradients in this form, if that is faster. Else `node`."""
    if node.op is Op.CONVOLUTION:
        (images, weights), outputs = node.operands, node
    elif node.op is Op.CONVOLUTION_INPUT_GRADIENT:
        (outputs, weights), images = node.operands, node
    elif node.op is Op.CONVOLUTION_WEIGHT_GRADIENT:
        (outputs, images), weights = node.operands, node
    else:
        return node
    # Transformed tiles stay float32, since the last transform would magnify their rounding. So
    # they are no use to matrix units. The CPU's fused kernel reads and writes only float32.
    is_float32 = all(x.dtype is DType.FLOAT32 for x in (node, *node.operands))
    if matrix_family_of(node, capabilities) or not (is_float32 or capabilities.has_workgroups):
        return node
    is_one_group = images.shape[-1] == weights.shape[-1]
    is_fused = schedule.can_convolve(capabilities, images.shape[-1], outputs.shape[-1])
    if not is_one_group or not _is_worthwhile(
        node.attribute, outputs.shape, weights.shape, is_fused=is_fused
    ):
        return node

    befores = tuple(before for before, _ in node.attribute.padding)
    taps = weights.shape[1]
    if node is weights:
        tiles = _tiles(outputs.shape[1:-1], taps)
        gradients = _squares(outputs, _tile_side(taps), (0, 0), tiles, taps)
        squares = _squares(images, _SIDE, befores, tiles, taps)
        return _filter_gradient(gradients, squares, node.shape, is_fused=is_fused)

    source, (_, g, _) = images, _matrices(taps)
    if node is images:
        # It is a convolution too, with the filters turned round and the padding that they lacked.
        source, g, befores = outputs, g[:, ::-1], tuple(taps - 1 - before for before in befores)
    if is_fused:
        width = schedule.register_tile(capabilities, node.shape[-1]).columns
        by_source = weights if node is images else build.transpose(weights, (3, 1, 2, 0))
        filters = _filter_panels(g, by_source, width)
    else:
        filters = _at_points(g, _by_element(weights))
        filters = filters if node is images else build.transpose_matrices(filters)
    squares = _squares(source, _SIDE, befores, _tiles(node.shape[1:-1], taps), taps)
    return _convolve(squares, filters, node.shape, taps, is_fused=is_fused)
