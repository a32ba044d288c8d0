"""Reports on a model's answers: by class, by row, and the errors of a regression."""

from gradloom.train.metrics.reports import (
    ClassificationReport,
    RegressionReport,
    classification_report,
    regression_report,
    targets_and_outputs,
)

__all__ = [
    "ClassificationReport",
    "RegressionReport",
    "classification_report",
    "regression_report",
    "targets_and_outputs",
]
