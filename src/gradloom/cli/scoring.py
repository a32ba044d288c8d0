"""How good a model is: its scores in the user's own terms, and the trivial answer's beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.cli.flags import DataFlags
from gradloom.cli.saved import before_softmax, ends_in
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.nn import Module, Sigmoid
from gradloom.train.metrics.reports import (
    ClassificationReport,
    classification_report,
    regression_report,
    targets_and_outputs,
)
from gradloom.train.prediction import predict

_NAMES = {"accuracy": "accuracy", "r2": "R²"}
_LEAST_SHARE = 1e-7  # a float32 sigmoid rounds anything nearer than this to 1


@dataclass(frozen=True)
class Baseline:
    """The validation score of always giving one `answer`, and on how many examples."""

    score: float
    answer: str
    examples: int

    def verdict(self, metric: str, score: float) -> str:
        comparison = (
            f"Validation {_NAMES[metric]} is {score:z.4f}, against {self.score:z.4f} for always "
            f"answering {self.answer}."
        )
        if score > self._reach_of_luck(metric):
            return comparison
        luck = f", or only by luck on {self.examples:,} examples" if score > self.score else ""
        return (
            f"{comparison}\nWarning: The model is no better than that baseline{luck}. The data may "
            "not tell the answer, or the model may need more examples or longer training."
        )

    def _reach_of_luck(self, metric: str) -> float:
        """Two standard errors above the baseline: of a share, or of a correlation, squared."""
        if metric == "r2":
            return max(self.score, 0) + 4 / self.examples
        return self.score + 2 * math.sqrt(self.score * (1 - self.score) / self.examples)


def commonest_class(train: Array, held_out: Array, labels: Sequence[Any]) -> Baseline:
    commonest = int(np.bincount(train).argmax())
    return Baseline(float(np.mean(held_out == commonest)), repr(labels[commonest]), len(held_out))


def training_mean(train: Array, held_out: Array) -> Baseline:
    means = np.broadcast_to(train.mean(0, dtype=np.float64), held_out.shape)
    return Baseline(regression_report(held_out, means).r2, "the mean", len(held_out))


@dataclass(frozen=True)
class Evaluation:
    subject: str  # as in "Evaluating on ..."
    scores: dict[str, float]
    classes: ClassificationReport | None = None


def score_classifier(
    subject: str, model: Module, examples: Any, labels: Sequence[Any], flags: DataFlags
) -> Evaluation:
    ids, logits = targets_and_outputs(before_softmax(model), examples, **flags.running)
    return score_classes(subject, ids, logits, labels)


def score_classes(subject: str, ids: Array, logits: Array, labels: Sequence[Any]) -> Evaluation:
    """`labels` may go on beyond the model's own. Such a row is wrong, and has no loss."""
    logits = logits.reshape(len(ids), -1).astype(np.float64)
    rows = np.flatnonzero(ids < logits.shape[1])
    losses = np.logaddexp.reduce(logits[rows], axis=1) - logits[rows, ids[rows]]
    report = classification_report(ids, logits.argmax(1), labels)
    loss = float(losses.mean()) if len(rows) else math.nan
    return Evaluation(subject, {"loss": loss, "accuracy": report.accuracy}, report)


def score_raw(subject: str, model: Module, x: Array, y: Array, flags: DataFlags) -> Evaluation:
    """For a model without preprocessing. It is a classifier if it has several outputs a target."""
    network = before_softmax(model) if y.size == len(y) else model
    outputs = predict(network, x, **flags.running)
    if is_binary(model, outputs[0].size, y):
        shares = outputs.reshape(-1, 1).astype(np.float64)  # of class 1
        outputs = np.log(np.maximum(np.hstack([1 - shares, shares]), _LEAST_SHARE))
    if outputs.size == y.size:
        return score_numbers(subject, y, outputs, y, outputs)
    classes = outputs.size // len(outputs)
    require_classes(y, classes, flags.data)
    return score_classes(subject, y.ravel().astype(np.int32), outputs, range(classes))


def is_binary(model: Module, outputs: int, y: Array) -> bool:
    """Whether the model's one output is the probability of class 1."""
    are_bits = y.size == len(y) and bool(np.isin(y, (0, 1)).all())
    return outputs == 1 and ends_in(model, Sigmoid) and are_bits


def require_classes(y: Array, classes: int, data: str) -> None:
    if y.size != len(y) or not np.isin(y, range(classes)).all():
        raise DataError(
            f"The model has {classes} outputs, so a target in {data} is {classes} numbers, or a "
            f"class from 0 to {classes - 1}. Use data like the model's own."
        )


def score_numbers(
    subject: str, truth: Array, answers: Array, targets: Array, outputs: Array
) -> Evaluation:
    """`truth` and `answers` are in the user's units, `targets` and `outputs` in the model's."""
    loss = np.square(outputs.reshape(targets.shape) - targets).mean(dtype=np.float64)
    report = regression_report(truth, answers.reshape(truth.shape))
    return Evaluation(
        subject, {"loss": float(loss), "r2": report.r2, "mae": report.mae, "rmse": report.rmse}
    )
