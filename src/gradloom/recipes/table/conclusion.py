"""What follows a table's training run: cross-validation, calibration, the scores, and the refit."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gradloom import nn
from gradloom.data.tables.assembly import OtherUse, TableDataset
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.split_record import Score
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.recipes.job import Conclusion, Outcome
from gradloom.recipes.logits import before_softmax
from gradloom.recipes.table import notes
from gradloom.recipes.table.calibration import prediction_intervals, scale_temperature
from gradloom.recipes.table.folds import cross_validate, more_errors
from gradloom.recipes.table.refit import refit, refit_afresh
from gradloom.recipes.table.scores import (
    Answered,
    confidence_interval,
    interval_of_mean,
    pooled,
    scores_of,
    validate,
)
from gradloom.recipes.table.settings import TableSettings
from gradloom.tensors.ops import randomness
from gradloom.train.finite import DivergenceError

# The scores that `train` prints. `evaluate` has the errors in the target's units too.
_PRINTED = ("loss", "r2", "accuracy", "auc", "rare_recall")


class Extras(NamedTuple):
    """What a run may go on to do, beyond measuring."""

    refits: bool
    adds_folds: bool  # to a small table's held-out rows, for its prediction intervals


def conclude(
    settings: TableSettings,
    model: nn.Module,
    dataset: TableDataset,
    outcome: Outcome,
    extras: Extras,
) -> Conclusion:
    """`model` has the weights that the run kept. They and its preprocessing may change."""
    split = dataset.preprocessing.split
    assert split is not None
    held_out = validate(before_softmax(model), dataset, settings.batch_size, outcome.precision)
    if not all(np.isfinite(one.given).all() for one in held_out):
        return Conclusion(interval=(math.nan, math.nan))
    # With a seed of their own, these runs are the same after a resumed run as after a whole one.
    with randomness.preserved():
        randomness.seed(split.seed)
        folds = cross_validate(settings, dataset.folds(), outcome)
        if outcome.rejected is None:  # or else the model stays exactly as it came
            unlearnt = folds or [held_out]
            if extras.adds_folds and not folds and settings.task == "regression":
                unlearnt += more_errors(settings, dataset, outcome)
            temperature = _calibrate(model, pooled(unlearnt))
            held_out, *folds = (
                [one._replace(given=one.given / temperature) for one in part]
                for part in (held_out, *folds)
            )
        conclusion = _measured(settings, dataset, held_out, folds)
        lines, scores = list(conclusion.notes), dict(conclusion.other_scores)
        if use := dataset.other_use:
            score = _score_for(use, settings, outcome.precision)
            scores[f"val_{settings.metric}_{use.name}"] = score
            lines.append(notes.other_use(use, settings.metric, score))
        refitted = None
        if extras.refits and dataset.refit:
            refitted = _refit(settings, model, dataset, outcome, scores_of(held_out))
            lines.append(notes.before_refit(split) if refitted else notes.refit_undone(split))
    return dataclasses.replace(conclusion, notes=lines, other_scores=scores, refitted=refitted)


def _calibrate(model: nn.Module, targets: list[Answered]) -> float:
    """Returns what the model's logits are now divided by."""
    model.preprocessing = model.preprocessing.with_intervals(prediction_intervals(targets))
    is_classifier = model.preprocessing.task == "classification"
    return scale_temperature(before_softmax(model), targets[0]) if is_classifier else 1.0


def _measured(
    settings: TableSettings,
    dataset: TableDataset,
    held_out: list[Answered],
    folds: list[list[Answered]],
) -> Conclusion:
    """The scores, from the folds if there are any, and the notes on them."""
    targets = pooled(folds) if folds else held_out
    scores, metric, lines = scores_of(targets), targets[0].metric, []
    interval = confidence_interval(targets[0]) if len(targets) == 1 else None
    averaged = [targets]
    if folds:
        each = [scores_of(fold) for fold in folds]
        split = dataset.preprocessing.split
        if split is not None and split.rule == "time":
            # Pooled periods would credit the model with the differences between them.
            scores = {x: float(np.mean([own.get(x, scores[x]) for own in each])) for x in scores}
            averaged, interval = folds, interval_of_mean([own[metric] for own in each])
        lines.append(notes.of_folds(metric, [own[metric] for own in each]))
    if len(targets) == 1:
        lines += notes.of_imbalance(targets[0], scores)
        lines.append(notes.uncertainty(metric, interval))
    printed = {f"val_{x}": score for x, score in scores.items() if x.split("[")[0] in _PRINTED}
    # The run's own baseline is for one target on the held-out rows.
    verdict = notes.verdict(averaged, scores) if folds or len(targets) > 1 else None
    ends = interval or (math.nan, math.nan)
    return Conclusion(lines, printed, None, ends if len(targets) == 1 else None, verdict)


def _score_for(use: OtherUse, settings: TableSettings, precision: str) -> float:
    """That of a second model, trained on the other split for this purpose alone."""
    dataset = use.dataset()
    other = settings.for_other(dataset)
    model = other.model_for(dataset)
    try:
        other.table_job(model, dataset).run(precision, progress=False)
    except DivergenceError:  # the first model is trained, and must not be lost for this one
        return math.nan
    scores = scores_of(validate(model, dataset, other.batch_size, precision))
    return scores.get(other.metric, math.nan)


def _refit(
    settings: TableSettings,
    model: nn.Module,
    dataset: TableDataset,
    outcome: Outcome,
    scores: dict[str, float],
) -> TablePreprocessing | None:
    """Returns the model's new preprocessing, or None if the refit was undone."""
    assert dataset.refit is not None
    final = dataset.refit.preprocessing.with_intervals(model.preprocessing.intervals)
    assert final.split is not None
    before = model.flat_weights() if isinstance(model, TableEnsemble) else None
    in_time, network = final.split.rule == "time", before_softmax(model)
    if settings.keeps_last:
        is_done = refit_afresh(settings, model, dataset, outcome)
    else:
        is_done = refit(settings, network, dataset.refit.examples(), outcome, in_time=in_time)
    if not is_done:
        return None
    if in_time:
        stored = tuple(Score(*pair) for pair in scores.items())
        final = final.with_split(dataclasses.replace(final.split, scores=stored))
    else:
        assert isinstance(model, TableEnsemble) and before is not None
        model.remember_refit(before)
    model.preprocessing = final
    return final
