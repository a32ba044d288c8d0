"""PyTorch's schedulers: each `step()`, usually at the end of an epoch, sets new rates."""

from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.lr_scheduler.curves import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    StepLR,
)
from gradloom.optim.lr_scheduler.one_cycle import OneCycleLR
from gradloom.optim.lr_scheduler.plateau import ReduceLROnPlateau
from gradloom.optim.lr_scheduler.sequence import SequentialLR

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
