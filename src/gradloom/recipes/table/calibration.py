"""Makes a model's certainty fit its errors on rows that it has not learnt."""

from collections.abc import Sequence

import numpy as np

from gradloom import nn
from gradloom.data.tables.intervals import Intervals
from gradloom.data.tables.targets import NumberTarget
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.nn.containers import last_layer
from gradloom.recipes.table.scores import Answered, log_loss

# The deviation of a normal prior on the temperature's logarithm. Without it, fifteen right answers
# would make a model certain of everything.
_PRIOR = 0.3
_MOST_LOGITS = 1 << 18


def prediction_intervals(targets: Sequence[Answered]) -> tuple[Intervals, ...]:
    numbers = (one for one in targets if isinstance(one.target, NumberTarget))
    return tuple(filter(None, (Intervals.of(x.target.name, x.truth, x.given) for x in numbers)))


def scale_temperature(model: nn.Module, one: Answered) -> float:
    """Temperature scaling: divide the logits by the number that suits these rows, and return it.

    The model itself divides, so its exports do too. One with no place for that stays as it is.
    """
    head = last_layer(model)
    if isinstance(model, TableEnsemble):
        temperature = _best_temperature(one)
        model.temperature.assign(model.temperature.numpy() * np.float32(temperature))
        return temperature
    if isinstance(head, nn.Linear) and all(x.requires_grad for x in head.parameters()):
        temperature = _best_temperature(one)
        for parameter in head.parameters():
            parameter.assign(parameter.numpy() / np.float32(temperature))
        return temperature
    return 1.0


def _best_temperature(one: Answered) -> float:
    some = slice(None, None, one.given.size // _MOST_LOGITS + 1)
    logits, ids = one.given[some], one.truth[some]

    def cost(logarithm: float) -> float:
        prior = (logarithm / _PRIOR) ** 2 / 2
        return len(ids) * log_loss(logits / np.exp(logarithm), ids) + prior

    best = 0.0
    for reach in 2, 0.4, 0.08:  # each grid lies between the neighbours of the last one's best
        best = min(best + np.linspace(-reach, reach, 11), key=cost)
    return float(np.exp(best))
