"""The attributes of operations that need more than a tuple."""

import enum
from typing import Any, NamedTuple

from gradloom.dtypes import Shape
from gradloom.errors import Float16RangeError, GradloomError, RangeError


class Window(NamedTuple):
    """How a convolution or a pooling slides. Each field has one entry a spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # (before, after)
    dilation: tuple[int, ...]

    @property
    def span(self) -> Shape:
        """The input elements between a window's first tap and its last, both included."""
        return tuple(
            (size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)
        )

    def output_extent(self, input_extent: Shape) -> Shape:
        return tuple(
            (extent + sum(padding) - span) // stride + 1
            for extent, padding, span, stride in zip(
                input_extent, self.padding, self.span, self.stride, strict=True
            )
        )


class Attending(NamedTuple):
    scale: float
    is_causal: bool  # query i sees the keys up to i


# The elements after each part's result that hold its logsumexp. One would do, but four keep the
# rows aligned.
LOGSUMEXP_PLACES = 4


class CacheAttending(NamedTuple):
    """With several `parts`, the result is [queries, parts, size + LOGSUMEXP_PLACES]."""

    scale: float
    window: int | None = None  # a query sees at most so many rows, its own included
    parts: int = 1
    # Only from the compiler: a Graph that makes the query, and the key and value of the last row.
    # The operands are then the keys, the values, that row's number, and this graph's inputs.
    enclosed: Any = None


# A word holds so many 4-bit integers, the first in its lowest bits. NIBBLE_ZERO is added to each.
NIBBLES = 8
NIBBLE_ZERO = 8


class MatrixUnits(NamedTuple):
    """Marks a product that runs on matrix units, such as tensor cores.

    With `split_k`, its result has a new first axis: the partial sums over each so much of K.
    """

    split_k: int | None = None


class RunSorting(NamedTuple):
    run_length: int
    is_descending: bool


class IndexKind(enum.IntEnum):
    """What an index stands for. The numbers are those that kernels report; 0 is no error."""

    POSITION = 1  # may count from the end, as in NumPy
    TOKEN = 2
    LABEL = 3
    OVERFLOW = 4  # 0 where an integer result fits its type, and otherwise that type's bits
    FLOAT16_OVERFLOW = 5  # 0 unless a model has proved too large for precision="f16"
    BIN = 6  # of bincount or segment_sum
    VARYING_POSITION = 7  # 0, or else a position outside an axis whose length varies between calls


class IndexCheck(NamedTuple):
    kind: IndexKind
    limit: int

    @property
    def lowest(self) -> int:
        return -self.limit if self.kind is IndexKind.POSITION else 0

    def error(self, value: int) -> GradloomError:
        if self.kind is IndexKind.FLOAT16_OVERFLOW:
            return Float16RangeError(
                "The model cannot run in f16: its results are NaN or infinite, whatever the loss "
                "scale, and float16 ends at 65,504. Scale the inputs, or use precision 'bf16' or "
                "'f32'. gl.evaluate with precision='f16' names a layer that overflows."
            )
        allowed = f"{self.lowest} to {self.limit - 1}"
        if self.kind is IndexKind.OVERFLOW:
            # The value that is reported is the number of bits that the type's largest value has.
            name, largest = {7: "int8", 8: "uint8"}.get(value, "int32"), 2 ** min(value, 31) - 1
            return RangeError(
                f"A sum or product of integers does not fit {name}, which holds up to {largest:,}. "
                "Convert the operands with .astype('float32') first."
            )
        if self.kind is IndexKind.LABEL and self.limit == 1:
            return RangeError(
                f"The model has one output, but got label {value}. Give the last layer an output "
                "for each class, or for two use F.binary_cross_entropy_with_logits."
            )
        if self.kind is IndexKind.LABEL:
            return RangeError(
                f"The model has {self.limit} classes, so labels run from {allowed}, but got label "
                f"{value}. Number the classes from 0, or give the last layer more outputs."
            )
        if self.kind is IndexKind.VARYING_POSITION:
            return RangeError(
                f"Index {value} is out of range for an axis whose length varies between calls. "
                "Compare the indices with that length in this call."
            )
        if self.kind is IndexKind.BIN:
            return RangeError(
                f"There are {self.limit} bins or segments, so their numbers run from {allowed}, "
                f"but got {value}. Number them from 0, or ask for more."
            )
        if self.kind is IndexKind.TOKEN:
            return RangeError(
                f"The embedding has {self.limit} rows, so ids run from {allowed}, but got id "
                f"{value}. Check the tokenizer, or give the embedding more rows."
            )
        return RangeError(
            f"Index {value} is out of range for an axis of length {self.limit}. "
            f"Use indices from {allowed}."
        )


# A random draw is a hash of (seed, counter, position). One round of the hash is
# x ^= x >> shift; x *= multiplier for each pair, and then x ^= x >> the last shift.
# These are the "lowbias32" constants that Chris Wellons found.
HASH_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B))
HASH_LAST_SHIFT = 16
RANDOM_BITS = 24  # as many as a float32 in [0, 1) holds evenly
