"""Elementwise operators: arithmetic, comparisons, maths functions and activations."""

import math
from typing import Any

from gradloom.dtypes import is_float
from gradloom.frontends.torch.aten.table import Number, Operand, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops import arithmetic, maths, trigonometry
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import zeros_like
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


def _scaled(x: Any, alpha: Number) -> Any:
    return x if alpha == 1 else x * alpha


def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, maths.ceil(x), maths.floor(x)) if is_float(x.dtype) else x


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
        return _trunc(a / b)
    return (a - _fmod(a, b)) // b


@operator("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _scaled(x, beta)
    is_linear = scaled > threshold
    return where(is_linear, x, maths.log1p(maths.exp(where(is_linear, 0, scaled))) / beta)


@operator("hardtanh")
def _hardtanh(x: Tensor, low: Number, high: Number) -> Tensor:
    """Unlike in `clamp`, an element on a limit gets no gradient."""
    return where(x <= low, low, where(x >= high, high, x))


def _hardsigmoid(x: Tensor) -> Tensor:
    return _hardtanh(x + 3, 0, 6) * (1 / 6)


@operator("nan_to_num")
def _nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not is_float(x.dtype):
        return x
    largest = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38}.get(
        x.dtype.name, 3.4028234663852886e38
    )
    finite = where(x == math.inf, largest if high is None else high, x)
    finite = where(x == -math.inf, -largest if low is None else low, finite)
    return where(maths.isnan(x), nan or 0.0, finite)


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
        "trunc": _trunc,
        "exp": maths.exp,
        "exp2": lambda x: maths.exp(as_float(x) * math.log(2)),
        "expm1": maths.expm1,
        "log": maths.log,
        "log2": maths.log2,
        "log10": maths.log10,
        "log1p": maths.log1p,
        "sqrt": maths.sqrt,
        "rsqrt": lambda x: 1 / maths.sqrt(x),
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
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda x: x * _hardsigmoid(x),
        "mish": lambda x: x * maths.tanh(_softplus(x, 1, 20)),
        "log_sigmoid": lambda x: -_softplus(-x, 1, 20),
    }
)
