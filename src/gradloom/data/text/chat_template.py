"""Renders a chat template. It is a stranger's program, so it runs in a sandbox and on a budget."""

import datetime
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gradloom.errors import DataError, printable

MOST_CHARACTERS = 2**24
MOST_STEPS = 2_000_000  # lines of the compiled template

# transformers' own tag, which marks the assistant's text and changes none.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            size = _size(left) + _size(right)
        elif operator == "**":
            size = _size(left) * abs(right) * 1024
        elif isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            size = 0 if isinstance(repeated, float) else count * _size(repeated)
        else:
            size = (_size(left) + _size(right)) * 1024
        _require_short(size)
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it asks for the attribute {attribute!r}, which is not allowed")


def _size(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, str | list | tuple) else 1


def _require_short(size: float) -> None:
    if size > MOST_CHARACTERS:
        raise SecurityError(f"it makes a value past the limit of {MOST_CHARACTERS:,} characters")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    """With the settings, filter and functions that transformers gives templates."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return sandbox.from_string(plain)


@contextmanager
def _on_a_budget() -> Iterator[None]:
    steps = 0

    def count(frame: Any, event: str, argument: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > MOST_STEPS:
            raise SecurityError(f"it takes more than the limit of {MOST_STEPS:,} steps")
        return count if frame.f_code.co_filename == "<template>" else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)


def render(source: str, variables: Mapping[str, Any]) -> str:
    pieces, length = [], 0
    try:
        template = _compiled(source)
        with _on_a_budget():
            for piece in template.generate(variables):
                length += len(piece)
                _require_short(length)
                pieces.append(piece)
    except Exception as error:  # a template can raise whatever Python's operators do
        cause = printable(error).rstrip(".")
        raise DataError(
            f"The model's chat template failed: {cause or type(error).__name__}. Check the "
            "messages' roles and their order, or else the template."
        ) from None
    return "".join(pieces)
