"""What follows a table's training run: the score's uncertainty, a second score, and the refit."""

import contextlib
import dataclasses
import math
from typing import Any

from gradloom import nn
from gradloom.data.tables.assembly import OtherUse, TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.data.tables.split_record import Score
from gradloom.data.tables.wording import listed, option, shown
from gradloom.recipes.baselines import METRIC_NAMES
from gradloom.recipes.job import Conclusion, Outcome
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.table.scores import Measurement, measure
from gradloom.recipes.table.settings import TableSettings
from gradloom.tensors.ops import randomness
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import evaluate, fit

_FEWEST_REFIT_STEPS = 500
BEFORE_REFIT = "These scores are from before the model went on to learn from the latest rows too."


def conclude(
    settings: TableSettings,
    model: nn.Module,
    dataset: TableDataset,
    outcome: Outcome,
) -> Conclusion:
    """`model` has the weights that the run kept, and gives logits. A refit changes them."""
    metric, split, precision = settings.metric, dataset.preprocessing.split, outcome.precision
    assert split is not None
    measured = measure(model, dataset, settings.batch_size, precision)
    notes, other_scores, refitted = [_uncertainty(metric, measured)], {}, None
    # With a seed of their own, these runs are the same after a resumed run as after a whole one.
    with randomness.preserved():
        randomness.seed(split.seed)
        if use := dataset.other_use:
            score = _score_for(use, settings, precision)
            other_scores[f"val_{metric}_{use.name}"] = score
            notes.append(_other_use(use, f"{METRIC_NAMES[metric]} is {score:z.4f}"))
        if dataset.refit and all(map(math.isfinite, measured.scores.values())):
            shared = {
                "loss": outcome.loss,
                "batch_size": settings.batch_size,
                "precision": precision,
            }
            if _refit(settings, model, dataset.refit.examples(), outcome.kept_epoch, shared):
                scores = tuple(Score(*pair) for pair in measured.scores.items())
                final = dataset.refit.preprocessing
                assert final.split is not None
                refitted = final.with_split(dataclasses.replace(final.split, scores=scores))
                notes.append(BEFORE_REFIT)
            else:
                notes.append(
                    "Training on the latest rows too made the model worse, so that is undone."
                )
    return Conclusion(notes, other_scores, refitted, measured.interval or (math.nan, math.nan))


def _uncertainty(metric: str, measured: Measurement) -> str:
    if measured.interval is None:
        return f"Too few different rows validate to say how sure the {METRIC_NAMES[metric]} is."
    low, high = measured.interval
    digits = min(max(1 - math.floor(math.log10(max(high - low, 1e-9))), 2), 4)
    return (
        f"The 95% confidence interval of the validation {METRIC_NAMES[metric]} is "
        f"{low:z.{digits}f} to {high:z.{digits}f}."
    )


def _score_for(use: OtherUse, settings: TableSettings, precision: str) -> float:
    """That of a second model, trained on the other split for this purpose alone."""
    dataset = use.dataset()
    usual = TableSettings.for_data(
        dataset, Overrides(batch_size=settings.batch_size, lr=settings.lr)
    )
    other = dataclasses.replace(usual, steps=min(usual.steps, settings.steps))
    model = other.model()
    try:
        other.table_job(model, dataset).run(precision, progress=False)
    except DivergenceError:  # the first model is trained, and must not be lost for this one
        return math.nan
    return measure(model, dataset, other.batch_size, precision).scores[other.metric]


def _other_use(use: OtherUse, score: str) -> str:
    columns = listed([shown(name) for name in use.columns])
    if use.name == "known":
        return (
            f"The validation score is for unseen values of {columns}. For more rows of "
            f"known ones, {score} with {option('split', 'random')}."
        )
    return (
        f"The validation score is for known values of {columns}. For unseen ones, "
        f"{score} with {option('split', f'group:{use.columns[0]}')}."
    )


def _refit(
    settings: TableSettings,
    model: nn.Module,
    everything: Any,
    kept_epoch: int,
    shared: dict[str, Any],
) -> bool:
    """Train on all the rows. Returns False, with the weights as they were, if that did harm.

    No rows are left to stop it early, so it lasts half as long as validation found best. `shared`
    are the arguments of both `fit` and `evaluate`.
    """
    epoch = -(-len(targets_of(everything)) // settings.batch_size)
    steps = min(max(kept_epoch * epoch // 2, _FEWEST_REFIT_STEPS), settings.steps)
    gentler = dataclasses.replace(settings, steps=max(steps, epoch), lr=settings.lr / 2)

    weights, before = model.state_dict(), evaluate(model, everything, **shared)["loss"]
    with contextlib.suppress(DivergenceError):
        optimizer = gentler.optimizer(model)
        fit(model, everything, optimizer=optimizer, steps=gentler.steps, progress=False, **shared)
        # Dropout and the last batches move the loss a little, whatever is learnt.
        if evaluate(model, everything, **shared)["loss"] < 1.25 * before + 0.01:
            return True
    model.load_state_dict(weights)
    return False
