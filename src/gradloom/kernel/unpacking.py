"""Turns narrow numbers, packed in 32-bit words, into floats.

A device without an instruction for that needs only those for integers.
"""

from collections.abc import Callable

from gradloom.graph.attributes import Packing
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.values import Value

_SIGN = -(2**31)
_EXPONENT_STEP = 1 << 23  # one more in a float32's exponent
_EXPONENT_GAP = 127 - 15  # between the biases of float32 and float16


def unpacked(
    builder: Builder, packing: Packing, load: Callable[[Index], Value], position: Index
) -> Value:
    """The number at `position`, given the function that loads words."""
    per_word, lanes = packing.per_word, position.lanes
    first = position.at_lane(0)
    if lanes == 1:
        word, place = divmod(position, per_word)
        words, shifts = load(word), builder.integer((per_word - 1 - place) * packing.bits)
    elif position.is_contiguous and first.is_multiple_of(per_word) and lanes % per_word == 0:
        count = lanes // per_word
        words = builder.splat(load(first // per_word + lane(count)), count)
        if builder.capabilities.unpacks:
            return builder.define(Instruction.UNPACK, (words,), Type.FLOAT, lanes, packing)
        if count > 1:
            words = builder.pick([words], [n // per_word for n in range(lanes)])
        amounts = ((per_word - 1 - n % per_word) * packing.bits for n in range(lanes))
        shifts = builder.pack([builder.constant(amount, Type.INT) for amount in amounts])
    else:
        each = (unpacked(builder, packing, load, position.at_lane(n)) for n in range(lanes))
        return builder.pack(list(each))

    top = (words << shifts) & -(1 << 32 - packing.bits)  # each number alone, in the highest bits
    if packing is Packing.INT8:
        return top.convert(Type.FLOAT) * 2.0**-24
    return top.bitcast(Type.FLOAT) if packing is Packing.BFLOAT16 else _from_float16(top)


def _from_float16(top: Value) -> Value:
    size = (top & ~_SIGN) >> 3  # the exponent and the fraction, where a float32 has them
    normal = size + _EXPONENT_GAP * _EXPONENT_STEP
    # A subnormal is made as 2^-14 (1 + fraction) - 2^-14, since a device may flush its own.
    small = ((normal + _EXPONENT_STEP).bitcast(Type.FLOAT) - 2.0**-14).bitcast(Type.INT)
    bits = (size >= 31 * _EXPONENT_STEP).select(size | 255 * _EXPONENT_STEP, normal)
    return ((size < _EXPONENT_STEP).select(small, bits) | (top & _SIGN)).bitcast(Type.FLOAT)
