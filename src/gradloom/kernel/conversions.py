"""Converts between float32 and the 16-bit floats with integer operations alone.

These serve a device that has no instruction for a type, or whose instruction does not promise to
round to even and to keep subnormal numbers. The 16 bits are the low half of an INT.
"""

from gradloom.dtypes import HALVES, DType
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.values import Value

_SIGN = -(2**31)
_EXPONENT_STEP = 1 << 23  # one more in a float32's exponent
_INFINITY = 255 * _EXPONENT_STEP
_BIAS_GAP = 127 - 15  # between the exponent biases of float32 and float16
_FLOAT16_INFINITY = 0x7C00
_QUIET_NAN = {DType.FLOAT16: 0x7E00, DType.BFLOAT16: 0x7FC0}


def is_emulated(capabilities: Capabilities, dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float that no instruction of the device converts."""
    return dtype in HALVES and dtype not in capabilities.converts


def rounded(value: Value, dtype: DType) -> Value:
    """What storing `value` as `dtype` and loading it again would give."""
    builder = value.builder

    def nearest() -> Value:
        if is_emulated(builder.capabilities, dtype):
            bits = to_bits(value, dtype)
            result = from_bits(bits, dtype)
            builder.remember(("bits", result, dtype), lambda: bits)
        else:
            result = builder.define(Instruction.ROUND_TO, (value,), Type.FLOAT, value.lanes, dtype)
        return already_rounded(result, dtype)

    return builder.remember(("rounded", value, dtype), nearest) if dtype in HALVES else value


def already_rounded(value: Value, dtype: DType) -> Value:
    """Notes that `dtype` holds `value` exactly, so that rounding it again takes no code."""
    return value.builder.remember(("rounded", value, dtype), lambda: value)


def from_bits(bits: Value, dtype: DType) -> Value:
    """The float32 with the value of these 16 bits."""
    top = bits << 16
    if dtype is DType.BFLOAT16:  # which is the upper half of a float32
        return top.bitcast(Type.FLOAT)
    size = (top & ~_SIGN) >> 3  # the exponent and the fraction, where a float32 has them
    normal = size + _BIAS_GAP * _EXPONENT_STEP
    # A subnormal is made as 2^-14 (1 + fraction) - 2^-14, since a device may flush its own.
    small = ((normal + _EXPONENT_STEP).bitcast(Type.FLOAT) - 2.0**-14).bitcast(Type.INT)
    large = (size >= 31 * _EXPONENT_STEP).select(size | _INFINITY, normal)
    return ((size < _EXPONENT_STEP).select(small, large) | (top & _SIGN)).bitcast(Type.FLOAT)


def to_bits(x: Value, dtype: DType) -> Value:
    """The bits of the nearest 16-bit float. A tie goes to the even one."""
    return x.builder.remember(("bits", x, dtype), lambda: _nearest_bits(x, dtype))


def _nearest_bits(x: Value, dtype: DType) -> Value:
    bits = x.bitcast(Type.INT)
    size = bits & ~_SIGN
    if dtype is DType.BFLOAT16:
        nearest = _shifted_to_even(bits, 16)
    else:
        normal = _shifted_to_even(size - _BIAS_GAP * _EXPONENT_STEP, 13).at_most(_FLOAT16_INFINITY)
        # A subnormal float16 counts steps of 2^-24.
        small = (size.bitcast(Type.FLOAT) * 2.0**24).round().convert(Type.INT)
        is_small = size < (_BIAS_GAP + 1) * _EXPONENT_STEP
        nearest = is_small.select(small, normal) | ((bits >> 16) & 0x8000)
    return (size > _INFINITY).select(_QUIET_NAN[dtype], nearest)


def _shifted_to_even(bits: Value, count: int) -> Value:
    """bits / 2^count, rounded. A carry out of the fraction raises the exponent, as it should."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count
