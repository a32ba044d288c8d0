"""Checks that `fit`, `evaluate` and `predict` share, and the switch of a model's mode."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradloom.errors import UsageError
from gradloom.nn.module import Module, evaluating
from gradloom.optim import Optimizer


def require_model(model: object) -> None:
    if not callable(model) or isinstance(model, type):
        raise UsageError(
            f"The model is an nn.Module or a function of tensors, but got {model!r}. "
            "Build one, or open a file with gl.load(path)."
        )


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            "optimizer is one from gradloom.optim, such as optim.AdamW(model.parameters()), but "
            f"got {optimizer!r}."
        )


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with `count` arguments. True if there is no telling."""
    if isinstance(stated := getattr(function, "_input_count", None), int):  # an ONNX graph's
        return count == stated
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, Module) else function
        )
    except ValueError:
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


@contextmanager
def in_mode(model: object, *, training: bool) -> Iterator[None]:
    """Afterwards each layer has the mode it had before.

    A model that is in train mode already keeps any layer that its owner has put in eval mode.
    """
    if not isinstance(model, Module) or (training and model.training):
        yield
        return
    with evaluating(model):  # for its memory of the modes
        if training:
            model.train()
        yield
