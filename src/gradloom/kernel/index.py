"""Symbolic integers for addresses: sums of bounded variables, quotients and remainders.

Views are index arithmetic, so this is what lets a transpose or a convolution window fuse into a
kernel at no cost. It is also how kernels are vectorised. `lane(8)` is a variable that runs over a
vector's lanes; after simplifying, an address in which it stands alone is a contiguous load, and
one without it is a broadcast. For example (8i + lane) % 32 becomes 8 (i % 4) + lane.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from gradloom.dtypes import Shape

_serial_numbers = itertools.count()
_LANE_SERIAL = 2**62


class Atom:
    """A term that cannot be split further. It lies from `low` to `high`, both included."""

    __slots__ = ("high", "key", "lanes", "low")
    # Atoms sort by their newest variable, so sums start with what outer loops can compute.
    key: tuple[Any, ...]
    low: int
    high: int
    lanes: int  # 1, unless it depends on a lane


class Variable(Atom):
    __slots__ = ("value",)

    def __init__(self, low: int, high: int, value: Any, lanes: int = 1) -> None:
        self.low, self.high, self.lanes = low, high, lanes
        self.value = value  # the `Value` that holds it in the kernel
        self.key = (next(_serial_numbers) if lanes == 1 else _LANE_SERIAL + lanes, 0)


class Division(Atom):
    """The quotient or the remainder of a numerator that is never negative."""

    __slots__ = ("_quotient", "divisor", "is_remainder", "numerator")

    def __init__(self, numerator: Index, divisor: int, *, is_remainder: bool) -> None:
        self.numerator, self.divisor, self.is_remainder = numerator, divisor, is_remainder
        self.lanes = numerator.lanes
        self._quotient: Index | None = None
        self.key = (numerator.terms[-1][0].key[0], 1 + is_remainder, divisor, numerator.key)
        if is_remainder:
            self.low, self.high = 0, divisor - 1
        else:
            self.low, self.high = numerator.low // divisor, numerator.high // divisor

    def quotient(self) -> Index:
        """The simplified quotient, which every sum that has the remainder asks for."""
        if self._quotient is None:
            self._quotient = self.numerator // self.divisor
        return self._quotient


Term = tuple[Atom, int]


class Index:
    """An affine expression: constant + the sum of coefficient * atom. Division rounds down."""

    # Writing one kernel makes tens of thousands of these, so this class is written for speed.
    __slots__ = ("_key", "constant", "high", "lanes", "low", "terms")

    def __init__(self, constant: int = 0, terms: Iterable[Term] = ()) -> None:
        self.constant = low = high = constant
        self.terms = terms = tuple(terms)
        self._key: tuple[Any, ...] | None = None
        lanes = 1
        for atom, scale in terms:
            if scale > 0:
                low += scale * atom.low
                high += scale * atom.high
            else:
                low += scale * atom.high
                high += scale * atom.low
            if atom.lanes > lanes:
                lanes = atom.lanes
        self.low, self.high, self.lanes = low, high, lanes

    @property
    def key(self) -> tuple[Any, ...]:
        if self._key is None:
            self._key = (self.constant, *[(atom.key, scale) for atom, scale in self.terms])
        return self._key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms) if other else self
        if not other.terms:
            return self + other.constant
        if not self.terms:
            return other + self.constant
        return _sum(self.constant + other.constant, self.terms + other.terms)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1) or self is ZERO:
            return self if factor else ZERO
        return Index(self.constant * factor, [(atom, n * factor) for atom, n in self.terms])

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        if divisor == 1:
            return self, ZERO
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        # With a factor f of the divisor and 0 <= small < f, (f a + small) / (f d) is a / d.
        factors = {math.gcd(divisor, scale) for _, scale in rest.terms}
        factors.add(math.gcd(divisor, *(n for atom, n in rest.terms if atom.lanes == 1)))
        for factor in sorted(factors - {1, divisor}, reverse=True):
            large, small = rest._split(factor)
            if small.high < factor:
                quotient, remainder = divmod(large, divisor // factor)
                return whole + quotient, remainder * factor + small
        quotient = Index(0, [(Division(rest, divisor, is_remainder=False), 1)])
        remainder = Index(0, [(Division(rest, divisor, is_remainder=True), 1)])
        (atom, scale), *others = rest.terms
        if isinstance(atom, Division) and not (atom.is_remainder or others) and scale == 1:
            # (x / a + c) / d is (x + c a) / (a d): one division in place of two.
            inner = atom.numerator + rest.constant * atom.divisor
            quotient = inner // (atom.divisor * divisor)
        return whole + quotient, remainder

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(whole, rest) with self = whole * divisor + rest, and rest's lowest value in range."""
        multiples, others, low = [], [], self.constant
        for atom, scale in self.terms:
            if scale % divisor:
                others.append((atom, scale))
                low += scale * (atom.low if scale > 0 else atom.high)
            else:
                multiples.append((atom, scale // divisor))
        carry = low // divisor
        if not (carry or multiples):
            return ZERO, self
        return Index(carry, multiples), Index(self.constant - carry * divisor, others)

    def at_lane(self, number: int) -> Index:
        """The index that one lane sees."""
        if self.lanes == 1:
            return self
        total = Index(self.constant)
        for atom, scale in self.terms:
            if atom.lanes == 1:
                total += Index(0, [(atom, scale)])
            elif isinstance(atom, Division):
                parts = divmod(atom.numerator.at_lane(number), atom.divisor)
                total += parts[atom.is_remainder] * scale
            else:
                total += number * scale
        return total

    @property
    def is_contiguous(self) -> bool:
        """Whether consecutive lanes have consecutive values."""
        varying = [(atom, scale) for atom, scale in self.terms if atom.lanes > 1]
        return len(varying) == 1 and isinstance(varying[0][0], Variable) and varying[0][1] == 1

    def is_multiple_of(self, divisor: int) -> bool:
        return self.constant % divisor == 0 and all(n % divisor == 0 for _, n in self.terms)


ZERO = Index()


def _sum(constant: int, terms: Sequence[Term]) -> Index:
    """Collect equal atoms, and put d (x / d) + x % d together again as x."""
    # Keys are compared and never hashed, since a hash would walk all of a nested key.
    collected: list[Term] = []
    for atom, scale in sorted(terms, key=lambda term: term[0].key):
        if collected and collected[-1][0].key == atom.key:
            scale += collected.pop()[1]
        if scale:
            collected.append((atom, scale))
    for atom, scale in collected:
        if type(atom) is Division and atom.is_remainder:
            quotient, factor = atom.quotient(), atom.divisor * scale
            for part, n in quotient.terms:
                if not _has_term(collected, part, n * factor):
                    break
            else:
                used = [atom.key, *(part.key for part, _ in quotient.terms)]
                others = [term for term in collected if term[0].key not in used]
                return Index(constant - quotient.constant * factor, others) + atom.numerator * scale
    return Index(constant, collected)


def _has_term(terms: Sequence[Term], atom: Atom, scale: int) -> bool:
    return atom.key in [other.key for other, own in terms if own == scale]


def variable(low: int, high: int, value: Any) -> Index:
    return Index(low) if low == high else Index(0, [(Variable(low, high, value), 1)])


@functools.cache
def lane(count: int) -> Index:
    """0, 1, ... across the lanes of a vector."""
    return ZERO if count == 1 else Index(0, [(Variable(0, count - 1, None, count), 1)])


Coordinates = tuple[Index, ...]


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    position = ZERO
    for coordinate, extent in zip(coordinates, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: Index, shape: Sequence[int]) -> Coordinates:
    coordinates = []
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and math.prod(shape[:axis]) == 1:
            coordinate, position = position, ZERO  # the leading axis needs no remainder
        else:
            position, coordinate = divmod(position, shape[axis])
        coordinates.append(coordinate)
    return tuple(reversed(coordinates))


def reshape(coordinates: Coordinates, old: Shape, new: Shape) -> Coordinates:
    """The same element in another shape. Axes that the shapes share are left untouched."""
    if old == new:
        return coordinates
    result: list[Index] = []
    old_start = new_start = 0
    while new_start < len(new):
        # The shortest runs of old and of new axes that hold equally many elements.
        old_stop, new_stop = old_start, new_start + 1
        while True:
            old_run, new_run = old[old_start:old_stop], new[new_start:new_stop]
            if math.prod(old_run) == math.prod(new_run):
                break
            if math.prod(old_run) < math.prod(new_run):
                old_stop += 1
            else:
                new_stop += 1
        result += unflatten(flatten(coordinates[old_start:old_stop], old_run), new_run)
        old_start, new_start = old_stop, new_stop
    return tuple(result)
