"""Knows a row again by a hash of what the model reads from it.

That finds duplicates, and the rows that a saved model has already learnt from.
"""

import base64
import binascii
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gradloom.data.tables.stored import damaged
from gradloom.data.tables.targets import Answers
from gradloom.data.tables.terms import Bags
from gradloom.data.tables.threads import map_slices
from gradloom.dtypes import Array

_PROBES = 3  # the bits that a row sets in a filter
_MANY_ROWS = 100_000  # from here on, a filter has four bits a row and not eight
_SAMPLE = 5000
_ROWS_IN_CACHE = 1 << 15
_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
_RARE_TWINS = 0.25  # the equal rows that a row may expect by chance, and still count as unique


class RowKeys:
    """64-bit hashes of the rows that have a target. Stored filters depend on how they are made."""

    def __init__(self, values: Sequence[Any], answers: Answers) -> None:
        """`values` has what each of the model's columns read from the table."""
        count = len(answers.positions)
        columns = [_bag_hashes(x) if isinstance(x, Bags) else x for x in values]
        rows = slice(count) if count == answers.positions[-1] + 1 else answers.positions
        self.of_inputs = _hashes(columns, answers.positions[-1] + 1)[rows]
        self.of_rows = _mixed(self.of_inputs + _bits(answers.strata))
        sample = _sample(count)
        some = answers.positions[sample]
        chance = math.prod(chance_of_equality(_bits(column[some])) for column in columns)
        # Both figures are the number of equal rows that a row would have if columns were unrelated.
        self.twins_by_inputs = chance * count
        self._twins = self.twins_by_inputs * chance_of_equality(_bits(answers.strata[sample]))

    @property
    def inputs_are_unique(self) -> bool:
        return self.twins_by_inputs < _RARE_TWINS

    @property
    def rows_are_unique(self) -> bool:
        """False for a few coarse columns, in which independent rows are often equal."""
        return self._twins < _RARE_TWINS

    def originals(self) -> Array | None:
        """For each row, the first that equals it. None if chance explains all the equal rows."""
        return self._originals

    @functools.cached_property
    def _originals(self) -> Array | None:
        if not self.rows_are_unique:
            return None
        ordered = np.sort(self.of_rows)
        if not (ordered[1:] == ordered[:-1]).any():
            return None
        _, first, kinds, counts = np.unique(self.of_rows, True, True, True)
        twins = float(counts @ (counts - 1)) / len(kinds)
        return first[kinds] if twins > 4 * self._twins else None

    def numbered(self, rows: Array) -> Array:
        """Keys for `rows` in which the first, second and later of equal rows differ."""
        return numbered(self.of_rows[rows])


@dataclass(frozen=True)
class RowFilter:
    """A Bloom filter of the rows that one run trained on. No row can be read from it.

    It never misses one of its rows, and wrongly claims 3% of the others (15% in a long table).
    Where the inputs single a row out, the target has no part in its key, so that nobody can learn
    a person's target by trying each value.
    """

    bits: str  # as `packed` writes them
    size: int
    counts_rows: bool  # whether keys are of whole rows, with equal ones numbered

    def __post_init__(self) -> None:
        if not 0 < self.size < 2**32:
            raise damaged(self)

    @classmethod
    def of(cls, keys: RowKeys, rows: Array) -> Self:
        counts_rows = not keys.inputs_are_unique
        own = keys.numbered(rows) if counts_rows else keys.of_inputs[rows]
        return cls.of_keys(own, counts_rows=counts_rows)

    @classmethod
    def of_keys(cls, keys: Array, *, counts_rows: bool) -> Self:
        bits = np.zeros(max(8 * min(len(keys), _MANY_ROWS), 4 * len(keys), 64), bool)
        for places in _probes(keys, len(bits)):
            bits[places] = True
        return cls(packed(bits), len(bits), counts_rows)

    def holds(self, keys: RowKeys) -> Array:
        return self.holds_keys(numbered(keys.of_rows) if self.counts_rows else keys.of_inputs)

    def holds_keys(self, keys: Array) -> Array:
        bits = unpacked(self.bits, self.size)
        held: Array = np.logical_and.reduce([bits[places] for places in _probes(keys, self.size)])
        return held

    @property
    def error_rate(self) -> float:
        return float(unpacked(self.bits, self.size).mean()) ** _PROBES


def numbered(keys: Array) -> Array:
    """New keys, in which the first, second and later of equal ones differ."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    numbers = np.empty(len(keys), np.uint64)
    numbers[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return _mixed(keys + numbers)


def trained_on(filters: Sequence[RowFilter], keys: RowKeys) -> Array:
    """For each row, whether a run may have trained on it."""
    is_trained = np.zeros(len(keys.of_rows), bool)
    for one in filters:
        is_trained |= one.holds(keys)
    return is_trained


def is_beyond_chance(filters: Sequence[RowFilter], keys: RowKeys, is_trained: Array) -> bool:
    """Whether the filters claim more of these rows than they would of other rows like them."""
    mistaken = 1 - math.prod(1 - one.error_rate for one in filters)
    expected = len(is_trained) * (mistaken + min(keys.twins_by_inputs, _RARE_TWINS))
    return bool(is_trained.sum() > expected + 4 * math.sqrt(expected))


def chance_of_equality(values: Array) -> float:
    """The probability that two rows drawn at random have the same value."""
    values = values[_sample(len(values))]
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / max(len(values) * (len(values) - 1), 1)


def packed(bits: Array) -> str:
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), 1)).decode()


def unpacked(text: str, count: int) -> Array:
    size = -(-count // 8)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
    except (binascii.Error, zlib.error, ValueError):
        raise damaged(text) from None
    if len(data) != size:
        raise damaged(text)
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).view(bool)


def _sample(count: int) -> Array:
    if count <= _SAMPLE:
        return np.arange(count)
    return np.random.RandomState(0).randint(count, size=_SAMPLE)


def _hashes(columns: Sequence[Array], count: int) -> Array:
    """One hash for each of the first `count` rows."""

    def of_part(part: slice) -> Array:
        keys = np.zeros(part.stop - part.start, np.uint64)
        for column in columns:
            # One round is enough to keep the columns apart. The full mix comes once, at the end.
            keys += _bits(column[part])
            keys *= _ODD_FACTOR
            keys ^= keys >> np.uint64(29)
        return _mixed(keys)

    return np.concatenate(map_slices(of_part, count, _ROWS_IN_CACHE))


def _bag_hashes(column: Bags) -> Array:
    sums = np.append(np.uint64(0), _mixed(column.ids.astype(np.uint64)).cumsum())
    hashes: Array = np.diff(sums[column.starts])[column.codes]
    return hashes


def _bits(column: Array) -> Array:
    """uint64 for each row, equal where the cells mean the same. Hashes stay as they are."""
    if column.dtype == np.uint64:
        return column
    numbers = np.fmin(column, np.inf, dtype=np.float64)  # Every NaN becomes infinity.
    numbers += 0.0  # -0.0 becomes 0.0.
    # Saving a table again may change the last digits, so the lowest 20 bits are rounded away.
    bits: Array = numbers.view(np.uint64)
    bits += np.uint64(1 << 19)
    bits >>= np.uint64(20)
    return bits


def _mixed(keys: Array) -> Array:
    """The finaliser of SplitMix64, in which every bit of the result depends on every bit."""
    keys = keys + _ODD_FACTOR
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def _probes(keys: Array, size: int) -> Iterator[Array]:
    """Double hashing. A product and a shift bring 32 bits into range faster than a remainder."""
    low, high = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    for _ in range(_PROBES):
        places = np.multiply(low, size, dtype=np.uint64)
        places >>= np.uint64(32)
        yield places.view(np.int64)
        low += high
