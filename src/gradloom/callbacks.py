"""What `gl.fit` takes in `callbacks=`."""

from gradloom.train.callbacks import EarlyStopping, StepScheduler, StopAt, SwitchOptimizer
from gradloom.train.run import Callback, Run, Steps

__all__ = [
    "Callback",
    "EarlyStopping",
    "Run",
    "StepScheduler",
    "Steps",
    "StopAt",
    "SwitchOptimizer",
]
