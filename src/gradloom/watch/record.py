"""A run's progress and curves, as the page takes them. None of it touches the device."""

import math
import time
from typing import Any

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.train.display.curves import Curve
from gradloom.train.display.progress import Pace
from gradloom.train.run import Run

_MOST_POINTS = 400  # of a curve, however long the run
_FORWARDS_A_STEP = 3  # a step costs about as much as this many forward passes


class Record:
    def __init__(self, run: Run, title: str | None) -> None:
        self._run = run
        model_name = getattr(run.model, "__name__", type(run.model).__name__)
        self.title = str(title or model_name)
        device = current_device().info
        self._about = [
            *([model_name] if title else []),
            type(run.optimizer).__name__,
            f"batches of {run.batch_size:,}",
            f"{device.description} ({device.name})",
        ]
        self.pace = Pace(run.total_steps, run.step)
        self._first_step, self._began = run.step, time.perf_counter()
        self._ended: float | None = None

        self._by_step = {name: Curve(_MOST_POINTS) for name in ("loss", "lr")}
        self._by_epoch = {name: Curve(_MOST_POINTS) for name in run.result_names}
        self._steps_taken_in = self._epochs_taken_in = 0
        # The step that ended each epoch. Of a resumed run, those before are taken as equally long.
        length = run.step // run.epoch if run.epoch else 0
        if run.total_steps and run.total_epochs:
            length = min(length, -(-run.total_steps // run.total_epochs))
        self._epoch_ends = [length * (epoch + 1) for epoch in range(run.epoch)]

    def end_epoch(self) -> None:
        self._epoch_ends.append(self._run.step)

    def stop_clock(self) -> None:
        self._ended = time.perf_counter()

    @property
    def seconds(self) -> float:
        return (self._ended or time.perf_counter()) - self._began

    @property
    def expected_seconds(self) -> float:
        """Of the whole run. Where its length is unknown, the time so far."""
        return self.seconds + (self.pace.seconds_left or 0)

    def rows_in(self, seconds: float) -> int:
        """About how many examples the model can be run on in this time."""
        return int(seconds * (self.pace.speed or 0) * _FORWARDS_A_STEP * self._run.batch_size)

    def sections(self, state: str) -> dict[str, Any]:
        self._take_in_history()
        return {"run": self._status(state), "curves": self._curves()}

    def _take_in_history(self) -> None:
        history, first = self._run.history, self._steps_taken_in
        for name, curve in self._by_step.items():
            values = history.steps[name][first:]
            curve.extend(first + 1 + np.arange(len(values)), values)
        self._steps_taken_in = len(history.steps["loss"])
        new_ends = self._epoch_ends[self._epochs_taken_in :]
        for name, curve in self._by_epoch.items():
            means = history.get(name, [])[self._epochs_taken_in : len(self._epoch_ends)]
            curve.extend(new_ends[: len(means)], means)
        self._epochs_taken_in = len(self._epoch_ends)

    def _status(self, state: str) -> dict[str, Any]:
        run, is_over = self._run, self._ended is not None
        latest = {name: values[-1] for name, values in run.history.items()}
        measured = latest if run.kept is None else run.kept.results
        results = {name: measured.get(name, math.nan) for name in run.result_names}
        recent = run.history.steps["loss"][-20:]
        is_settled = state in ("measuring", "finished") or run.kept is not None
        steps_taken = run.step - self._first_step
        return {
            "state": state,
            "is_over": state not in ("training", "measuring"),
            "title": self.title,
            "about": self._about,
            "step": run.step,
            "steps": run.total_steps,
            "epoch": run.epoch if state in ("measuring", "finished") else run.epoch + 1,
            "epochs": run.total_epochs,
            "kept_epoch": None if run.kept is None else run.kept.number,
            "loss": results["loss"] if is_settled or not len(recent) else recent.mean(),
            "results": results,
            "speed": steps_taken / self.seconds if is_over else self.pace.speed,
            "seconds": self.seconds,
            "seconds_left": self.pace.seconds_left,
            "stop_reason": run.stop_reason,
            "error": (str(run.error) or repr(run.error)) if state == "failed" else None,
        }

    def _curves(self) -> dict[str, Any]:
        def points(curve: Curve) -> tuple[Any, Any]:
            return curve.steps, curve.values

        curves = []
        for name in self._by_epoch:
            if name.startswith("val_") and name.removeprefix("val_") in self._by_epoch:
                continue
            lines = {
                "training": points((self._by_step if name == "loss" else self._by_epoch)[name])
            }
            if f"val_{name}" in self._by_epoch:
                lines["validation"] = points(self._by_epoch[f"val_{name}"])
            curves.append({"name": name, "lines": lines})
        curves.append({"name": "learning rate", "lines": {"rate": points(self._by_step["lr"])}})
        kept = self._run.kept
        kept_step = None if kept is None else [0, *self._epoch_ends, self._run.step][kept.number]
        return {"curves": curves, "last_step": self._run.step, "kept_step": kept_step}
