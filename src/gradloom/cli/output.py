"""Prints plain text, so that nothing in a user's names or text is taken for markup."""

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from gradloom.backends.device import DeviceInfo
from gradloom.data.held_text import held_text
from gradloom.models.language_model import packed_count
from gradloom.nn import Module
from gradloom.train.distributed.processes import is_first_process

# Errors are in the user's units, which may be of any size.
_FORMATS = {"seconds": ".1f", "mae": ",.6g", "rmse": ",.6g"}


def tell(*messages: str) -> None:
    """Under mpiexec every process has the same to say, so only the first says it."""
    if messages and is_first_process():
        tell_always("\n".join(messages))


def tell_always(message: str) -> None:
    with contextlib.suppress(OSError):  # that nobody listens is no reason to lose a run
        print(message, file=sys.stderr, flush=True)


def tell_start(name: str, model: Module, data: str, device: DeviceInfo) -> None:
    parameters = sum(parameter.size for parameter in model.parameters())
    count = f"{parameters + packed_count(model):,} parameters"
    if getattr(model, "lora_rank", None):
        count = f"{sum(x.size for x in model.parameters() if x.requires_grad):,} of {count}"
    tell(f"Training {name} ({count}) on {data}.")
    tell(f"Device: {device.name} ({device.description})")


def tell_held_text(model: Module) -> None:
    """Said of every file that is saved or exported, since such files get passed on."""
    tell(held_text(model.preprocessing, writes_text=hasattr(model, "context")))


def print_json(value: object) -> None:
    """JSON has no NaN and no infinity, so each becomes null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)), flush=True)


def print_results(results: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(dict(results))
        return
    width = max(map(len, results))
    for name, value in results.items():
        shown = value if isinstance(value, str) else format(value, _FORMATS.get(name, ".4f"))
        print(f"{name:<{width}}  {shown}", flush=True)


def print_stream(pieces: Iterable[str]) -> None:
    """A pipe gets the text exactly; a terminal also gets a line end before its prompt."""
    for piece in pieces:
        print(piece, end="", flush=True)
    if sys.stdout.isatty():
        print()
