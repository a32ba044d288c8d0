"""What `gl.fit` takes in `callbacks=`."""

from gradloom.train.callbacks import EarlyStopping, StepScheduler, StopAt, SwitchOptimizer
from gradloom.train.run import Callback, KeptEpoch, Run, Steps

__all__ = [
    "Callback",
    "EarlyStopping",
    "KeptEpoch",
    "Run",
    "StepScheduler",
    "Steps",
    "StopAt",
    "SwitchOptimizer",
]
