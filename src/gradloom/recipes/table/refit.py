"""The refit: once the held-out rows have given the score, the model learns them too."""

import contextlib
import dataclasses
from typing import Any

from gradloom import nn
from gradloom.data.tables.features import targets_of
from gradloom.recipes.job import Outcome
from gradloom.recipes.table.settings import TableSettings
from gradloom.train.finite import DivergenceError
from gradloom.train.fitting import evaluate, fit

_FEWEST_STEPS_IN_TIME = 500


def refit(
    settings: TableSettings, model: nn.Module, everything: Any, outcome: Outcome, *, in_time: bool
) -> bool:
    """Train on all the rows. Returns False, with the weights as they were, if that did harm.

    No rows are left to stop it early, so its length follows that which validation found best. It
    goes further `in_time`, where the latest rows may differ from all the others.
    """
    epoch = -(-len(targets_of(everything)) // settings.batch_size)
    kept = outcome.kept_epoch * epoch
    steps = min(max(kept // 2, _FEWEST_STEPS_IN_TIME) if in_time else kept // 3, settings.steps)
    lr = settings.lr / (2 if in_time else 4)
    gentler = dataclasses.replace(settings, steps=max(steps, epoch), lr=lr)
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
