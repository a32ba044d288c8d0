"""Special functions that probability distributions need, from series and continued fractions."""

import math

from gradloom.frontends.torch.aten.table import operator
from gradloom.tensors.ops.arithmetic import maximum, minimum, where
from gradloom.tensors.ops.maths import (
    as_float,
    erf,
    exp,
    isinf,
    log,
    log1p,
    round,
    sin,
    sqrt,
    tan,
)
from gradloom.tensors.record import with_gradient
from gradloom.tensors.tensor import Tensor

_ROOT_PI = math.sqrt(math.pi)
_TAIL = 1.5  # from here on, erfc comes from its continued fraction
_FRACTION_DEPTH = 32
# A recurrence first raises a gamma function's argument by this, so that Stirling's series holds.
_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # B2, B4, B6 and B8


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x²) erfc(x) for x from `_TAIL` on, by Laplace's continued fraction."""
    x = denominator = maximum(x, _TAIL)
    for level in range(_FRACTION_DEPTH, 0, -1):
        denominator = x + level / 2 / denominator
    return 1 / (_ROOT_PI * denominator)


@operator("erfc")
def _erfc(x: Tensor) -> Tensor:
    x = as_float(x)
    value = where(x < _TAIL, 1 - erf(x), exp(-x * x) * _scaled_tail(x))
    return with_gradient(value, (x, lambda gradient, _: gradient * (-2 / _ROOT_PI) * exp(-x * x)))


@operator("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    x = as_float(x)
    value = where(x < _TAIL, exp(minimum(x, _TAIL) ** 2) * (1 - erf(x)), _scaled_tail(x))
    return with_gradient(value, (x, lambda gradient, y: gradient * (2 * x * y - 2 / _ROOT_PI)))


@operator("special_log_ndtr")
def _log_normal_cdf(x: Tensor) -> Tensor:
    x = as_float(x)
    t = x * math.sqrt(0.5)
    value = where(x < -1, log(_erfcx(-t) / 2) - t * t, log1p(-_erfc(t) / 2))
    slope = math.sqrt(2 / math.pi)
    return with_gradient(value, (x, lambda gradient, _: gradient * slope / _erfcx(-t)))


def _inverse_erf(size: Tensor, complement: Tensor) -> Tensor:
    """The x from 0 up with erf(x) = `size`. `complement` is 1 - size, with all its digits."""
    # Winitzki's approximation, and then Newton's method. In the tail that works on log erfc(x).
    logarithm = where(size < 0.5, log1p(-size * size), log(complement * (1 + size)))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = sqrt(maximum(sqrt(middle * middle - logarithm / 0.147) - middle, 0))
    for _ in range(2):
        scaled = _erfcx(x)
        in_tail = (log(scaled) - x * x - log(complement)) * scaled
        x = x + _ROOT_PI / 2 * where(size < 0.5, (size - erf(x)) * exp(x * x), in_tail)
    return where(complement == 0, math.inf, where(complement > 0, x, math.nan))


@operator("erfinv")
def _erfinv(y: Tensor) -> Tensor:
    y = as_float(y)
    x = _inverse_erf(abs(y), 1 - abs(y))
    signed = where(y < 0, -x, x)
    return with_gradient(signed, (y, lambda gradient, x: gradient * (_ROOT_PI / 2) * exp(x * x)))


@operator("special_ndtri")
def _normal_quantile(p: Tensor) -> Tensor:
    p = as_float(p)
    x = math.sqrt(2) * _inverse_erf(abs(2 * p - 1), 2 * minimum(p, 1 - p))
    return with_gradient(
        where(p < 0.5, -x, x),
        (p, lambda gradient, x: gradient * math.sqrt(2 * math.pi) * exp(x * x / 2)),
    )


@operator("lgamma")
def _log_gamma(x: Tensor) -> Tensor:
    x = as_float(x)
    z = where(x < 0, 1 - x, x)
    small = minimum(z, _SHIFT)
    rising = where(z < _SHIFT, math.prod((small + n for n in range(1, _SHIFT)), start=small), 1)
    z = where(z < _SHIFT, z + _SHIFT, z)
    series = sum(
        b / (2 * k * (2 * k - 1)) * (1 / z) ** (2 * k - 1) for k, b in enumerate(_BERNOULLI, 1)
    )
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - log(rising)
    reflected = math.log(math.pi) - log(abs(sin(math.pi * (x - round(x))))) - value
    value = where(isinf(x), math.inf, where(x < 0, reflected, where((x == 1) | (x == 2), 0, value)))
    return with_gradient(value, (x, lambda gradient, _: gradient * _digamma(x)))


@operator("digamma")
def _digamma(x: Tensor) -> Tensor:
    x = as_float(x)
    z = where(x < 0, 1 - x, x)
    far = z + _SHIFT
    series = sum(b / (2 * k) * (1 / far) ** (2 * k) for k, b in enumerate(_BERNOULLI, 1))
    value = log(far) - 0.5 / far - series - sum(1 / (z + n) for n in range(_SHIFT))
    reflected = where(x == round(x), math.nan, value - math.pi / tan(math.pi * (x - round(x))))
    value = where(x < 0, reflected, value)
    return with_gradient(value, (x, lambda gradient, _: gradient * _trigamma(x)))


def _trigamma(x: Tensor) -> Tensor:
    z = where(x < 0, 1 - x, x)
    inverse = 1 / (z + _SHIFT)
    series = sum(b * inverse ** (2 * k) for k, b in enumerate(_BERNOULLI, 1))
    value = inverse * (1 + inverse / 2 + series) + sum((z + n) ** -2 for n in range(_SHIFT))
    sine = sin(math.pi * (where(x < 0, x, 0.5) - round(x)))
    return where(x < 0, (math.pi / sine) ** 2 - value, value)
