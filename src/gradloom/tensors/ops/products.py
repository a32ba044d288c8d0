"""Matrix products, convolution and pooling, and their gradient rules."""

import math

from gradloom.dtypes import HALVES, DType, Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.ops import Op
from gradloom.tensors.ops.arithmetic import common_shape, multiply
from gradloom.tensors.ops.overflow import checked_8_bits, checked_int32
from gradloom.tensors.ops.promotion import cast, promote, widened
from gradloom.tensors.ops.shapes import broadcast_to
from gradloom.tensors.record import TensorLike, fused, record
from gradloom.tensors.tensor import Tensor


@fused
def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix product over the last two axes; the axes before them broadcast."""
    a, b = promote(a, b)
    if a._node.dtype in HALVES:
        # The compiler finds the casts, and gives the 16-bit operands to matrix units if it can.
        return cast(matmul(widened(a), widened(b)), a._node.dtype)
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(f"matmul needs axes, but got shapes {a.shape} and {b.shape}. Use *.")
    depth = b.shape[0] if b.ndim == 1 else b.shape[-2]
    if a.shape[-1] != depth:
        raise ShapeError(
            f"matmul needs as many columns on the left as rows on the right, but shapes {a.shape} "
            f"and {b.shape} have {a.shape[-1]} and {depth}. Transpose or reshape one of them."
        )
    if b.ndim == 1:
        return matmul(a, b.reshape(depth, 1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.reshape(1, depth), b).squeeze(-2)
    if b.ndim == 2 and a.ndim > 2:
        # One tall product is faster than many, and so is its gradient.
        rows = a.reshape(math.prod(a.shape[:-1]), depth)
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    batch = common_shape("matmul, in the axes before the matrices,", [a.shape[:-2], b.shape[:-2]])
    if a._node.dtype is not DType.FLOAT32:
        return _integer_matmul(a, b)
    a, b = broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])
    return record(
        build.matmul(a._node, b._node),
        (a, lambda gradient, _: gradient @ b.swapaxes(-1, -2)),
        (b, lambda gradient, _: a.swapaxes(-1, -2) @ gradient),
    )


def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    def product(dtype: str) -> Tensor:
        terms = multiply(a.astype(dtype)[..., None], b.astype(dtype)[..., None, :, :])
        return record(build.reduce(Op.SUM, terms._node, [terms.ndim - 2]))

    if a._node.dtype is DType.BOOL:
        return product("int32") > 0
    total = checked_int32(product("int32"), product("float32"))
    return total if a._node.dtype is DType.INT32 else checked_8_bits(total, a._node.dtype)


# A convolution and its two gradients are the three sides of one trilinear form, so the gradients
# of each are the other two.


def convolve(images: Tensor, weights: Tensor, window: Window) -> Tensor:
    """[batch, *extent, in] with weights [out, *window, in / groups]. The caller checks shapes."""
    return record(
        build.convolution(images._node, weights._node, window),
        (images, lambda gradient, _: _input_gradient(gradient, weights, images.shape, window)),
        (weights, lambda gradient, _: _weight_gradient(gradient, images, weights.shape, window)),
    )


def convolve_transposed(images: Tensor, weights: Tensor, window: Window, extent: Shape) -> Tensor:
    """The adjoint of a convolution by `window` of images of `extent`.

    As for any convolution, the weights are [out, *window, in / groups].
    """
    groups = build.group_count(images.shape, weights.shape)
    outputs, *taps, inputs = weights.shape
    by_group = weights.reshape(groups, outputs // groups, *taps, inputs)
    adjoint = by_group.swapaxes(1, -1).reshape(groups * inputs, *taps, outputs // groups)
    return _input_gradient(images, adjoint, (images.shape[0], *extent, outputs), window)


def _input_gradient(outputs: Tensor, weights: Tensor, shape: Shape, window: Window) -> Tensor:
    op = Op.CONVOLUTION_INPUT_GRADIENT
    return record(
        build.window_gradient(op, (outputs._node, weights._node), shape, window),
        (outputs, lambda gradient, _: convolve(gradient, weights, window)),
        (weights, lambda gradient, _: _weight_gradient(outputs, gradient, weights.shape, window)),
    )


def _weight_gradient(outputs: Tensor, images: Tensor, shape: Shape, window: Window) -> Tensor:
    op = Op.CONVOLUTION_WEIGHT_GRADIENT
    return record(
        build.window_gradient(op, (outputs._node, images._node), shape, window),
        (outputs, lambda gradient, _: convolve(images, gradient, window)),
        (images, lambda gradient, _: _input_gradient(outputs, gradient, images.shape, window)),
    )


def max_pool(images: Tensor, window: Window) -> Tensor:
    """The largest element of each window of [batch, *extent, channels]."""

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        op = Op.MAX_POOL_GRADIENT
        node = build.window_gradient(op, (gradient._node, images._node), images.shape, window)
        return record(node, (gradient, _no_second_derivative))

    return record(build.pool(Op.MAX_POOL, images._node, window), (images, rule))


def sum_pool(images: Tensor, window: Window) -> Tensor:
    """The sum of each window of [batch, *extent, channels]. Padding counts as zeros."""

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        node = build.window_gradient(Op.SUM_POOL_GRADIENT, [gradient._node], images.shape, window)
        return record(node, (gradient, lambda second, _: sum_pool(second, window)))

    return record(build.pool(Op.SUM_POOL, images._node, window), (images, rule))


def _no_second_derivative(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError(
        "Max pooling has no second derivative here. Use a strided convolution in its place, or "
        "detach() the first gradient."
    )
