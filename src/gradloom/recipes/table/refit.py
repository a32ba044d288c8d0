"""The refit: once the held-out rows have given the score, the model learns them too."""

import contextlib
import dataclasses
from typing import Any

from gradloom import nn
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.recipes.job import Outcome
from gradloom.recipes.table.settings import TableSettings
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import evaluate, fit

_FEWEST_STEPS_IN_TIME = 500
_SHARES_IN_TIME = 1 / 2, 1 / 2  # in place of the settings' `refit_shares`


def refit(
    settings: TableSettings, model: nn.Module, everything: Any, outcome: Outcome, *, in_time: bool
) -> bool:
    """Train on all the rows. Returns False, with the weights as they were, if that did harm.

    No rows are left to stop it early, so its length follows that which validation found best. It
    goes further `in_time`, where the latest rows may differ from all the others.
    """
    epoch = -(-len(targets_of(everything)) // settings.batch_size)
    kept = outcome.kept_epoch * epoch
    length, rate = _SHARES_IN_TIME if in_time else settings.refit_shares
    steps = min(max(int(kept * length), _FEWEST_STEPS_IN_TIME if in_time else 0), settings.steps)
    gentler = dataclasses.replace(settings, steps=max(steps, epoch), lr=settings.lr * rate)
    shared: dict[str, Any] = {
        "loss": outcome.loss,
        "batch_size": settings.batch_size,
        "precision": outcome.precision,
    }
    weights, before = model.state_dict(), evaluate(model, everything, **shared)["loss"]
    with contextlib.suppress(DivergenceError):
        optimizer, rows = gentler.optimizer(model), settings.batched(everything)
        fit(model, rows, optimizer=optimizer, steps=gentler.steps, progress=False, **shared)
        # Dropout and the last batches move the loss a little, whatever is learnt.
        if evaluate(model, everything, **shared)["loss"] < 1.25 * before + 0.01:
            return True
    model.load_state_dict(weights)
    return False


def refit_afresh(
    settings: TableSettings, model: nn.Module, dataset: TableDataset, outcome: Outcome
) -> bool:
    """Give `model` the weights of a new run as long as the first, on all the rows.

    Returns False, with the weights as they were, if that run diverges.
    """
    assert dataset.refit is not None
    everything, new = dataset.refit.examples(), settings.model_for(dataset)
    steps = outcome.kept_epoch * -(-len(targets_of(everything)) // settings.batch_size)
    try:
        fit(
            new,
            settings.batched(everything),
            loss=outcome.loss,
            optimizer=dataclasses.replace(settings, steps=steps).optimizer(new),
            steps=steps,
            batch_size=settings.batch_size,
            precision=outcome.precision,
            progress=False,
        )
    except DivergenceError:
        return False
    model.load_state_dict(new.state_dict())
    return True
