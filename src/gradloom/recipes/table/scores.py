"""A table model's scores on the held-out rows, and how far chance may have moved them."""

import math
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.targets import NumberTarget
from gradloom.dtypes import Array
from gradloom.nn import Module
from gradloom.train.metrics.reports import regression_report, targets_and_outputs

_FEWEST_CLUSTERS = 3
_Z = 1.96  # standard errors to either side, for 95%


class Measurement(NamedTuple):
    scores: dict[str, float]  # as `gradloom evaluate` names them
    interval: tuple[float, float] | None  # of R² or accuracy, with 95% confidence


def measure(model: Module, dataset: TableDataset, batch_size: int, precision: str) -> Measurement:
    targets, outputs = targets_and_outputs(
        model, dataset.validation, batch_size=batch_size, precision=precision
    )
    outputs, target = outputs.astype(np.float64), dataset.preprocessing.target
    clusters = np.arange(len(targets)) if dataset.clusters is None else dataset.clusters
    clusters = np.unique(clusters, return_inverse=True)[1]
    if isinstance(target, NumberTarget):
        report = regression_report(target.answers(targets), target.answers(outputs))
        errors = np.square(outputs - targets).ravel()
        scores = {"loss": errors.mean(), "r2": report.r2, "mae": report.mae, "rmse": report.rmse}
        interval = _r2_interval(targets.ravel().astype(np.float64), errors, clusters)
    else:
        losses = np.logaddexp.reduce(outputs, axis=1) - outputs[np.arange(len(targets)), targets]
        hits = outputs.argmax(1) == targets
        scores = {"loss": losses.mean(), "accuracy": hits.mean()}
        interval = _accuracy_interval(hits, clusters)
    return Measurement({name: float(score) for name, score in scores.items()}, interval)


def _r2_interval(targets: Array, errors: Array, clusters: Array) -> tuple[float, float] | None:
    """By the jackknife of log(1 - R²), which is nearer to normal than R² and keeps it below 1."""
    targets = targets - targets.mean()
    sums = np.stack([np.bincount(clusters, x) for x in (None, targets, targets**2, errors)])
    if sums.shape[1] < _FEWEST_CLUSTERS:
        return None
    whole = sums.sum(1, keepdims=True)
    count, total, squares, error = np.hstack([whole, whole - sums])
    with np.errstate(all="ignore"):
        logs = np.log(error / (squares - total**2 / count))
        reach = _quantile(sums.shape[1]) * math.sqrt((sums.shape[1] - 1) * logs[1:].var())
        low, high = (1 - np.exp(logs[0] + np.array([reach, -reach]))).tolist()
    return (low, high) if math.isfinite(low + high) else None


def _accuracy_interval(hits: Array, clusters: Array) -> tuple[float, float] | None:
    """Wilson's interval, for as many independent rows as the clusters are worth."""
    sizes, share = np.bincount(clusters), float(hits.mean())
    if len(sizes) < _FEWEST_CLUSTERS:
        return None
    deviations = np.bincount(clusters, hits) - share * sizes
    variance = float(deviations @ deviations) / len(hits) ** 2
    rows = min(share * (1 - share) / variance, len(hits)) if variance > 1e-12 else len(sizes)
    weight = _Z**2 / rows
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return (share + weight / 2 - reach) / (1 + weight), (share + weight / 2 + reach) / (1 + weight)


def _quantile(observations: int) -> float:
    """Student's t at 97.5%, by the first terms of its series in 1 / degrees of freedom."""
    freedom = observations - 1
    return _Z + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3
