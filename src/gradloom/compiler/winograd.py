"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3).

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A *tile* of 4x4
results reads 6x6 inputs d. With the filter g, it is

    Aᵀ [(G g Gᵀ) * (Bᵀ d B)] A

where G and A evaluate polynomials at six points, and B interpolates from them. Summed over the
channels, the elementwise product is 36 matrix products.
"""

import math

import numpy as np

from gradloom.compiler.windows import patches_of
from gradloom.dtypes import Array, DType, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node
from gradloom.graph.ops import Op

_TILE, _TAPS, _SIDE = 4, 3, 6
# The sixth point is infinity. With these the relative error is 9e-7, half that of 0, ±1 and ±2.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# Making a transformed element, storing it and loading it take as long as so many multiplications.
_ELEMENT_COST = 60


def _evaluating(coefficients: int) -> Array:
    at_infinity = np.eye(coefficients)[-1]
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), at_infinity])


def _matrices() -> tuple[Array, Array, Array]:
    """A, G and Bᵀ. Scaling Bᵀ's rows to end in 1 makes all its entries exact in float32."""
    interpolating = np.linalg.inv(_evaluating(_SIDE)).T
    scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in interpolating])
    return _evaluating(_TILE), _evaluating(_TAPS) * scales, (interpolating / scales).round(12)


def _transform(matrix: Array, squares: Node, outer: int = 1, middle: int = 1) -> Node:
    """[side, side, *rows, channels] -> [outer, new side, middle, new side, all the rest]"""
    (side, _, *rows, channels), new_side = squares.shape, len(matrix)
    squares = build.reshape(squares, (side, side, math.prod(rows), channels))
    shape = (outer, new_side, middle, new_side, math.prod(rows) * channels // (outer * middle))
    return Node(Op.TRANSFORM, (squares,), shape, DType.FLOAT32, tuple(map(tuple, matrix.tolist())))


def _at_points(matrix: Array, x: Node) -> Node:
    """[*rows, side, side, channels] -> [6, 6, rows, channels]"""
    first = len(x.shape) - 3
    squares = build.transpose(x, (first, first + 1, *range(first), first + 2))
    shape = (_SIDE, _SIDE, math.prod(x.shape[:first]), x.shape[-1])
    return build.reshape(_transform(matrix, squares), shape)


def _tiles(extent: Shape) -> Shape:
    return tuple(-(-length // _TILE) for length in extent)


def _squares(images: Node, side: int, befores: Shape, tiles: Shape) -> Node:
    """[batch, *tiles, side, side, channels]: what each tile reads, with zeros past the edges."""
    padding = tuple(
        (before, (count - 1) * _TILE + side - before - length)
        for before, count, length in zip(befores, tiles, images.shape[1:-1], strict=True)
    )
    return patches_of(images, Window((side, side), (_TILE, _TILE), padding, (1, 1)))


def _convolve(images: Node, filters: Node, befores: Shape, shape: Shape) -> Node:
    """`filters` are [6, 6, in, out], and `shape` is the result's."""
    (batch, *extent, channels), (a, _, b) = shape, _matrices()
    down, across = tiles = _tiles(tuple(extent))
    products = build.matmul(_at_points(b, _squares(images, _SIDE, befores, tiles)), filters)
    whole = _transform(a.T, products, batch * down, across)
    whole = build.reshape(whole, (batch, down * _TILE, across * _TILE, channels))
    return build.strided_slice(whole, [range(length) for length in shape])


def _is_worthwhile(window: Window, outputs: Shape, weights: Shape) -> bool:
    is_plain = window.size == (_TAPS, _TAPS) and window.stride == window.dilation == (1, 1)
    if not is_plain or min(outputs) == 0:
        return False
    pairs, channels = weights[0] * weights[-1], weights[0] + weights[-1]
    tiles = outputs[0] * math.prod(_tiles(outputs[1:-1]))
    own = _SIDE**2 * (tiles * pairs + _ELEMENT_COST * (tiles * channels + pairs))
    return own < 0.9 * _TAPS**2 * math.prod(outputs[:-1]) * pairs


def use_winograd(node: Node) -> Node:
    """A convolution or one of its gradients in this form, if that is faster. Else `node`."""
    if node.op is Op.CONVOLUTION:
        (images, weights), outputs = node.operands, node
    elif node.op is Op.CONVOLUTION_INPUT_GRADIENT:
        (outputs, weights), images = node.operands, node
    elif node.op is Op.CONVOLUTION_WEIGHT_GRADIENT:
        (outputs, images), weights = node.operands, node
    else:
        return node
    is_one_group = images.shape[-1] == weights.shape[-1]
    if not (is_one_group and _is_worthwhile(node.attribute, outputs.shape, weights.shape)):
        return node

    a, g, b = _matrices()
    befores = tuple(before for before, _ in node.attribute.padding)
    if node is outputs:
        filters = build.transpose_matrices(_at_points(g, weights))
        return _convolve(images, filters, befores, node.shape)
    if node is images:
        # It is a convolution too, with the filters turned round and the padding that they lacked.
        lacking = tuple(_TAPS - 1 - before for before in befores)
        return _convolve(outputs, _at_points(g[:, ::-1], weights), lacking, node.shape)
    # The formula's adjoint. It shares Bᵀ d B with the forward pass.
    tiles = _tiles(outputs.shape[1:-1])
    gradients = build.transpose_matrices(_at_points(a, _squares(outputs, _TILE, (0, 0), tiles)))
    products = build.matmul(gradients, _at_points(b, _squares(images, _SIDE, befores, tiles)))
    return build.reshape(_transform(g.T, products, node.shape[0]), node.shape)
