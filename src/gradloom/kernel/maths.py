"""exp, log and the other transcendental functions, from multiplications and bit operations.

Every target uses these. A CPU has no vector versions, PTX has only approximations, and WGSL's may
overflow or hold only on a small range. One version also gives one answer everywhere.
"""

import math
from collections.abc import Sequence

from gradloom.graph.attributes import HASH_LAST_SHIFT, HASH_STEPS, RANDOM_BITS
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.values import Value

_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_EXPONENT_BIAS = 127
_SIGN_BIT = 1 << 31
_INFINITY_BITS = 0x7F800000
_SMALLEST_NORMAL = 2.0**-126
_LARGEST = (2 - 2.0**-23) * 2.0**127
_SQRT_HALF_BITS = 0x3F3504F3

# ln 2 in two parts. The first is so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# (exp(r) - 1) / r to float32's precision for |r| <= ln(2) / 2.
_EXPM1_SERIES = [1 / math.factorial(power) for power in range(1, 8)]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """coefficients[0] + coefficients[1] x + ..., by Horner's rule."""
    total = x.multiply_add(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.multiply_add(x, coefficient)
    return total


def _keeping_nan(x: Value, result: Value) -> Value:
    return x.is_nan().select(x, result)


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    sign = x.bitcast(Type.INT) & _SIGN_BIT
    return (magnitude.bitcast(Type.INT) ^ sign).bitcast(Type.FLOAT)


def maximum(a: Value, b: Value) -> Value:
    """The larger, or NaN if either is."""
    # Both ways are exact. A device with approximate maths also has an instruction for this.
    if a.type is Type.FLOAT and a.builder.capabilities.has_approximate_maths:
        return a.builder.apply(Instruction.MAXIMUM_OR_NAN, a, b)
    return ((a > b) | a.is_nan()).select(a, b) if a.type is Type.FLOAT else a.at_least(b)


def minimum(a: Value, b: Value) -> Value:
    if a.type is Type.FLOAT and a.builder.capabilities.has_approximate_maths:
        return -maximum(-a, -b)  # a GPU negates an operand at no cost
    return ((a < b) | a.is_nan()).select(a, b) if a.type is Type.FLOAT else a.at_most(b)


def _scaled_exp(reduced: Value, twos: Value) -> Value:
    """exp(reduced) * 2^twos. The power comes in two halves, so it may be too large for a float."""
    both = twos.convert(Type.INT) + 2 * _EXPONENT_BIAS
    first, second = (
        (x << _MANTISSA_BITS).bitcast(Type.FLOAT) for x in (both >> 1, both - (both >> 1))
    )
    return (_polynomial(reduced, [1.0, *_EXPM1_SERIES]) * first).fenced() * second


def divide(a: Value, b: Value) -> Value:
    capabilities = a.builder.capabilities
    if b.instruction is Instruction.CONSTANT:
        return a / b
    if capabilities.has_approximate_maths:
        return a * b.builder.apply(Instruction.APPROXIMATE_RECIPROCAL, b)
    quotient = a / b
    if not capabilities.has_fast_maths:
        return quotient
    # A fast division by 1 may be a rounding off, and a saturated gate or softmax must be exactly 1.
    ordinary = b.bitcast(Type.INT).equals(_EXPONENT_BIAS << _MANTISSA_BITS).select(a, quotient)
    # Fast maths refines an estimate by Newton's method, which makes NaN of 1 / inf and of 1 / 0.
    # The rough reciprocal swaps 0 and infinity, keeps NaN, and is otherwise about 2 / b. A product
    # with it is right wherever the quotient is 0, infinite or NaN.
    rough_reciprocal = (_INFINITY_BITS - b.bitcast(Type.INT)).bitcast(Type.FLOAT)
    return quotient.is_nan().select(a * rough_reciprocal, ordinary)


def sqrt(x: Value) -> Value:
    if not x.builder.capabilities.has_fast_maths:
        return x.sqrt()
    # Fast maths computes x * rsqrt(x), which is NaN for an infinity.
    return x.bitcast(Type.INT).equals(_INFINITY_BITS).select(x, x.sqrt())


def exp(x: Value) -> Value:
    if x.builder.capabilities.has_approximate_maths:
        return x.builder.apply(Instruction.APPROXIMATE_EXP2, x * math.log2(math.e))
    bounded = x.at_least(-105.0).at_most(89.0)
    twos = (bounded * math.log2(math.e)).round()
    roughly = twos.multiply_add(-_LN2_HIGH, bounded).fenced()
    reduced = twos.multiply_add(-_LN2_LOW, roughly)
    return _keeping_nan(x, _scaled_exp(reduced, twos))


def expm1(x: Value) -> Value:
    return (abs(x) < 0.35).select(x * _polynomial(x, _EXPM1_SERIES), exp(x) - 1.0)


def tanh(x: Value) -> Value:
    decayed = expm1(abs(x) * -2.0)  # this lies from -1 to 0, so nothing overflows
    return _with_sign_of(x, divide(abs(decayed), decayed + 2.0))


def _log_near_one(excess: Value) -> Value:
    """log(1 + excess) for 1 + excess from √½ to √2: 2 atanh(s), with s = excess / (2 + excess)."""
    s = excess / (excess + 2.0)
    return s * _polynomial(s * s, [2 / (2 * term + 1) for term in range(5)])


def _log_parts(x: Value) -> tuple[Value, Value]:
    """(twos, log m) for a positive x = m * 2^twos with m from √½ to √2."""
    shifted = x.bitcast(Type.INT) + ((_EXPONENT_BIAS << _MANTISSA_BITS) - _SQRT_HALF_BITS)
    twos = ((shifted >> _MANTISSA_BITS) - _EXPONENT_BIAS).convert(Type.FLOAT)
    mantissa = ((shifted & _MANTISSA_MASK) + _SQRT_HALF_BITS).bitcast(Type.FLOAT)
    return twos, _log_near_one(mantissa - 1.0)


def log(x: Value) -> Value:
    twos, rest = _log_parts(x)
    result = twos.multiply_add(_LN2_HIGH, twos.multiply_add(_LN2_LOW, rest))
    result = (x < _SMALLEST_NORMAL).select((x < 0.0).select(math.nan, -math.inf), result)
    return ((x > _LARGEST) | x.is_nan()).select(x, result)


def log1p(x: Value) -> Value:
    return (abs(x) < 0.29).select(_log_near_one(x), log(x + 1.0))


def power(base: Value, exponent: Value) -> Value:
    size = abs(base)
    twos, rest = _log_parts(size)
    is_extreme = (size < _SMALLEST_NORMAL) | (size > _LARGEST)
    # In base 2, and with the whole part taken out before it can round the rest away.
    fraction = rest * math.log2(math.e)
    estimate = exponent.at_least(-1e30).at_most(1e30) * (twos + fraction)  # which stays finite
    estimate = is_extreme.select(((size < 1.0) ^ (exponent < 0.0)).select(-1e3, 1e3), estimate)
    whole = estimate.at_least(-151.0).at_most(128.0).round()
    rest_of_twos = exponent.multiply_add(twos, -whole).fenced()
    reduced = exponent.multiply_add(fraction, rest_of_twos) * math.log(2)
    result = _scaled_exp(reduced, whole)
    result = (estimate > 128.4).select(math.inf, (estimate < -151.0).select(0.0, result))
    result = size.equals(1.0).select(1.0, result)

    is_whole = exponent.floor().equals(exponent)
    is_odd = is_whole & ((exponent * 0.5).floor() < exponent * 0.5)
    result = is_odd.select(_with_sign_of(base, result), result)
    has_no_root = (base < 0.0) & (size <= _LARGEST) & ~is_whole
    result = (has_no_root | base.is_nan() | exponent.is_nan()).select(math.nan, result)
    is_one = (exponent.equals(0.0) & ~exponent.is_nan()) | (base.equals(1.0) & ~base.is_nan())
    return is_one.select(1.0, result)


_ERF_SERIES = [
    (-1) ** term * 2 / (math.sqrt(math.pi) * math.factorial(term) * (2 * term + 1))
    for term in range(7)
]
# Minimax fits of log(1 - erf(x)) / x from 0 to 4, whose erf is within 2e-8 and within 6e-7.
_ERF_TAIL = [
    *(-1.12838025, -0.636597735, -0.102919603, 0.0195839313),
    *(-0.000536893405, -0.00103243073, 0.000308812737, -3.1441661e-05),
]
_SHORT_ERF_TAIL = [-1.12836667, -0.636662176, -0.103047162, 0.0205102543, -0.00204073466]


def erf(x: Value) -> Value:
    """Near zero, 1 less the tail would cancel, so a series takes over there."""
    size = abs(x).at_most(10.0)  # both fits keep falling, and erf is 1 long before
    if x.builder.capabilities.has_approximate_maths:
        # In the epilogue of a product, each instruction here holds up the matrix units.
        exponent = size * _polynomial(size, [term * math.log2(math.e) for term in _SHORT_ERF_TAIL])
        tail = x.builder.apply(Instruction.APPROXIMATE_EXP2, exponent)
        return (abs(x) >= 2.0**-7).select(_with_sign_of(x, 1.0 - tail), x * _ERF_SERIES[0])
    tail = exp(size * _polynomial(size, _ERF_TAIL))
    far = _keeping_nan(x, _with_sign_of(x, 1.0 - tail))
    return (size < 0.5).select(x * _polynomial(x * x, _ERF_SERIES), far)


# The binary fraction of 1 / 2π in words of 32 bits, after one word of zeros.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
_SINE_SERIES = [(-1) ** term / math.factorial(2 * term + 1) for term in range(5)]
_COSINE_SERIES = [(-1) ** term / math.factorial(2 * term) for term in range(6)]


def _phase(size: Value) -> Value:
    """size / 2π modulo 1, in 32 bits of fixed point, for any float from 1/2 up.

    size is mantissa * 2^e. The bits of 1 / 2π above place e give only whole turns, so the 64
    after them are all that matter (Payne and Hanek's reduction).
    """
    bits = size.bitcast(Type.INT)
    mantissa = (bits & _MANTISSA_MASK) | (1 << _MANTISSA_BITS)
    place = (bits >> _MANTISSA_BITS) - (_EXPONENT_BIAS + _MANTISSA_BITS - 32)
    word, shift = place >> 5, place & 31

    def word_after(skipped: int) -> Value:
        found = size.builder.constant(_TURNS_PER_RADIAN[skipped], Type.INT)
        for number in range(1, 5):
            found = word.equals(number).select(_TURNS_PER_RADIAN[number + skipped], found)
        return found

    def window(skipped: int) -> Value:
        return (word_after(skipped) << shift) | (word_after(skipped + 1) >> 1 >> (31 - shift))

    carried = mantissa.convert(Type.FLOAT) * (window(1) >> 1).convert(Type.FLOAT) * 2.0**-31
    return mantissa * window(0) + carried.convert(Type.INT)


def _sine(size: Value, added_quarters: int) -> Value:
    """sin(size + added_quarters * π/2) for size >= 0."""
    phase = _phase(size)
    is_small = size < math.pi / 4
    quarters = is_small.select(0, (phase + (1 << 29)) >> 30)
    reduced = (phase - (quarters << 30)).convert(Type.FLOAT) * (2 * math.pi / 2**32)
    angle = is_small.select(size, reduced)
    quarters += added_quarters
    sine = angle * _polynomial(angle * angle, _SINE_SERIES)
    result = (quarters & 1).equals(0).select(sine, _polynomial(angle * angle, _COSINE_SERIES))
    result = (quarters & 2).equals(0).select(result, -result)
    return ((size > _LARGEST) | size.is_nan()).select(math.nan, result)


def sin(x: Value) -> Value:
    return _with_sign_of(x, _sine(abs(x), 0))


def cos(x: Value) -> Value:
    return _sine(abs(x), 1)


def _hash(x: Value) -> Value:
    for shift, multiplier in HASH_STEPS:
        x = (x ^ (x >> shift)) * multiplier
    return x ^ (x >> HASH_LAST_SHIFT)


def uniform(seed: Value, counter: Value, position: Value) -> Value:
    """A random number in [0, 1)."""
    stream = _hash(_hash(seed) + counter)
    bits = _hash(_hash(position + stream) ^ _hash(stream + seed))
    return (bits >> (32 - RANDOM_BITS)).convert(Type.FLOAT) * 2.0**-RANDOM_BITS
