"""How much a table's model relies on each column, and how its prediction moves with it.

A column's *importance* is how much the loss grows when its cells are shuffled among the rows. But a
network spreads its weights over columns that are alike, so a column that merely follows a cause
would look like one. So each column is shuffled again, only between rows whose other columns predict
about the same value for it (conditional permutation). That costs a cause what the others cannot
tell, and costs a follower nothing.

The curve of a column is its partial dependence: the mean prediction with one value in every row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.preprocessing import softmax
from gradloom.data.tables.columns import CategoryColumn, Column, DateColumn, NumberColumn
from gradloom.data.tables.dates import spelled_day
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.targets import NumberTarget
from gradloom.dtypes import Array

_WIDEST_PREDICTOR = 64  # features. A wider column, such as text, predicts no other.
_MOST_PREDICTORS = 1000
# A follower's second shuffle costs less than this share of what it would cost a cause.
_LEAST_OWN_SHARE = 0.3
# If the others leave less of a column's variance than this, nothing tells cause from follower.
_LEAST_OWN_VARIANCE = 0.02
_NEGLIGIBLE = 0.01  # of the importance of all columns together
_CURVES, _POINTS, _CURVE_ROWS = 12, 10, 200


@dataclass(frozen=True)
class ColumnEffect:
    name: str
    importance: float  # its share of all columns' importance, from 0 to 1
    is_redundant: bool  # the model uses it, but the other columns tell the same
    # The curve, for the most important columns that are not text: some of the column's values, and
    # the mean of what `outcome` names at each.
    values: tuple[float | str, ...] = ()
    predictions: tuple[float, ...] = ()
    outcome: str = ""


class _Study:
    def __init__(
        self, forward: Callable[[Array], Array], preprocessing: TablePreprocessing, features: Array
    ) -> None:
        self._forward, self._preprocessing, self._features = forward, preprocessing, features
        ends = np.cumsum([column.width for column in preprocessing.columns]).tolist()
        self.blocks = [*map(slice, [0, *ends], ends)]

    def outputs_with(self, block: slice, cells: Array, rows: int | None = None) -> Array:
        changed = self._features[:rows].copy()
        changed[:, block] = cells
        return self._forward(changed).astype(np.float64)

    def loss(self, outputs: Array, truth: Array) -> float:
        """`truth` is like the outputs: each class's probability, or the standardised numbers."""
        if self._preprocessing.labels is None:
            return float(np.square(outputs - truth).mean())
        logs = outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True)
        return float(-np.where(truth > 0, truth * logs, 0).sum(1).mean())

    def predicted_by_others(self) -> list[tuple[Array, float] | None]:
        """For each column, a ridge regression on the rest, and the variance that it leaves."""
        widths = np.array([block.stop - block.start for block in self.blocks])
        is_used = widths <= _WIDEST_PREDICTOR
        is_used &= np.cumsum(widths * is_used) <= min(_MOST_PREDICTORS, len(self._features) // 4)
        x = self._features[:, np.repeat(is_used, widths)].astype(np.float64)
        x -= x.mean(0)
        # Each column's residual follows from one inverse, the precision matrix.
        precision = np.linalg.inv(x.T @ x + 1e-3 * len(x) * np.eye(x.shape[1]))
        weighted, found, start = x @ precision, list[tuple[Array, float] | None](), 0
        for width, used in zip(widths, is_used, strict=True):
            own = slice(start, start := start + width * used)
            if not used or not x[:, own].any():
                found.append(None)
                continue
            residuals = weighted[:, own] @ np.linalg.inv(precision[own, own])
            left, *_ = np.linalg.svd(x[:, own] - residuals, full_matrices=False)
            found.append((left[:, 0], np.square(residuals).sum() / np.square(x[:, own]).sum()))
        return found

    def curve(self, column: Column, block: slice) -> dict[str, Any]:
        cells = self._features[:, block]
        values: list[Any]
        if isinstance(column, CategoryColumn):
            common = np.argsort(-cells.sum(0), stable=True)[:_POINTS]
            common = common[cells[:, common].any(0)]
            rows, values = cells[:, common].argmax(0), [column.values[at] for at in common]
        elif isinstance(column, NumberColumn | DateColumn):
            scale = column.scale
            is_gap = cells[:, scale.width - 1] * scale.flags_missing != 0
            ordered = np.flatnonzero(~is_gap)[np.argsort(cells[~is_gap, 0])]
            rows = ordered[
                (np.linspace(0.02, 0.98, _POINTS) * len(ordered)).astype(int)[: len(ordered)]
            ]
            rows = rows[np.unique(cells[rows, 0], return_index=True)[1]]
            numbers = cells[rows, 0].astype(np.float64) * scale.deviation + scale.mean
            # A feature has six digits of the column's spread, and no more.
            digits = 4 - int(np.floor(np.log10(scale.deviation)))
            is_date = isinstance(column, DateColumn)
            values = [spelled_day(x) if is_date else round(x, digits) + 0 for x in numbers.tolist()]
        else:
            return {}
        if not values:
            return {}
        outputs = [self.outputs_with(block, cells[row], _CURVE_ROWS) for row in rows]
        outcome, predictions = self._outcome(outputs)
        return {"values": (*values,), "predictions": (*predictions.tolist(),), "outcome": outcome}

    def _outcome(self, outputs: list[Array]) -> tuple[str, Array]:
        """Of the first target: its number, or the probability of the class that moves most."""
        target = self._preprocessing.targets[0]
        own = [self._preprocessing.divided(x)[0][1] for x in outputs]
        if isinstance(target, NumberTarget):
            return target.name, np.array([target.answers(x).mean() for x in own])
        shares = np.array([softmax(x).mean(0) for x in own])
        moved = 1 if shares.shape[1] == 2 else int(np.ptp(shares, axis=0).argmax())
        return f"probability of {target.labels[moved]}", shares[:, moved]


def _neighbours(order: Array) -> Array:
    """For each row, the one beside it in `order`."""
    pairs = len(order) // 2 * 2
    others = np.arange(len(order))
    others[order[:pairs]] = order[:pairs].reshape(-1, 2)[:, ::-1].reshape(-1)
    return others


def column_effects(
    forward: Callable[[Array], Array],
    preprocessing: TablePreprocessing,
    features: Array,
    targets: Array | None,
) -> list[ColumnEffect]:
    """The most important column comes first, and redundant ones after all that matter.

    `forward` gives logits or standardised numbers. Without `targets`, the model's own answers stand
    for the truth, and no column can be shown to be redundant.
    """
    order = np.random.default_rng(0).permutation(len(features))  # the rows may be sorted
    features = np.asarray(features)[order]
    study, outputs = _Study(forward, preprocessing, features), forward(features).astype(np.float64)
    if preprocessing.labels is None:
        truth = outputs if targets is None else targets[order].reshape(outputs.shape)
    else:
        truth = softmax(outputs) if targets is None else np.eye(outputs.shape[1])[targets[order]]

    def cost(block: slice, donors: Array) -> float:
        shuffled = study.outputs_with(block, features[donors, block])
        return max(study.loss(shuffled, truth) - study.loss(outputs, truth), 0.0)

    costs = np.array([cost(block, np.roll(np.arange(len(features)), 1)) for block in study.blocks])
    shares = costs / (costs.sum() or 1)
    are_redundant = np.zeros(len(costs), bool)
    for at, fit in enumerate(study.predicted_by_others() if targets is not None else []):
        if fit and fit[1] > _LEAST_OWN_VARIANCE and shares[at] >= _NEGLIGIBLE / 10:
            own = cost(study.blocks[at], _neighbours(np.argsort(fit[0])))
            are_redundant[at] = own < _LEAST_OWN_SHARE * fit[1] * costs[at]
    ranks = np.lexsort((-shares, are_redundant | (shares < _NEGLIGIBLE / 10))).tolist()
    return [
        ColumnEffect(
            preprocessing.columns[at].name,
            float(shares[at]),
            bool(are_redundant[at]),
            **study.curve(preprocessing.columns[at], study.blocks[at])
            if rank < _CURVES and shares[at] >= _NEGLIGIBLE
            else {},
        )
        for rank, at in enumerate(ranks)
    ]
