"""Tells from the targets on the host whether a training step may get a batch without labels.

Such a batch must not move the weights, as momentum and weight decay would. A step that tests for
it on the device has more launches, so only the data that needs the test gets it.
"""

import contextlib
from typing import Any

import numpy as np

from gradloom.errors import UsageError
from gradloom.nn.functional.reduction import BatchOfMany
from gradloom.tensors.context import Flag
from gradloom.tensors.eager import download
from gradloom.tensors.tensor import Tensor


class UnlabelledBatches:
    def __init__(self) -> None:
        self._targets: Any = None
        self._are_one_batch = True
        self._weightless: list[int] = []  # the labels that count for nothing, beside negative ones
        self._are_possible = Flag(False)  # a step has one trace for each value of this flag

    def expect(self, targets: Any, *, are_one_batch: bool) -> None:
        """The coming steps get these targets, or take their batches from them."""
        self._targets, self._are_one_batch = targets, are_one_batch
        self._are_possible.set(self._search())

    def are_possible(self, batch: BatchOfMany) -> bool:
        """A trace asks this once its loss has shown which labels count, which may be news."""
        ignored = [] if batch.ignore_index is None else [batch.ignore_index]
        self._weightless = [*ignored, *_classes_of_weight_zero(batch.class_weights)]
        return self._are_possible.get() or self._search()

    def _search(self) -> bool:
        targets = self._targets
        if targets is None or targets.dtype.kind not in "iu" or not targets.size:
            return False
        if self._are_one_batch and isinstance(targets, Tensor):
            return True  # reading the labels would wait for the device in every step
        labels = np.asarray(targets)
        if self._are_one_batch and (first := labels.item(0)) >= 0 and first not in self._weightless:
            return False  # the usual case, which costs a step next to nothing
        is_weightless = (labels < 0) | np.isin(labels, self._weightless)
        # Where batches are still to be drawn, rows without a label may come together in one.
        groups = 1 if self._are_one_batch else len(labels)
        return bool(is_weightless.reshape(groups, -1).all(1).any())


def _classes_of_weight_zero(weights: Any) -> list[int]:
    """None are known of weights that the step itself computes, since those have no value yet."""
    if weights is not None:
        with contextlib.suppress(UsageError):
            values = download(weights._node) if isinstance(weights, Tensor) else np.asarray(weights)
            return list(map(int, np.flatnonzero(values == 0)))
    return []
