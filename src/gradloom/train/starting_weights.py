"""Lets the weights that a run starts from compete with those that it ends with."""

import math
from collections.abc import Mapping

from gradloom.dtypes import Array
from gradloom.tensors.ops.randomness import preserved
from gradloom.tensors.state import Parameter
from gradloom.train.fitting import evaluate
from gradloom.train.run import Callback, KeptEpoch, Run
from gradloom.train.weights import assign_all, states_of

# A model that has collapsed to guessing can have a lower loss than a good but overconfident one,
# so trained weights also lose if their accuracy or R² has fallen by more than this.
_CLEAR_GAP = 0.05


class KeepStartIfBest(Callback):
    """Puts the starting weights back if they validate better than the trained ones.

    `metric` is "accuracy" or "r2", and `monitor` is "val_loss" or that metric's validation result.
    The callback must come after any that chooses an epoch. It keeps no state in a checkpoint,
    because a resumed run also begins with the starting weights, and gets its own after `on_start`.
    """

    def __init__(self, metric: str, monitor: str) -> None:
        self._metric, self._monitor = metric, monitor
        self.start: dict[str, float] = {}
        self.trained: Mapping[str, float] = {}
        self.has_won = False
        self._weights: dict[str, Array] = {}

    def on_start(self, run: Run) -> None:
        with preserved():
            scores = evaluate(
                run.model,
                run.validation,
                loss=run.loss,
                metrics=[self._metric],
                batch_size=run.batch_size,
                precision=run.precision,
            )
        self.start = {f"val_{name}": score for name, score in scores.items()}
        # The copies are on the host, since a large model's run needs all of the device's memory.
        self._weights = {
            name: state.numpy()
            for name, state in states_of(run).items()
            if not isinstance(state, Parameter) or state.requires_grad
        }

    def on_end(self, run: Run) -> None:
        weights, self._weights = self._weights, {}
        if run.error is not None or not run.history:
            return
        last = {name: values[-1] for name, values in run.history.items()}
        self.trained = last if run.kept is None else run.kept.results
        self.has_won = self._is_start_better()
        if self.has_won:
            assign_all({name: x for name, x in states_of(run).items() if name in weights}, weights)
            # The first step measured the starting weights on training data, before it moved them.
            self.start = {"loss": float(run.history.steps["loss"][0]), **self.start}
            run.kept = KeptEpoch(0, self.start)

    def _is_start_better(self) -> bool:
        start, trained, metric = self.start, self.trained, f"val_{self._metric}"
        if not math.isfinite(start["val_loss"] + trained["val_loss"]):
            return math.isfinite(start["val_loss"])
        gap = start[metric] - trained.get(metric, start[metric])  # a run may have other metrics
        if gap > _CLEAR_GAP or (self._monitor == metric and gap):
            return gap > 0
        return start["val_loss"] < trained["val_loss"]
