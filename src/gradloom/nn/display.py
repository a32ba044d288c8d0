"""How a model shows itself in a notebook."""

import html
from collections.abc import Sequence
from typing import Any, Protocol

from gradloom.tensors.state import Parameter

_LINE = "display: inline-flex; gap: 1em; width: calc(100% - 1.5em)"
_HANGING = "padding-left: 2em; text-indent: -2em"  # long arguments wrap under their layer


class Shown(Protocol):
    """What the tree needs of a module."""

    def modules(self) -> object: ...

    def named_children(self) -> Sequence[tuple[str, "Shown"]]: ...

    def parameters(self) -> Sequence[Parameter]: ...

    def _arguments(self) -> dict[str, Any]: ...


def module_html(model: Shown) -> str:
    """A tree of layers that folds, with the parameters of each. It takes the page's own colours."""
    model.modules()  # refuses a module that holds itself
    tree = _branch("", model, is_open=True)
    return f'<div style="max-width: 60em; font-family: monospace; line-height: 1.7">{tree}</div>'


def _branch(name: str, module: Shown, *, is_open: bool) -> str:
    parameters = module.parameters()
    count = sum(x.size for x in parameters)
    is_frozen = bool(parameters) and not any(x.requires_grad for x in parameters)
    amount = f"{count:,} {'frozen' if is_frozen else 'parameters'}" if count else ""
    arguments = ", ".join(f"{key}={value!r}" for key, value in module._arguments().items())
    line = (
        f'<span style="{_LINE}"><span style="{_HANGING}">{html.escape(name and f"{name}: ")}'
        f"<b>{html.escape(type(module).__name__)}</b> "
        f'<span style="opacity: .65">{html.escape(arguments)}</span></span>'
        f'<span style="margin-left: auto; white-space: nowrap">{amount}</span></span>'
    )
    if not (children := module.named_children()):
        return f'<div><span style="display: inline-block; width: 1.06em"></span>{line}</div>'
    inside = "".join(_branch(own, child, is_open=False) for own, child in children)
    return (
        f'<details{" open" if is_open else ""}><summary style="display: list-item">{line}</summary>'
        f'<div style="margin-left: 1.5em">{inside}</div></details>'
    )
