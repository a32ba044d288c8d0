"""The score of the trivial answer, which a model's score is read against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.text.tokenizer import Tokenizer
from gradloom.dtypes import Array
from gradloom.train.metrics.reports import regression_report

METRIC_NAMES = {"accuracy": "accuracy", "r2": "R²"}


@dataclass(frozen=True)
class Baseline:
    """The validation score of always giving one `answer`, and on how many examples."""

    score: float
    answer: str
    examples: int

    def verdict(self, metric: str, score: float) -> str:
        comparison = (
            f"Validation {METRIC_NAMES[metric]} is {score:z.4f}, against {self.score:z.4f} for "
            f"always answering {self.answer}."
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


def commonest_token(train: Array, held_out: Array, tokenizer: Tokenizer) -> Baseline:
    token = int(np.bincount(train).argmax())
    answer = repr(tokenizer.decode([token]))
    return Baseline(float(np.mean(held_out == token)), answer, len(held_out))
