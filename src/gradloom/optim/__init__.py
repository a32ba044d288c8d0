"""Optimizers, gradient clipping and schedules. Arguments, defaults and numbers follow PyTorch."""

from gradloom.optim import lr_scheduler
from gradloom.optim.adadelta import Adadelta
from gradloom.optim.adagrad import Adagrad
from gradloom.optim.adam import Adam, AdamW
from gradloom.optim.clipping import clip_grad_norm, clip_grad_value
from gradloom.optim.muon import Muon
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.rmsprop import RMSprop
from gradloom.optim.schedules import warmup_cosine
from gradloom.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "lr_scheduler",
    "warmup_cosine",
]
