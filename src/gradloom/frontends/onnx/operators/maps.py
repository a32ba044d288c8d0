"""Elementwise operators, activations among them."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from gradloom.dtypes import FLOATS
from gradloom.frontends.onnx.elements import UnsupportedError
from gradloom.frontends.onnx.operators.table import (
    OPERATORS,
    AsIs,
    Call,
    Static,
    enter_all,
    on_device,
    one,
    operator,
)
from gradloom.nn import functional as F
from gradloom.tensors.ops import arithmetic, maths, trigonometry
from gradloom.tensors.ops.arithmetic import sign, where
from gradloom.tensors.ops.creation import ones
from gradloom.tensors.tensor import Tensor

_entered_before = set(OPERATORS)


def _folding(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *parts: functools.reduce(combine, parts)


enter_all(
    Abs=arithmetic.abs,
    Acos=trigonometry.arccos,
    Acosh=trigonometry.arccosh,
    Add=arithmetic.add,
    And=arithmetic.logical_and,
    Asin=trigonometry.arcsin,
    Asinh=trigonometry.arcsinh,
    Atan=trigonometry.arctan,
    Atanh=trigonometry.arctanh,
    BitwiseAnd=arithmetic.bitwise_and,
    BitwiseNot=arithmetic.invert,
    BitwiseOr=arithmetic.bitwise_or,
    BitwiseXor=arithmetic.bitwise_xor,
    Ceil=maths.ceil,
    Clip=arithmetic.clip,
    Cos=maths.cos,
    Cosh=trigonometry.cosh,
    Equal=arithmetic.equal,
    Erf=maths.erf,
    Exp=maths.exp,
    Expm1=maths.expm1,
    Floor=maths.floor,
    Greater=arithmetic.greater,
    GreaterOrEqual=arithmetic.greater_equal,
    IsNaN=maths.isnan,
    Less=arithmetic.less,
    LessOrEqual=arithmetic.less_equal,
    Log=maths.log,
    Log1p=maths.log1p,
    Max=_folding(arithmetic.maximum),
    Mean=lambda *parts: functools.reduce(arithmetic.add, parts) / len(parts),
    Min=_folding(arithmetic.minimum),
    Mul=arithmetic.multiply,
    Neg=arithmetic.negative,
    Not=arithmetic.logical_not,
    Or=arithmetic.logical_or,
    Reciprocal=lambda x: 1 / x,
    Round=maths.round,
    Sign=sign,
    Sin=maths.sin,
    Sinh=trigonometry.sinh,
    Sqrt=maths.sqrt,
    Sub=arithmetic.subtract,
    Sum=_folding(arithmetic.add),
    Tan=maths.tan,
    Tanh=maths.tanh,
    Where=where,
    Xor=arithmetic.logical_xor,
)


@operator("Pow")
def power(base: Tensor, exponent: AsIs) -> Tensor:
    """A constant exponent is passed as a number, so that a square is one multiplication."""
    is_number = isinstance(exponent, np.ndarray) and exponent.ndim == 0
    result = arithmetic.power(base, exponent.item() if is_number else on_device(exponent))
    return result.astype(base.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    if a._node.dtype in FLOATS:
        return abs(a) % abs(b) * sign(a)
    rest = a % b  # The lowest integer has no absolute value.
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    return a / b if a._node.dtype in FLOATS else (a - modulo(a, b, fmod=1)) // b


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return maths.isinf(x) & where(x < 0, bool(detect_negative), bool(detect_positive))


enter_all(
    Celu=lambda x, *, alpha=1.0: F.elu(x / alpha) * alpha,
    Elu=lambda x, *, alpha=1.0: F.elu(x, alpha),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    HardSwish=F.hardswish,
    LeakyRelu=lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    Mish=F.mish,
    PRelu=lambda x, slope: where(x < 0, slope * x, x),
    Relu=lambda x: F.relu(x).astype(x.dtype),
    Selu=lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    Shrink=lambda x, *, bias=0.0, lambd=0.5: where(abs(x) > lambd, x - sign(x) * bias, 0),
    Sigmoid=F.sigmoid,
    Softplus=lambda x: F.softplus(x),
    Softsign=lambda x: x / (1 + abs(x)),
    ThresholdedRelu=lambda x, *, alpha=1.0: where(x > alpha, x, 0),
)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Static = None,
    training_mode: Static = None,
    *,
    seed: int | None = None,
    call: Call,
) -> tuple[Tensor, Tensor]:
    """It drops in train mode, unless the file switches it off."""
    share = 0.5 if ratio is None else one(ratio)
    is_asked_for = training_mode is not None and bool(one(training_mode))
    if seed is not None and is_asked_for and share:
        raise UnsupportedError("gradloom cannot repeat the draws of a seed. Export without it.")
    if not call.training or (training_mode is not None and not is_asked_for):
        return x, ones(x.shape, bool)
    factors = F.dropout(ones(x.shape, x.dtype), share)
    return x * factors, factors != 0


ELEMENTWISE = frozenset(OPERATORS.keys() - _entered_before)
