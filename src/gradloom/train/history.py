"""What `fit` returns."""

from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.train.display.curves import chart_svg


class History(dict[str, list[float]]):
    """One value an epoch for each measure. In a notebook it shows itself as charts."""

    def __init__(self, *by_epoch: Any) -> None:
        super().__init__(*by_epoch)
        self._by_step = np.empty((2, 0), np.float32)  # with room to grow
        self._step_count = 0

    @property
    def steps(self) -> dict[str, Array]:
        """The "loss" and the learning rate, "lr", of each step."""
        losses, rates = self._by_step[:, : self._step_count]
        return {"loss": losses, "lr": rates}

    def _add_steps(self, losses: Array, rates: Array) -> None:
        start, self._step_count = self._step_count, self._step_count + len(losses)
        if self._step_count > self._by_step.shape[1]:
            self._by_step = np.pad(self._by_step, ((0, 0), (0, self._step_count)))
        self._by_step[:, start : self._step_count] = losses, rates

    def _add_epoch(self, results: dict[str, float]) -> None:
        for name, value in results.items():
            self.setdefault(name, []).append(value)

    def _repr_html_(self) -> str | None:
        charts = [
            chart_svg("epoch", {key: list(enumerate(self[key], start=1)) for key in keys})
            for keys in self._pairs()
        ]
        return f"<div>{' '.join(charts)}</div>" if any(charts) else None

    def _pairs(self) -> list[list[str]]:
        """Each measure's name, with that of its validation where there is one."""
        pairs: dict[str, list[str]] = {}
        for key in self:
            measure = key.removeprefix("val_")
            pairs.setdefault(measure if measure in self else key, []).append(key)
        return list(pairs.values())
