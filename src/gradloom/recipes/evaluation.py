"""A trained model's scores, in the user's own terms. `running` goes to `gl.predict`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.nn import Module, Sigmoid
from gradloom.nn.containers import last_layer
from gradloom.recipes.logits import before_softmax
from gradloom.train.metrics.reports import (
    ClassificationReport,
    classification_report,
    regression_report,
    targets_and_outputs,
)
from gradloom.train.prediction import predict

_LEAST_SHARE = 1e-7  # a float32 sigmoid rounds anything nearer than this to 1


@dataclass(frozen=True)
class Evaluation:
    subject: str  # as in "Evaluating on ..."
    scores: dict[str, float]
    classes: ClassificationReport | None = None


def score_classifier(
    subject: str, model: Module, examples: Any, labels: Sequence[Any], **running: Any
) -> Evaluation:
    ids, logits = targets_and_outputs(before_softmax(model), examples, **running)
    return score_classes(subject, ids, logits, labels)


def score_classes(subject: str, ids: Array, logits: Array, labels: Sequence[Any]) -> Evaluation:
    """`labels` may go on beyond the model's own. Such a row is wrong, and has no loss."""
    logits = logits.reshape(len(ids), -1).astype(np.float64)
    rows = np.flatnonzero(ids < logits.shape[1])
    losses = np.logaddexp.reduce(logits[rows], axis=1) - logits[rows, ids[rows]]
    report = classification_report(ids, logits.argmax(1), labels)
    loss = float(losses.mean()) if len(rows) else math.nan
    return Evaluation(subject, {"loss": loss, "accuracy": report.accuracy}, report)


def score_raw(
    subject: str, model: Module, x: Array, y: Array, data: str, **running: Any
) -> Evaluation:
    """For a model without preprocessing. It is a classifier if it has several outputs a target."""
    network = before_softmax(model) if y.size == len(y) else model
    outputs = predict(network, x, **running)
    if is_binary(model, outputs[0].size, y):
        shares = outputs.reshape(-1, 1).astype(np.float64)  # of class 1
        outputs = np.log(np.maximum(np.hstack([1 - shares, shares]), _LEAST_SHARE))
    if outputs.size == y.size:
        return score_numbers(subject, y, outputs, y, outputs)
    classes = outputs.size // len(outputs)
    require_classes(y, classes, data)
    return score_classes(subject, y.ravel().astype(np.int32), outputs, range(classes))


def is_binary(model: Module, outputs: int, y: Array) -> bool:
    """Whether the model's one output is the probability of class 1."""
    are_bits = y.size == len(y) and bool(np.isin(y, (0, 1)).all())
    return outputs == 1 and isinstance(last_layer(model), Sigmoid) and are_bits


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
