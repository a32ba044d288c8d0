"""Runs a model in a way that leaves all its state as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.nn.module import Module, named_states


@contextmanager
def undone(model: object) -> Iterator[None]:
    """Afterwards each parameter and buffer has its earlier value.

    In a compiled function this costs nothing: the plan finds no change, and writes none.
    """
    states = named_states(model).values() if isinstance(model, Module) else ()
    before = [(state, state.detach()) for state in states]
    try:
        yield
    finally:
        for state, value in before:
            state.assign(value)
