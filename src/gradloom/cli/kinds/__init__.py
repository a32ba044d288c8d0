"""The kinds of DATA. A new kind is one file here, and one entry in `_KINDS`."""

import dataclasses
import difflib
import os

from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags
from gradloom.cli.kinds.arrays import Arrays
from gradloom.cli.kinds.chats import Chats
from gradloom.cli.kinds.idx import Idx
from gradloom.cli.kinds.kind import Kind, open_model
from gradloom.cli.kinds.pictures import Pictures
from gradloom.cli.kinds.tables import Tables
from gradloom.cli.kinds.text import Documents, Text
from gradloom.data.arrays.named import SOURCES
from gradloom.errors import DataError, UsageError
from gradloom.nn import Module

# The first that recognises DATA gets it. Text takes any file, so it comes last.
_KINDS: tuple[Kind, ...] = (Idx(), Documents(), Pictures(), Arrays(), Chats(), Tables(), Text())


def kind_of(flags: DataFlags, model: Module | None = None) -> Kind:
    """What DATA is. Refuses the flags that are for other kinds alone."""
    for data in flags.paths:
        if data not in SOURCES and not os.path.exists(data):
            close = difflib.get_close_matches(data.lower(), [*SOURCES, *_neighbours(data)], n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Known names: {', '.join(SOURCES)}."
            raise DataError(f"There is no file, folder or data set called {data}. {advice}")
    data = flags.data
    kind = next(kind for kind in _KINDS if kind.recognises(flags, model))
    for other_data in flags.paths[1:]:
        other = kind_of(dataclasses.replace(flags, data=other_data, more_data=None), model)
        if not isinstance(kind, Text | Chats) or other.name != kind.name:
            raise UsageError(
                f"Several files are read together only if all are text or all are chats, but "
                f"{data} is {kind.name} and {other_data} is {other.name}. Name one."
            )
    for name in flags.given():
        owners = dict.fromkeys(other.name for other in _KINDS if name in other.own_flags)
        if owners and name not in (*kind.own_flags, *kind.borrowed_flags(flags)):
            flags.refuse([name], f"is for {' or '.join(owners)}, but {data} is {kind.name}")
    return kind


def load_model(flags: EvaluateFlags | PredictFlags) -> Module:
    if flags.data.lower().endswith((".safetensors", ".onnx", ".gguf")):
        raise UsageError(f"MODEL comes before DATA. Swap {flags.model} and {flags.data}.")
    return open_model(flags.model)


def _neighbours(path: str) -> list[str]:
    folder = os.path.dirname(path)
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder or ".")]
    except (OSError, ValueError):
        return []
