"""Optimizers, gradient clipping and schedules. Arguments, defaults and numbers follow PyTorch."""

from gradloom.optim.adam import Adam, AdamW
from gradloom.optim.clipping import clip_grad_norm
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.schedules import warmup_cosine
from gradloom.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm", "warmup_cosine"]
