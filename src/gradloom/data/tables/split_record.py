"""What a model file stores about the rows that the model was trained and validated on."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.tables.row_keys import RowFilter, unpacked
from gradloom.data.tables.splits import random_rows
from gradloom.data.tables.stored import damaged
from gradloom.data.tables.targets import Answers
from gradloom.data.tables.terms import Bags
from gradloom.dtypes import Array

_ROWS_FINGERPRINTED = 2000
_VALUES_SEARCHED = 10_000_000  # in looking for the training table at the start of a longer one


@dataclass(frozen=True)
class Score:
    name: str
    value: float


@dataclass(frozen=True)
class Split:
    """The first three fields are all that older files have. Their split was always random."""

    fraction: float
    seed: int
    fingerprint: str
    rule: str = "random"
    columns: tuple[str, ...] = ()
    held_out: str | None = None  # one bit for each row with a target, as `packed` writes them
    trained: tuple[RowFilter, ...] = ()  # of all the rows that any run has learnt
    has_one_table: bool = False  # whether every run so far was on the table of `fingerprint`
    # If the model went on to learn the held-out rows, these are its scores on them from before.
    scores: tuple[Score, ...] = ()
    # The held-out rows, if they were learnt in a refit that the model can undo.
    refit: RowFilter | None = None

    def __post_init__(self) -> None:
        is_known = self.rule in ("random", "time", "group", "file")
        if not 0 < self.fraction < 1 or self.seed < 0 or not is_known:
            raise damaged(self)

    @property
    def learnt(self) -> tuple[RowFilter, ...]:
        """Filters of all the rows that the saved weights have learnt."""
        return self.trained if self.refit is None else (*self.trained, self.refit)

    def held_out_rows(self, answers: Answers) -> Array:
        """For the table that `fingerprint` is of."""
        if self.held_out is None:
            return random_rows(answers.strata, self.fraction, self.seed)[1]
        return np.flatnonzero(unpacked(self.held_out, len(answers.positions)))

    def trained_at_start(self, values: list[Any], answers: Answers) -> Array:
        """Whether each row of the training table was learnt, if this table begins with that one.

        The result is empty for any other table.
        """
        count = len(answers.positions)
        tries = _VALUES_SEARCHED // (count + min(count, _ROWS_FINGERPRINTED) * len(values))
        for length in range(count, max(count - tries - 2, 1), -1):
            start = Answers(*(array[:length] for array in answers))
            if fingerprint(values, start) == self.fingerprint:
                is_trained = np.ones(length, bool)
                is_trained[self.held_out_rows(start)] = bool(self.scores)
                return is_trained
        return np.zeros(0, bool)


def fingerprint(values: list[Any], answers: Answers) -> str:
    """Of what was read, not of the file: saving a table in another form does not change it."""
    digest = hashlib.sha256(answers.targets.tobytes())
    rows = answers.positions[:: len(answers.positions) // _ROWS_FINGERPRINTED + 1]
    for column in values:
        some = (
            np.diff(column.starts)[column.codes[rows]] if isinstance(column, Bags) else column[rows]
        )
        with np.errstate(over="ignore"):
            digest.update((np.nan_to_num(some.astype("<f4")) + 0).tobytes())
    return digest.hexdigest()[:16]
