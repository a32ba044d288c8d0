"""What the recipes for tables, pictures, text and fine-tuning have in common."""

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradloom.data.dataset import Dataset
from gradloom.nn import Module
from gradloom.recipes.job import Job
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.precision import resumed_precision, training_precision
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.history import History
from gradloom.train.run import Callback


@dataclass(eq=False)
class Recipe(ABC):
    """A model, which has its data's preprocessing, and the way to train it."""

    model: Module
    dataset: Dataset
    description: str  # of the model, as in "Training ..."
    notes: list[str] = field(default_factory=list, init=False)  # to read the last run's score with

    @abstractmethod
    def job(self, overrides: Overrides) -> Job:
        """Decide one run."""

    def fit(
        self,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        precision: str | None = None,
        keep_trained: bool = False,
        callbacks: Iterable[Callback] | None = None,
        **options: Any,
    ) -> History:
        """Train as `gradloom train` does with the flags of the same names.

        `callbacks` join the recipe's own. `options` go to `gl.fit`.
        """
        if precision is None and (resumed := resumed_path(options.get("checkpoint"))):
            precision = resumed_precision(resumed)
        job = self._job_for_fit(Overrides(epochs, steps, batch_size, lr, precision))
        chosen = training_precision(precision, suits_16_bits=job.suits_16_bits)
        callbacks, is_shown = list(callbacks or ()), options.get("progress", True)
        if is_shown:
            _show([*job.remarks, *chosen.remarks])
        outcome = job.run(chosen.name, keep_trained=keep_trained, callbacks=callbacks, **options)

        self.notes = []
        if outcome.rejected is not None:
            remedy = "Try a lower lr, or pass keep_trained=True."
            self.notes.append(f"{job.rejection(outcome, 'the start')} {remedy}")
        if "validation" not in options:  # or else the caller's own rows gave the score
            self.notes += [*job.notes, *job.conclude(outcome).notes]
        for callback in callbacks:
            if self.notes and hasattr(callback, "conclude"):  # gl.Watch, from a higher layer
                callback.conclude(self.notes)
        if is_shown:
            _show(self.notes)
        return outcome.history

    def _job_for_fit(self, overrides: Overrides) -> Job:
        return self.job(overrides)


def resumed_path(checkpoint: object) -> Path | None:
    """The file that `fit` will resume from if it exists, given its `checkpoint` argument."""
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = Checkpoint(checkpoint)
    return checkpoint.path if isinstance(checkpoint, Checkpoint) and checkpoint.resume else None


def _show(lines: Sequence[str]) -> None:
    if lines and is_first_process():
        with contextlib.suppress(OSError):  # that nobody listens is no reason to lose a run
            print(*lines, sep="\n", file=sys.stderr)
