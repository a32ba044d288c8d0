"""Cross-validation: more models like the one just trained, each with other rows held out."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping

from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.data.tables.folds import Fold
from gradloom.errors import DataError
from gradloom.recipes.job import Outcome
from gradloom.recipes.table.scores import Answered, validate
from gradloom.recipes.table.settings import TableSettings
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import fit
from gradloom.train.run import Callback, Run

# Intervals that are fitted to this many errors cover within 3 points of 90%, 19 times in 20.
_ERRORS_FOR_INTERVALS = 400
_FOLDS_FOR_INTERVALS = 5


def cross_validate(
    settings: TableSettings, datasets: Iterable[TableDataset], outcome: Outcome
) -> list[list[Answered]]:
    """Each fold's answers. Its model stops at the epoch that the first run kept.

    So a fold's own rows choose nothing, and cannot flatter its score.
    """
    answers = []
    for dataset in datasets:
        own = settings.for_other(dataset)
        model = own.model_for(dataset)
        fit(
            model,
            own.batched(dataset.train),
            loss=outcome.loss,
            optimizer=own.optimizer(model),
            steps=own.steps,
            batch_size=own.batch_size,
            precision=outcome.precision,
            callbacks=[_StopAfter(outcome.kept_epoch)],
            progress=False,
        )
        answers.append(validate(model, dataset, own.batch_size, outcome.precision))
    return answers


def more_errors(
    settings: TableSettings, dataset: TableDataset, outcome: Outcome
) -> list[list[Answered]]:
    """The answers on as many folds as a small table needs for sound prediction intervals."""
    held_out = len(targets_of(dataset.validation))
    in_fold = (settings.rows + held_out) / _FOLDS_FOR_INTERVALS
    count = min(math.ceil((_ERRORS_FOR_INTERVALS - held_out) / in_fold), _FOLDS_FOR_INTERVALS)
    if (make := dataset.for_fold) is not None:
        # The trained model must not be lost for the sake of these, so the held-out rows then do.
        with contextlib.suppress(DataError, DivergenceError):
            datasets = (make(Fold(number, _FOLDS_FOR_INTERVALS)) for number in range(count))
            return cross_validate(settings, datasets, outcome)
    return []


@dataclasses.dataclass
class _StopAfter(Callback):
    epoch: int

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        if run.epoch >= self.epoch:
            run.stop()
