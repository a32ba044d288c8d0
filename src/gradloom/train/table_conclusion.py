"""What follows a table's training run: the score's uncertainty, a second score, and the refit."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

from gradloom import nn
from gradloom.data.tables.assembly import OtherUse, Refit, TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.split_record import Score
from gradloom.data.tables.wording import option, shown
from gradloom.tensors import randomness
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import evaluate, fit
from gradloom.train.metrics import MeanFunction
from gradloom.train.table_recipe import TableRecipe
from gradloom.train.table_scores import Measurement, measure

_NAMES = {"accuracy": "accuracy", "r2": "R²"}
_FEWEST_REFIT_STEPS = 300
BEFORE_REFIT = "These scores are from before the model went on to learn from the latest rows too."


class Conclusion(NamedTuple):
    notes: list[str]  # to be read with the score
    other_scores: dict[str, float]  # for another use of the model, such as `val_r2_unseen`
    # If the model has learnt the held-out rows since, its preprocessing with a record of that.
    refitted: TablePreprocessing | None


def conclude(
    recipe: TableRecipe,
    model: nn.Module,
    dataset: TableDataset,
    kept_epoch: int,
    precision: str,
    loss: MeanFunction | None = None,
) -> Conclusion:
    """`model` has the weights of `kept_epoch`, and gives logits. A refit changes them."""
    (metric,), split = recipe.metrics, dataset.preprocessing.split
    assert split is not None
    measured = measure(model, dataset, recipe.batch_size, precision)
    notes, other_scores, refitted = [_uncertainty(metric, measured)], {}, None
    # With a seed of their own, these runs are the same after a resumed run as after a whole one.
    with randomness.preserved():
        randomness.seed(split.seed)
        if use := dataset.other_use:
            score = _score_for(use, recipe, precision)
            other_scores[f"val_{metric}_{use.name}"] = score
            notes.append(_other_use(use, f"{_NAMES[metric]} is {score:z.4f}"))
        if dataset.refit and all(map(math.isfinite, measured.scores.values())):
            shared = {
                "loss": loss or recipe.loss,
                "batch_size": recipe.batch_size,
                "precision": precision,
            }
            if _refit(recipe, model, dataset, dataset.refit, kept_epoch, shared):
                scores = tuple(Score(*pair) for pair in measured.scores.items())
                trained = (*split.trained, dataset.refit.latest)
                split = dataclasses.replace(split, trained=trained, scores=scores)
                refitted = dataset.preprocessing.with_split(split)
                notes.append(BEFORE_REFIT)
            else:
                notes.append(
                    "Training on the latest rows too did the model no good, so it is undone."
                )
    return Conclusion(notes, other_scores, refitted)


def _uncertainty(metric: str, measured: Measurement) -> str:
    if measured.interval is None:
        return f"Too few different rows validate to say how sure the {_NAMES[metric]} is."
    low, high = measured.interval
    digits = min(max(1 - math.floor(math.log10(max(high - low, 1e-9))), 2), 4)
    return (
        f"The 95% confidence interval of the validation {_NAMES[metric]} is "
        f"{low:z.{digits}f} to {high:z.{digits}f}."
    )


def _score_for(use: OtherUse, recipe: TableRecipe, precision: str) -> float:
    """That of a second model, trained on the other split for this purpose alone."""
    dataset = use.dataset()
    usual = TableRecipe.for_data(dataset, batch_size=recipe.batch_size, lr=recipe.lr)
    other = dataclasses.replace(usual, steps=min(usual.steps, recipe.steps))
    model = other.model()
    try:
        other.fit(model, dataset, precision=precision, progress=False)
    except DivergenceError:  # the first model is trained, and must not be lost for this one
        return math.nan
    return measure(model, dataset, other.batch_size, precision).scores[other.metrics[0]]


def _other_use(use: OtherUse, score: str) -> str:
    if use.name == "known":
        return (
            f"The validation score is for unseen values of {shown(use.column)}. For more rows of "
            f"known ones, {score} with {option('split', 'random')}."
        )
    return (
        f"The validation score is for known values of {shown(use.column)}. For unseen ones, "
        f"{score} with {option('split', f'group:{use.column}')}."
    )


def _refit(
    recipe: TableRecipe,
    model: nn.Module,
    dataset: TableDataset,
    refit: Refit,
    kept_epoch: int,
    shared: dict[str, Any],
) -> bool:
    """Train on all the rows. Returns False, with the weights as they were, if that did harm.

    No rows are left to stop it early, so it lasts half as long as validation found best. `shared`
    are the arguments of both `fit` and `evaluate`.
    """
    everything = refit.examples()
    epoch = -(-len(targets_of(everything)) // recipe.batch_size)
    steps = min(max(kept_epoch * epoch // 2, _FEWEST_REFIT_STEPS), recipe.steps)
    gentler = dataclasses.replace(recipe, steps=max(steps, epoch), lr=recipe.lr / 2)

    def losses() -> list[float]:
        return [evaluate(model, x, **shared)["loss"] for x in (dataset.validation, everything)]

    weights = model.state_dict()
    latest_before, all_before = losses()
    with contextlib.suppress(DivergenceError):
        optimizer = gentler.optimizer(model)
        fit(model, everything, optimizer=optimizer, steps=gentler.steps, progress=False, **shared)
        latest_after, all_after = losses()
        if latest_after < latest_before and all_after < 2 * all_before:
            return True
    model.load_state_dict(weights)
    return False
