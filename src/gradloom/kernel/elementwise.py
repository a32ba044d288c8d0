"""The graph's maps in the kernel language, with NumPy's answers in the corner cases."""

import operator
from collections.abc import Callable
from functools import partial

from gradloom.dtypes import FLOATS, INT32_MAX, INT32_MIN, DType
from gradloom.graph.ops import Op
from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.conversions import rounded
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.values import Value

_LARGEST_FLOAT_IN_INT32 = 2.0**31 - 128


def apply_map(builder: Builder, op: Op, dtype: DType, *operands: Value) -> Value:
    """One map, whose result has type `dtype`."""
    if op is Op.CAST:
        result = _cast(operands[0], dtype)
    elif op in _MAPS_WITH_LOOPS:
        result = _MAPS_WITH_LOOPS[op](builder, *operands)
    else:
        result = _MAPS[op](*operands)
    # An 8-bit integer wraps as NumPy's does.
    if dtype is DType.INT8:
        return ((result + 128) & 255) - 128
    return result & 255 if dtype is DType.UINT8 else result


def _cast(x: Value, dtype: DType) -> Value:
    if x.type is Type.BOOL:
        if dtype is DType.BOOL:
            return x
        return x.select(1.0, 0.0) if dtype in FLOATS else x.select(1, 0)
    if dtype is DType.BOOL:
        return ~_compare(Value.equals, x, x.builder.constant(0, x.type))
    if dtype in FLOATS:
        return rounded(x if x.type is Type.FLOAT else x.convert(Type.FLOAT), dtype)
    if x.type is Type.INT:
        return x
    whole = x.at_least(float(INT32_MIN)).at_most(_LARGEST_FLOAT_IN_INT32).convert(Type.INT)
    return x.is_nan().select(0, (x > _LARGEST_FLOAT_IN_INT32).select(INT32_MAX, whole))


def _subtract(a: Value, b: Value) -> Value:
    # A shader compiler may take x - x for 0, even of an infinity.
    return a * 0.0 + 0.0 if a is b and a.type is Type.FLOAT else a - b


def _compare(relation: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A comparison that is false for a NaN, which fast maths may answer either way.

    It compares disguised values. Otherwise a shader compiler turns where(x <= y, y, x) into
    max(x, y), which drops a NaN too.
    """
    if a.type is not Type.FLOAT or not a.builder.capabilities.has_fast_maths:
        return relation(a, b)
    holds = relation(a.disguised(), b.disguised())
    for x in a, b:
        if x.instruction is not Instruction.CONSTANT:
            holds &= ~x.is_nan()
    return holds


def _integer_division(a: Value, b: Value) -> tuple[Value, Value]:
    """(quotient rounded down, remainder); both 0 for a divisor of 0."""
    # The hardware traps on a divisor of 0, and on -1 under the lowest integer.
    is_special = b.equals(0) | b.equals(-1)
    divisor = is_special.select(1, b)
    quotient = a / divisor
    remainder = a - quotient * divisor
    overshot = ~remainder.equals(0) & ((remainder ^ divisor) < 0)
    quotient = is_special.select(a * b, overshot.select(quotient - 1, quotient))
    return quotient, overshot.select(remainder + divisor, remainder)


def _high_half(x: Value) -> Value:
    """The first 12 significant bits of x. Products of such halves are exact."""
    return (x.bitcast(Type.INT) & -(1 << 12)).bitcast(Type.FLOAT)


def _float_division(builder: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """(quotient rounded down, remainder); both NaN where the quotient overflows."""
    lanes = max(a.lanes, b.lanes)
    size = abs(b)
    high = _high_half(size)
    left = builder.local(builder.splat(abs(a), lanes))
    # Long division. Each iteration takes off at least 11 of the quotient's 128 bits.
    for _ in builder.loop(14):
        now = left.get()
        digits = (
            _high_half(maths.divide(now, size).at_most(2.0**127) * (1 - 2.0**-20))
            .floor()
            .at_least(1.0)
        )
        less = (now - digits * high).fenced() - digits * (size - high).fenced()
        left.set((now >= size).select(less, now))
    truncated = (a < 0.0).select(-left.get(), left.get())
    is_undefined = (left.get() >= size) | a.is_nan() | b.is_nan() | left.get().is_nan()
    overshot = (left.get() > 0.0) & ((a < 0.0) ^ (b < 0.0))
    quotient = maths.divide(a - truncated, b).round()
    quotient = b.equals(0.0).select(maths.divide(a, b), is_undefined.select(float("nan"), quotient))
    remainder = is_undefined.select(float("nan"), overshot.select(truncated + b, truncated))
    return (overshot & ~is_undefined).select(quotient - 1.0, quotient), remainder


def _division(builder: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    return _float_division(builder, a, b) if a.type is Type.FLOAT else _integer_division(a, b)


def _power(builder: Builder, base: Value, exponent: Value) -> Value:
    if base.type is Type.FLOAT:
        return maths.power(base, exponent)
    lanes = max(base.lanes, exponent.lanes)
    product = builder.local(builder.constant(1, Type.INT, lanes))
    square = builder.local(builder.splat(base, lanes))
    for bit in builder.loop(31):
        is_set = ((exponent >> builder.integer(bit)) & 1).equals(1)
        product.set(is_set.select(product.get() * square.get(), product.get()))
        square.set(square.get() * square.get())
    return ((exponent < 0) & ~abs(base).equals(1)).select(0, product.get())


_MAPS_WITH_LOOPS: dict[Op, Callable[..., Value]] = {
    Op.FLOOR_DIVIDE: lambda builder, a, b: _division(builder, a, b)[0],
    Op.REMAINDER: lambda builder, a, b: _division(builder, a, b)[1],
    Op.POWER: _power,
}
_MAPS: dict[Op, Callable[..., Value]] = {
    Op.NEGATE: operator.neg,
    Op.ABS: abs,
    Op.EXP: maths.exp,
    Op.EXPM1: maths.expm1,
    Op.LOG: maths.log,
    Op.LOG1P: maths.log1p,
    Op.SQRT: maths.sqrt,
    Op.SIN: maths.sin,
    Op.COS: maths.cos,
    Op.TANH: maths.tanh,
    Op.ERF: maths.erf,
    Op.FLOOR: Value.floor,
    Op.ROUND: Value.round,
    Op.IS_NAN: Value.is_nan,
    Op.NOT: operator.invert,
    Op.ADD: operator.add,
    Op.SUBTRACT: _subtract,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: maths.divide,
    Op.MAXIMUM: maths.maximum,
    Op.MINIMUM: maths.minimum,
    Op.LESS: partial(_compare, operator.lt),
    Op.LESS_EQUAL: partial(_compare, operator.le),
    Op.EQUAL: partial(_compare, Value.equals),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.WHERE: Value.select,
}
