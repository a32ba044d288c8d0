"""Elementwise operators: arithmetic, comparisons, maths functions and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gradloom.dtypes import is_float
from gradloom.frontends.torch.aten.table import Number, Operand, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops import arithmetic, maths, trigonometry
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import zeros_like
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import split
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


def _scaled(x: Any, alpha: Number) -> Any:
    return x if alpha == 1 else x * alpha


def _fmod(a: Tensor, b: Operand) -> Tensor:
    """The remainder with the sign of `a`."""
    rest = arithmetic.remainder(abs(a), abs(b))
    return where(a < 0, -rest, rest)


@operator("div.Tensor_mode div.Scalar_mode")
def _divide(a: Tensor, b: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return arithmetic.divide(a, b)
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    a = as_tensor(a)
    if is_float(a.dtype) or isinstance(b, float) or (isinstance(b, Tensor) and is_float(b.dtype)):
        return maths.trunc(a / b)
    return (a - _fmod(a, b)) // b


@operator("hardtanh")
def _hardtanh(x: Tensor, low: Number, high: Number) -> Tensor:
    """Unlike in `clamp`, an element on a limit gets no gradient."""
    return where(x <= low, low, where(x >= high, high, x))


def _ignoring_nan(prefers: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return where(prefers(a, b) | maths.isnan(b), a, b)


@operator("signbit")
def _is_negative(x: Operand) -> Tensor:
    """It is true of -0.0 too."""
    return (as_float(x) < 0) | (1 / as_float(x) < 0)


@operator("copysign.Tensor copysign.Scalar")
def _copy_sign(x: Tensor, sign: Operand) -> Tensor:
    return abs(as_float(x)) * where(_is_negative(sign), -1.0, 1.0)


@operator("round.decimals")
def _round_to(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return maths.round(x * scale) / scale if decimals >= 0 else maths.round(x / scale) * scale


def _power_of_two(bits: Operand) -> Tensor:
    return arithmetic.power(2, as_tensor(bits).astype("int32").clip(0, 30))


@operator("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar")
def _shift_left(x: Tensor, bits: Operand) -> Tensor:
    return x * arithmetic.power(2, as_tensor(bits).astype("int32"))


@operator("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar")
def _shift_right(x: Tensor, bits: Operand) -> Tensor:
    return x // _power_of_two(bits) // where(as_tensor(bits) > 30, 2, 1)


@operator("prelu _prelu_kernel")
def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if slopes.ndim == 1:
        slopes = slopes.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim else ())
    return where(x > 0, x, x * slopes)


@operator("elu")
def _elu(x: Tensor, alpha: Number, scale: Number, input_scale: Number) -> Tensor:
    curve = where(x > 0, x, alpha * maths.expm1(_scaled(x.clip(max=0), input_scale)))
    return curve if scale == 1 else curve * scale


@operator("glu")
def _gated(x: Tensor, dim: int) -> Tensor:
    values, gates = split(x, 2, dim)
    return values * F.sigmoid(gates)


@operator("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor):
        value = value.astype(x.dtype)
    elif not is_float(x.dtype):
        value = bool(value) if x.dtype == bool else int(value)
    return where(mask, value, x)


operators(
    {
        "add.Tensor add.Scalar": lambda a, b, alpha: arithmetic.add(a, _scaled(b, alpha)),
        "sub.Tensor sub.Scalar": lambda a, b, alpha: arithmetic.subtract(a, _scaled(b, alpha)),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha: arithmetic.subtract(b, _scaled(a, alpha)),
        "mul.Tensor mul.Scalar": arithmetic.multiply,
        "div.Tensor div.Scalar": arithmetic.divide,
        "floor_divide floor_divide.Scalar": arithmetic.floor_divide,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": arithmetic.remainder,
        "fmod.Tensor fmod.Scalar": _fmod,
        "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": arithmetic.power,
        "neg": arithmetic.negative,
        "abs": arithmetic.abs,
        "sign sgn": arithmetic.sign,
        "reciprocal": lambda x: 1 / x,
        "fmax": functools.partial(_ignoring_nan, arithmetic.greater_equal),
        "fmin": functools.partial(_ignoring_nan, arithmetic.less_equal),
        "hypot": lambda a, b: maths.sqrt(as_float(a) ** 2 + as_float(b) ** 2),
        "angle": lambda x: where(maths.isnan(x), x, where(x < 0, math.pi, 0.0)),
        "nan_to_num": lambda x, nan, high, low: maths.nan_to_num(
            x, nan=nan or 0.0, posinf=high, neginf=low
        ),
        "maximum": arithmetic.maximum,
        "minimum": arithmetic.minimum,
        "clamp clamp.Tensor": arithmetic.clip,
        "clamp_min clamp_min.Tensor": lambda x, low: arithmetic.clip(x, low, None),
        "clamp_max clamp_max.Tensor": lambda x, high: arithmetic.clip(x, None, high),
        "where.self where.ScalarSelf where.ScalarOther where.Scalar": where,
        "eq.Tensor eq.Scalar": arithmetic.equal,
        "ne.Tensor ne.Scalar": arithmetic.not_equal,
        "lt.Tensor lt.Scalar": arithmetic.less,
        "le.Tensor le.Scalar": arithmetic.less_equal,
        "gt.Tensor gt.Scalar": arithmetic.greater,
        "ge.Tensor ge.Scalar": arithmetic.greater_equal,
        "logical_and": arithmetic.logical_and,
        "logical_or": arithmetic.logical_or,
        "logical_xor": arithmetic.logical_xor,
        "logical_not": arithmetic.logical_not,
        "bitwise_and.Tensor bitwise_and.Scalar": arithmetic.bitwise_and,
        "bitwise_or.Tensor bitwise_or.Scalar": arithmetic.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar": arithmetic.bitwise_xor,
        "bitwise_not": arithmetic.invert,
        "isnan": maths.isnan,
        "isinf": maths.isinf,
        "isfinite": maths.isfinite,
        "floor": maths.floor,
        "ceil": maths.ceil,
        "round": maths.round,
        "trunc": maths.trunc,
        "exp": maths.exp,
        "exp2": lambda x: maths.exp(as_float(x) * math.log(2)),
        "expm1": maths.expm1,
        "log": maths.log,
        "log2": maths.log2,
        "log10": maths.log10,
        "log1p": maths.log1p,
        "sqrt": maths.sqrt,
        "rsqrt": maths.rsqrt,
        "erf": maths.erf,
        "sin": maths.sin,
        "cos": maths.cos,
        "tan": maths.tan,
        "tanh": maths.tanh,
        "sinh": trigonometry.sinh,
        "cosh": trigonometry.cosh,
        "asin": trigonometry.arcsin,
        "acos": trigonometry.arccos,
        "atan": trigonometry.arctan,
        "atan2": trigonometry.arctan2,
        "asinh": trigonometry.arcsinh,
        "acosh": trigonometry.arccosh,
        "atanh": trigonometry.arctanh,
        "zero": zeros_like,
        "relu": F.relu,
        "leaky_relu": F.leaky_relu,
        "gelu": F.gelu,
        "silu": F.silu,
        "sigmoid": F.sigmoid,
        "hardsigmoid": F.hardsigmoid,
        "hardswish": F.hardswish,
        "mish": F.mish,
        "softplus": F.softplus,
        "log_sigmoid": lambda x: -F.softplus(-x),
    }
)
