"""Several columns that one model predicts.

The model learns them as one regression. A number is standardised, and a target of classes has an
output for each class, which says whether the row has it. The squared error of those outputs is the
Brier score, which is least for the true probabilities.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.stored import damaged
from gradloom.data.tables.targets import Answers, ClassTarget, NumberTarget, OneTarget
from gradloom.data.tables.wording import shown
from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError

# The output for a row's own class. With it, two even classes vary as much as a standardised number.
_HAS_CLASS = 2.0


@dataclass(frozen=True)
class SeveralTargets:
    type: ClassVar[str] = "several"
    parts: tuple[OneTarget, ...]

    def __post_init__(self) -> None:
        if len({part.name for part in self.parts}) < max(len(self.parts), 2):
            raise damaged(self)

    @property
    def name(self) -> str:
        return ", ".join(part.name for part in self.parts)

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    def among(self, each: Sequence[Answers]) -> Answers:
        """The rows that have every target. The values are [rows, parts], with classes as ids."""
        positions = functools.reduce(np.intersect1d, (answers.positions for answers in each))
        values, targets = [], []
        for part, answers in zip(self.parts, each, strict=True):
            rows = np.searchsorted(answers.positions, positions)
            values.append(answers.strata[rows].astype(np.float64))
            own = answers.targets[rows]
            is_number = isinstance(part, NumberTarget)
            targets.append(
                own if is_number else _HAS_CLASS * (own[:, None] == np.arange(part.width))
            )
        return Answers(positions, np.stack(values, 1), np.hstack(targets).astype(np.float32))

    def divided(self, outputs: Array) -> list[tuple[OneTarget, Array]]:
        """Each part with its outputs as a model of that target alone gives them: as logits."""
        if outputs.shape[1:] != (self.width,):
            raise ShapeError(
                f"The targets {self.name} need {self.width} outputs, but the model's output has "
                f"shape {outputs.shape}. Give it that many."
            )
        ends = list(itertools.accumulate(part.width for part in self.parts))
        return [
            (part, _as_logits(own) if isinstance(part, ClassTarget) else own)
            for part, own in zip(self.parts, np.split(outputs, ends[:-1], axis=1), strict=True)
        ]

    def answers(self, outputs: Array) -> Array:
        """[rows, parts]: floats if all are numbers, and otherwise objects."""
        are_numbers = all(isinstance(part, NumberTarget) for part in self.parts)
        answers = [part.answers(own) for part, own in self.divided(outputs)]
        return np.stack([x if are_numbers else x.astype(object) for x in answers], 1)


Target: TypeAlias = ClassTarget | NumberTarget | SeveralTargets


def joined(target: Target, each: Sequence[Answers], table: Table) -> Answers:
    """The answers for `target`, from those for each of its columns in `table`."""
    answers = target.among(each) if isinstance(target, SeveralTargets) else each[0]
    if not len(answers.positions):
        raise DataError(
            f"No row of {table.name} has all of the targets {shown(target.name)}. Fill them in, or "
            "train a model for each."
        )
    return answers


def _as_logits(outputs: Array) -> Array:
    """A regression may answer below 0. Such a class gets a small probability."""
    logits: Array = np.log(np.maximum(outputs / _HAS_CLASS, 1e-3))
    return logits
