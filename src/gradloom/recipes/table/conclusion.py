"""What follows a table's training run: the score's uncertainty, a second score, and the refit."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

from gradloom import nn
from gradloom.data.tables.assembly import OtherUse, TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.split_record import Score
from gradloom.data.tables.wording import listed, option, shown
from gradloom.recipes.table.scores import Measurement, measure
from gradloom.recipes.table.settings import TableRecipe
from gradloom.tensors.ops import randomness
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import evaluate, fit
from gradloom.train.metrics.measures import MeanFunction

_NAMES = {"accuracy": "accuracy", "r2": "R²"}
_FEWEST_REFIT_STEPS = 500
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
            if _refit(recipe, model, dataset.refit.examples(), kept_epoch, shared):
                scores = tuple(Score(*pair) for pair in measured.scores.items())
                final = dataset.refit.preprocessing
                assert final.split is not None
                refitted = final.with_split(dataclasses.replace(final.split, scores=scores))
                notes.append(BEFORE_REFIT)
            else:
                notes.append(
                    "Training on the latest rows too made the model worse, so that is undone."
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
    recipe: TableRecipe,
    model: nn.Module,
    everything: Any,
    kept_epoch: int,
    shared: dict[str, Any],
) -> bool:
    """Train on all the rows. Returns False, with the weights as they were, if that did harm.

    No rows are left to stop it early, so it lasts half as long as validation found best. `shared`
    are the arguments of both `fit` and `evaluate`.
    """
    epoch = -(-len(targets_of(everything)) // recipe.batch_size)
    steps = min(max(kept_epoch * epoch // 2, _FEWEST_REFIT_STEPS), recipe.steps)
    gentler = dataclasses.replace(recipe, steps=max(steps, epoch), lr=recipe.lr / 2)

    weights, before = model.state_dict(), evaluate(model, everything, **shared)["loss"]
    with contextlib.suppress(DivergenceError):
        optimizer = gentler.optimizer(model)
        fit(model, everything, optimizer=optimizer, steps=gentler.steps, progress=False, **shared)
        # Dropout and the last batches move the loss a little, whatever is learnt.
        if evaluate(model, everything, **shared)["loss"] < 1.25 * before + 0.01:
            return True
    model.load_state_dict(weights)
    return False
