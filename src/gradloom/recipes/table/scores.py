"""A table model's scores on rows that it has not learnt, and how far chance may have moved them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.data.preprocessing import softmax
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.targets import ClassTarget, NumberTarget, OneTarget
from gradloom.dtypes import Array
from gradloom.nn import Module
from gradloom.train.metrics.reports import regression_report, targets_and_outputs

_FEWEST_CLUSTERS = 3
_Z = 1.96  # standard errors to either side, for 95%
_RARE = 2 / 3  # of an even share. With a class below it, accuracy alone misleads.


class Answered(NamedTuple):
    """One target on some rows."""

    target: OneTarget
    truth: Array  # class ids, with -1 for a class that the model lacks, or numbers in their units
    given: Array  # logits [rows, classes], or numbers in their units
    clusters: Array  # for each row, a number that it shares with the rows it resembles
    trained: Array = np.zeros(0)  # the truth of the training rows, which gives the trivial answer

    @property
    def metric(self) -> str:
        return "r2" if isinstance(self.target, NumberTarget) else "accuracy"


def answered(
    known: TablePreprocessing, truths: Sequence[Array], outputs: Array, clusters: Array | None
) -> list[Answered]:
    """One for each target. `truths` has each one's class ids or numbers."""
    clusters = np.arange(len(outputs)) if clusters is None else clusters
    return [
        Answered(target, truth.astype(np.intp), own, clusters)
        if isinstance(target, ClassTarget)
        else Answered(target, truth, target.answers(own), clusters)
        for (target, own), truth in zip(
            known.divided(outputs.astype(np.float64)), truths, strict=True
        )
    ]


def truths_in(known: TablePreprocessing, examples: object) -> list[Array]:
    """Each target's class ids or numbers, from data for `gl.fit`."""
    targets = targets_of(examples)
    if known.labels is not None:
        return [targets]
    return [
        own.argmax(1) if isinstance(target, ClassTarget) else target.answers(own)
        for target, own in known.divided(targets)
    ]


def validate(
    model: Module, dataset: TableDataset, batch_size: int, precision: str
) -> list[Answered]:
    known, rows = dataset.preprocessing, dataset.validation
    outputs = targets_and_outputs(model, rows, batch_size=batch_size, precision=precision)[1]
    targets = answered(known, truths_in(known, rows), outputs, dataset.clusters)
    pairs = zip(targets, truths_in(known, dataset.train), strict=True)
    return [one._replace(trained=trained) for one, trained in pairs]


def pooled(parts: Sequence[list[Answered]]) -> list[Answered]:
    """The rows of several folds together."""
    return [
        Answered(same[0].target, *map(np.concatenate, zip(*(x[1:] for x in same), strict=True)))
        for same in zip(*parts, strict=True)
    ]


def scores_of(targets: Sequence[Answered]) -> dict[str, float]:
    """As `gradloom evaluate` names them. Several targets have means, and names like `r2[price]`."""
    each = [_scores_of_one(one) for one in targets]
    if len(each) == 1:
        return each[0]
    means = {
        metric: float(np.mean([own[metric] for own in each if metric in own]))
        for metric in dict.fromkeys(one.metric for one in targets)
    }
    return means | {
        f"{name}[{one.target.name}]": score
        for one, own in zip(targets, each, strict=True)
        for name, score in own.items()
        if name != "loss"
    }


def _scores_of_one(one: Answered) -> dict[str, float]:
    if isinstance(one.target, NumberTarget):
        report = regression_report(one.truth, one.given)
        loss = (report.rmse / one.target.deviation) ** 2
        return {"loss": loss, "r2": report.r2, "mae": report.mae, "rmse": report.rmse}
    hits = one.given.argmax(1) == one.truth
    return {"loss": log_loss(one.given, one.truth), "accuracy": float(hits.mean())} | imbalance(one)


def log_loss(logits: Array, ids: Array) -> float:
    """Rows of a class that the model lacks have no part in it."""
    rows = np.flatnonzero(ids >= 0)
    losses = np.logaddexp.reduce(logits[rows], axis=1) - logits[rows, ids[rows]]
    return float(losses.mean()) if len(rows) else math.nan


def rare_class(ids: Array) -> int | None:
    """The rarest class that the rows have, if the classes are unbalanced."""
    classes, counts = np.unique(ids[ids >= 0], return_counts=True)
    is_unbalanced = len(classes) > 1 and counts.min() < _RARE * counts.mean()
    return int(classes[counts.argmin()]) if is_unbalanced else None


def imbalance(one: Answered) -> dict[str, float]:
    """For unbalanced classes: the mean AUC of each against the rest, and the rarest's recall."""
    rare = rare_class(one.truth)
    if rare is None:
        return {}
    shares, classes = softmax(one.given), np.unique(one.truth[one.truth >= 0])
    areas = [_area_under_roc(shares[:, at], one.truth == at) for at in classes]
    recall = np.mean(one.given[one.truth == rare].argmax(1) == rare)
    return {"auc": float(np.mean(areas)), "rare_recall": float(recall)}


def _area_under_roc(shares: Array, is_positive: Array) -> float:
    """The chance that a positive row outranks a negative one. A tie counts half."""
    negatives, positives = np.sort(shares[~is_positive]), shares[is_positive]
    below, up_to = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return float((below + up_to).mean() / 2 / len(negatives))


def confidence_interval(one: Answered) -> tuple[float, float] | None:
    """Of R² or accuracy, with 95% confidence."""
    clusters = np.unique(one.clusters, return_inverse=True)[1]
    if isinstance(one.target, NumberTarget):
        return _r2_interval(one.truth, np.square(one.given - one.truth), clusters)
    return _accuracy_interval(one.given.argmax(1) == one.truth, clusters)


def interval_of_mean(scores: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval, for scores that each count as one observation and cannot pass 1."""
    if len(scores) < _FEWEST_CLUSTERS:
        return None
    mean = float(np.mean(scores))
    reach = _quantile(len(scores)) * float(np.std(scores, ddof=1)) / math.sqrt(len(scores))
    return mean - reach, min(mean + reach, 1)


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
