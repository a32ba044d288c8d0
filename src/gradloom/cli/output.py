"""Prints plain text, so that nothing in a user's names or text is taken for markup."""

import json
import math
import sys
from collections.abc import Iterable, Mapping

from gradloom.backends.device import DeviceInfo
from gradloom.nn import Module


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def tell_start(name: str, model: Module, data: str, device: DeviceInfo) -> None:
    parameters = sum(parameter.size for parameter in model.parameters())
    tell(f"Training {name} ({parameters:,} parameters) on {data}.")
    tell(f"Device: {device.name} ({device.description})")


def print_results(results: Mapping[str, str | float], *, as_json: bool) -> None:
    if as_json:
        # JSON has no NaN and no infinity.
        lost = [k for k, v in results.items() if isinstance(v, float) and not math.isfinite(v)]
        print(json.dumps({**results, **dict.fromkeys(lost)}))
        return
    width = max(map(len, results))
    for name, value in results.items():
        shown = value if isinstance(value, str) else f"{value:.{1 if name == 'seconds' else 4}f}"
        print(f"{name:<{width}}  {shown}")


def print_stream(pieces: Iterable[str]) -> None:
    """A pipe gets the text exactly; a terminal also gets a line end before its prompt."""
    for piece in pieces:
        print(piece, end="", flush=True)
    if sys.stdout.isatty():
        print()
