"""Finds the parameters and buffers that a run may change."""

from collections.abc import Mapping
from typing import Any

from gradloom.nn.module import Module, named_states
from gradloom.tensors.state import State
from gradloom.train.run import Run


def states_of(run: Run) -> dict[str, State]:
    """Each once, by name. A model that is a plain function shows only what its optimizer holds."""
    named = dict(named_states(run.model)) if isinstance(run.model, Module) else {}
    if isinstance(run.loss, Module):
        named |= {f"loss/{name}": state for name, state in named_states(run.loss).items()}
    named |= {f"parameter/{at}": x for at, x in enumerate(run.optimizer.parameters())}
    first_names = {id(state): name for name, state in reversed(named.items())}
    return {name: state for name, state in named.items() if first_names[id(state)] == name}


def is_of_model(name: str) -> bool:
    return not name.startswith(("loss/", "parameter/"))


def assign_all(states: Mapping[str, State], values: Mapping[str, Any]) -> None:
    for name, state in states.items():
        state.assign(values[name])
