"""Hyperbolic and inverse trigonometric functions, written with the primitives in maths.py.

Each has a gradient rule of its own: that of its formula would be NaN in the branch not taken.
"""

import math

from gradloom.dtypes import DType
from gradloom.tensors.ops.arithmetic import maximum, minimum, sum_to_shape, where
from gradloom.tensors.ops.maths import as_float, exp, log, log1p, sqrt, tanh
from gradloom.tensors.ops.promotion import in_float32, promote
from gradloom.tensors.record import TensorLike, fused, with_gradient
from gradloom.tensors.tensor import Tensor

_LARGE = 1e8  # from here on, x * x + 1 is x * x in float32, and that may overflow
_ARCTAN_TERMS = 9  # which leave a relative error of 7e-9 at tan(pi / 8)


@in_float32("x")
@fused
def cosh(x: TensorLike) -> Tensor:
    """The hyperbolic cosine."""
    x = as_float(x)
    size = abs(x)
    # exp(x) itself overflows before cosh does. A product of two roots would too, once regrouped.
    value = where(size < 80, (exp(size) + exp(-size)) / 2, exp(size - 1) * (math.e / 2))
    return with_gradient(value, (x, lambda gradient, _: gradient * sinh(x)))


@in_float32("x")
@fused
def sinh(x: TensorLike) -> Tensor:
    """The hyperbolic sine."""
    x = as_float(x)
    # A product, because the difference of two exponentials cancels near 0.
    return with_gradient(tanh(x) * cosh(x), (x, lambda gradient, _: gradient * cosh(x)))


@in_float32("x")
@fused
def arcsinh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic sine."""
    x = as_float(x)
    size = abs(x)
    is_large = size > _LARGE
    small = where(is_large, 0, x)
    root = where(is_large, size, sqrt(1 + small * small))
    value = where(is_large, log(size) + math.log(2), log1p(size + small * small / (1 + root)))
    return with_gradient(where(x < 0, -value, value), (x, lambda gradient, _: gradient / root))


@in_float32("x")
@fused
def arccosh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic cosine."""
    x = as_float(x)
    root = sqrt(x - 1) * sqrt(x + 1)
    value = where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + root))
    return with_gradient(value, (x, lambda gradient, _: gradient / root))


@in_float32("x")
@fused
def arctanh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic tangent."""
    x = as_float(x)
    value = (log1p(x) - log1p(-x)) / 2
    return with_gradient(value, (x, lambda gradient, _: gradient / ((1 - x) * (1 + x))))


def _first_octant_angle(slope: Tensor) -> Tensor:
    """arctan from 0 to 1: its Taylor series, around 0 or around 1, whichever is nearer."""
    is_steep = slope > math.tan(math.pi / 8)
    near = where(is_steep, (slope - 1) / (slope + 1), slope)
    square = near * near
    series: Tensor | float = 0.0
    for term in reversed(range(_ARCTAN_TERMS)):
        series = 1 / (2 * term + 1) - square * series
    return where(is_steep, math.pi / 4, 0) + near * series


def _has_minus_sign(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # the second finds -0


@fused
def arctan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return _angle(*promote(y, x, at_least=DType.FLOAT32))


@in_float32("y", "x")
def _angle(y: Tensor, x: Tensor) -> Tensor:
    least, most = minimum(abs(y), abs(x)), maximum(abs(y), abs(x))
    slope = where(most == 0, 0, where(least == most, 1, least / most))  # also for two infinities
    angle = _first_octant_angle(slope)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(_has_minus_sign(x), math.pi - angle, angle)

    def over_squared_radius(part: Tensor) -> Tensor:
        # Scaled, so that the squares do not overflow. The scale cancels, so it has no gradient.
        scale = where(most == 0, 1, most).detach()
        squares = where(most == 0, 1, (x / scale) ** 2 + (y / scale) ** 2)
        return part / scale / squares / scale

    return with_gradient(
        where(_has_minus_sign(y), -angle, angle),
        (y, lambda gradient, _: sum_to_shape(gradient * over_squared_radius(x), y.shape)),
        (x, lambda gradient, _: sum_to_shape(gradient * over_squared_radius(-y), x.shape)),
    )


@in_float32("x")
@fused
def arctan(x: TensorLike) -> Tensor:
    """The inverse tangent, in radians."""
    x = as_float(x)
    return with_gradient(arctan2(x, 1), (x, lambda gradient, _: gradient / (1 + x * x)))


@in_float32("x")
@fused
def arcsin(x: TensorLike) -> Tensor:
    """The inverse sine, in radians."""
    x = as_float(x)
    cosine = sqrt((1 - x) * (1 + x))
    return with_gradient(arctan2(x, cosine), (x, lambda gradient, _: gradient / cosine))


@in_float32("x")
@fused
def arccos(x: TensorLike) -> Tensor:
    """The inverse cosine, in radians."""
    x = as_float(x)
    sine = sqrt((1 - x) * (1 + x))
    return with_gradient(arctan2(sine, x), (x, lambda gradient, _: -gradient / sine))
