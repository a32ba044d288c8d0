"""The built-in callbacks."""

import math
import numbers
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from gradloom.checks import checked_count, checked_number
from gradloom.errors import UsageError
from gradloom.optim import Optimizer
from gradloom.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from gradloom.train.arguments import require_optimizer
from gradloom.train.metrics.measures import better_direction
from gradloom.train.run import Callback, KeptEpoch, Run
from gradloom.train.weights import assign_all, states_of


class EarlyStopping(Callback):
    """Stops after `patience` epochs that are no better, and ends with the best epoch's weights."""

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        self.monitor, self.mode = monitor, _checked_mode(mode)
        self.patience = checked_count("patience", patience, lowest=0)
        self.min_delta, self.restore_best = checked_number("min_delta", min_delta), restore_best
        self.best: float | None = None
        self.best_epoch: int | None = None  # counted from 1
        self._best_weights: dict[str, Any] = {}

    def on_start(self, run: Run) -> None:
        self._name = _monitored(run, self.monitor)
        self._sign = _sign(self._name, self.mode)
        self.best, self.best_epoch, self._best_weights = None, None, {}
        self._last_gain = (0, -math.inf)  # the epoch, and its value times the sign

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        value = results[self._name]
        score = self._sign * value  # NaN fails every comparison, so it is never better
        if score > (-math.inf if self.best is None else self._sign * self.best):
            self.best, self.best_epoch = value, run.epoch
            if self.restore_best:
                # Snapshots stay on the device, so a good epoch costs one copy there.
                self._best_weights = {name: x.detach() for name, x in states_of(run).items()}
        epoch, gained = self._last_gain
        if score > gained + self.min_delta:
            self._last_gain = (run.epoch, score)
        elif run.epoch - epoch >= self.patience:
            since = f"since epoch {epoch}" if epoch else "at all"
            run.stop(f"Stopping early: {self._name} has not improved {since}.")

    def on_end(self, run: Run) -> None:
        kept = {name: x for name, x in states_of(run).items() if name in self._best_weights}
        assign_all(kept, self._best_weights)
        if kept and self.best_epoch is not None:
            results = {name: values[self.best_epoch - 1] for name, values in run.history.items()}
            run.kept = KeptEpoch(self.best_epoch, results)
        self._best_weights = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "best_epoch": self.best_epoch,
            "last_gain": self._last_gain,
            "weights": self._best_weights,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.best, self.best_epoch = state_dict["best"], state_dict["best_epoch"]
        self._last_gain, self._best_weights = state_dict["last_gain"], state_dict["weights"]

    def _settings(self) -> dict[str, Any]:
        names = "monitor", "patience", "min_delta", "mode", "restore_best"
        return {name: getattr(self, name) for name in names}


class StopAt(Callback):
    """Stops after the first epoch that reaches a target, such as StopAt(val_accuracy=0.99)."""

    def __init__(self, *, mode: str | None = None, **targets: float) -> None:
        if not targets or not all(isinstance(x, numbers.Real) for x in targets.values()):
            raise UsageError(
                f"StopAt takes a number for a result, as in StopAt(loss=0.01), but got {targets}."
            )
        self.targets, self.mode = targets, _checked_mode(mode)

    def on_start(self, run: Run) -> None:
        self._signs = {name: _sign(_monitored(run, name), self.mode) for name in self.targets}

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        for name, target in self.targets.items():
            if self._signs[name] * (results[name] - target) >= 0:
                run.stop(f"Stopping: {name} has reached its target of {target:g}.")


class SwitchOptimizer(Callback):
    """Trains with another optimizer once `after_epoch` epochs are done."""

    def __init__(self, optimizer: Optimizer, *, after_epoch: int) -> None:
        require_optimizer(optimizer)
        self.optimizer = optimizer
        self.after_epoch = checked_count("after_epoch", after_epoch)

    def on_start(self, run: Run) -> None:
        if run.epoch >= self.after_epoch:
            run.optimizer = self.optimizer
        self._run = weakref.proxy(run)  # a kept callback must not keep the data

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        if run.epoch == self.after_epoch:
            run.optimizer = self.optimizer

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint has the optimizer in use already.
        return {} if self._run.optimizer is self.optimizer else self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            self.optimizer.load_state_dict(state_dict)

    def _settings(self) -> dict[str, Any]:
        return {"after_epoch": self.after_epoch, "optimizer": type(self.optimizer).__name__}


class StepScheduler(Callback):
    """Steps a scheduler of `optim.lr_scheduler` after each epoch that its optimizer has trained.

    `monitor` is the result that a ReduceLROnPlateau watches. A OneCycleLR is stepped by each update
    instead, unless its cycle has exactly one step an epoch.
    """

    def __init__(self, scheduler: LRScheduler, monitor: str | None = None) -> None:
        if not isinstance(scheduler, LRScheduler):
            raise UsageError(f"StepScheduler takes one of optim.lr_scheduler, not {scheduler!r}.")
        self.scheduler, self.monitor = scheduler, monitor

    def on_start(self, run: Run) -> None:
        self._name = _monitored(run, self.monitor)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            mode = better_direction(self._name) or self.scheduler.mode
            if mode != self.scheduler.mode:
                raise UsageError(
                    f"ReduceLROnPlateau has mode={self.scheduler.mode!r}, so it would lower the "
                    f"rate while {self._name} improves. Give it mode={mode!r}."
                )
        if (
            isinstance(cycle := self.scheduler, OneCycleLR)
            and cycle.total_steps != run.total_epochs
        ):
            updates = (run.total_steps or 0) // cycle.optimizer.accumulation_steps
            if cycle.optimizer is run.optimizer and cycle.total_steps < updates:
                raise UsageError(
                    f"OneCycleLR's cycle has {cycle.total_steps} steps, but this run makes "
                    f"{updates} updates. Give it total_steps={updates}."
                )
            cycle.start_following()

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        is_following = getattr(self.scheduler, "first_update", None) is not None
        if is_following or self.scheduler.optimizer is not run.optimizer:
            return
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(results[self._name])
        else:
            self.scheduler.step()

    def on_end(self, run: Run) -> None:
        if isinstance(self.scheduler, OneCycleLR):
            self.scheduler.stop_following()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)

    def _settings(self) -> dict[str, Any]:
        kind = type(self.scheduler).__name__
        return {"scheduler": kind, "monitor": self.monitor, **self.scheduler.state_dict()}


def as_callbacks(given: Iterable[Callback | LRScheduler] | None) -> list[Callback]:
    """In the order of their calls."""
    items = [] if given is None else given if isinstance(given, Iterable) else [given]
    callbacks = [StepScheduler(x) if isinstance(x, LRScheduler) else x for x in items]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(
                "callbacks is a list of schedulers and of gl.callbacks.Callback objects, such as "
                f"[gl.callbacks.EarlyStopping()], but it holds {callback!r}."
            )
    return sorted(callbacks, key=_turn)


def _turn(callback: Callback) -> tuple[bool, int]:
    """Schedulers see who has trained an epoch before a switch, and displays see the outcome."""
    switches_at = callback.after_epoch if isinstance(callback, SwitchOptimizer) else 0
    return callback.first_process_only, switches_at


def _monitored(run: Run, name: str | None) -> str:
    if name is None:
        return "loss" if run.validation is None else "val_loss"
    if name not in run.result_names:
        raise UsageError(
            f"A callback watches {name!r}, but this run measures {', '.join(run.result_names)}. "
            "Watch one of those, or give fit the metrics= and validation= that it takes."
        )
    return name


def _checked_mode(mode: str | None) -> str | None:
    if mode not in (None, "min", "max"):
        raise UsageError(f"mode is 'min' or 'max', but got {mode!r}.")
    return mode


def _sign(name: str, mode: str | None) -> int:
    """What turns the result into a score, of which more is better."""
    mode = mode or better_direction(name)
    if mode is None:
        raise UsageError(f"Is more or less of {name} better? Add mode='max' or mode='min'.")
    return 1 if mode == "max" else -1
