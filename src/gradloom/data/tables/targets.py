"""The column that a model predicts: classes or a number."""

import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from gradloom.data.preprocessing import likeliest
from gradloom.data.tables.cells import Words
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import Known, Quantities, parse_number, read_numbers
from gradloom.data.tables.spelling import Spelling
from gradloom.data.tables.stored import damaged
from gradloom.data.tables.wording import option
from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError


class Answers(NamedTuple):
    """The rows of a table that have a target."""

    positions: Array
    values: Array  # in the user's terms
    targets: Array  # as `gl.fit` takes them; -1 for a label that the model does not have

    @property
    def strata(self) -> Array:
        """What a split is stratified by: class ids, or the numbers in the table's own units.

        Of several targets, the first counts.
        """
        if self.values.ndim == 2:
            return self.values[:, 0]
        return self.values if self.targets.dtype.kind == "f" else self.targets

    @property
    def each_target(self) -> list[Array]:
        """Each target's class ids, or its numbers in the table's own units."""
        return list(self.values.T) if self.values.ndim == 2 else [self.strata]


@dataclass(frozen=True)
class ClassTarget:
    type: ClassVar[str] = "classes"
    name: str
    labels: tuple[str | int | bool, ...]

    def __post_init__(self) -> None:
        if len(set(map(type, self.labels))) != 1 or len(set(self.labels)) < len(self.labels):
            raise damaged(self)

    @property
    def width(self) -> int:
        return len(self.labels)

    def read(self, table: Table, column: int, spelling: Spelling) -> Answers:
        return self.among(table.cells(column).words(), spelling)

    def among(self, words: Words, spelling: Spelling) -> Answers:
        distinct, codes = words
        if type(self.labels[0]) is int:
            wholes = map(whole_number, distinct)
            distinct = [w if n is None else str(n) for w, n in zip(distinct, wholes, strict=True)]
        ids = spelling.positions(distinct, [str(label) for label in self.labels])
        has_label = (ids >= 0) | np.array([bool(spelling.key(word)) for word in distinct])
        labels = [self.labels[at] if at >= 0 else w for at, w in zip(ids, distinct, strict=True)]
        positions = np.flatnonzero(has_label[codes])
        codes = codes[positions]
        return Answers(positions, np.array(labels, object)[codes], ids[codes])

    def answers(self, outputs: Array) -> Array:
        return likeliest(outputs, self.labels)


@dataclass(frozen=True)
class NumberTarget:
    """The model learns (value - mean) / deviation."""

    type: ClassVar[str] = "number"
    width: ClassVar[int] = 1
    name: str
    mean: float
    deviation: float
    unit: str
    typical: float

    def __post_init__(self) -> None:
        if min(self.deviation, self.typical) <= 0:
            raise damaged(self)

    def read(self, table: Table, column: int, spelling: Spelling) -> Answers:
        found = read_numbers(table, column, spelling.missing, Known(self.unit, self.typical))
        require_numbers(table, column, found)
        return self.among(found.values)

    def among(self, values: Array) -> Answers:
        positions = np.flatnonzero(~np.isnan(values))
        scaled = (values[positions, None] - self.mean) / self.deviation
        return Answers(positions, values[positions], scaled.astype(np.float32))

    def answers(self, outputs: Array) -> Array:
        if outputs.shape[1:] not in ((), (1,)):
            raise ShapeError(
                f"The model predicts the one number {self.name!r}, but its output has shape "
                f"{outputs.shape}. Give it one output."
            )
        return outputs.reshape(-1).astype(np.float64) * self.deviation + self.mean


OneTarget: TypeAlias = ClassTarget | NumberTarget


def is_code(word: str) -> bool:
    """Digits that are no quantity: with a zero in front, or more than a float holds."""
    return re.fullmatch(r"0\d+|\d{16,}", word) is not None


def whole_number(word: str) -> int | None:
    number = parse_number(word)
    if number is None or number.unit or number.is_ambiguous or is_code(word) or "(" in word:
        return None
    value = number.value(None)
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


def require_numbers(table: Table, column: int, found: Quantities) -> None:
    """A target is never guessed at."""
    if len(found.strays):
        (word,) = table.cells(column).take(found.strays[:1]).texts()
        raise DataError(
            f"{table.quote(column, found.strays[0])} is not a number, which the target of a "
            f"regression must be. Correct it, or in training leave such rows out with "
            f"{option('missing', [word])}."
        )
