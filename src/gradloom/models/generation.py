"""Text from a language model, one token after another."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Literal, Protocol, overload, runtime_checkable

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DTypeError, UsageError
from gradloom.nn.module import Module, evaluating
from gradloom.tensors.compile import compile
from gradloom.tensors.context import no_grad
from gradloom.tensors.randomness import host_generator
from gradloom.tensors.tensor import Tensor

_DEFAULT_TOKENS = 200
_BROKEN = "\ufffd"  # what bytes that are no whole character decode to


@runtime_checkable
class _Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...
    def encode(self, text: str) -> Array: ...
    def decode(self, ids: Array) -> str: ...


@overload
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = ...,
    temperature: float = ...,
    *,
    stream: Literal[False] = ...,
) -> str: ...
@overload
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = ...,
    temperature: float = ...,
    *,
    stream: Literal[True],
) -> Iterator[str]: ...
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = _DEFAULT_TOKENS,
    temperature: float = 1.0,
    *,
    stream: bool = False,
) -> str | Iterator[str]:
    """The text that follows `prompt`; with `stream`, an iterator of its pieces.

    A temperature of 0 always takes the likeliest token. Once the text is longer than the model's
    context, the model sees its end.
    """
    context = getattr(model, "context", None)
    if not isinstance(model, Module) or not isinstance(context, int):
        raise UsageError(
            f"generate needs a language model such as gl.models.GPT, but got "
            f"{type(model).__name__}. A model of your own needs an integer attribute `context`."
        )
    tokenizer = model.preprocessing
    if not isinstance(tokenizer, _Tokenizer):
        raise UsageError(
            f"generate needs the model's tokenizer, but model.preprocessing is {tokenizer!r}. Set "
            "it to the tokenizer that encoded the training text."
        )
    if not isinstance(prompt, str):
        raise DTypeError(f"The prompt is a string, but got {type(prompt).__name__}.")
    if not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
        raise UsageError(f"max_tokens is a whole number from 0 up, but got {max_tokens!r}.")
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise UsageError(f"temperature is a number from 0 up, but got {temperature!r}.")
    prompt_ids = tokenizer.encode(prompt)
    if len(prompt_ids) == 0:
        raise UsageError("The prompt is empty. Give some text to continue; a space will do.")

    tokens = _continuation(model, context, tokenizer, prompt_ids, temperature)
    pieces = _pieces(tokenizer, list(prompt_ids), itertools.islice(tokens, max_tokens))
    return pieces if stream else "".join(pieces)


def _pieces(tokenizer: _Tokenizer, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens`, as soon as it is whole characters. Stray bytes are left out.

    Tokens are decoded after those `before` them, which decide whether a space comes first.
    """

    def text_of(ids: list[int]) -> str:
        shown = tokenizer.decode(np.array(before, np.int32))
        return tokenizer.decode(np.array(before + ids, np.int32))[len(shown) :]

    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        text = text_of(pending)
        if not text.endswith(_BROKEN):
            yield text.replace(_BROKEN, "")
            before, pending = pending, []
    if rest := text_of(pending).replace(_BROKEN, ""):
        yield rest


def _continuation(
    model: Module, context: int, tokenizer: _Tokenizer, prompt_ids: Array, temperature: float
) -> Iterator[int]:
    # The window always has the full length, so one trace serves the whole text. The padding
    # follows the text, where a causal model cannot see it.
    @compile
    def logits_at(window: Tensor, position: Tensor) -> Tensor:
        logits: Tensor = model(window)[0]
        return logits[position][: tokenizer.vocab_size]  # the model's vocabulary may be padded

    placeholders = list(getattr(tokenizer, "placeholder_ids", ()))
    recent = list(prompt_ids[-context:])
    window = np.zeros((1, context), np.int32)
    while True:
        window[0, : len(recent)] = recent
        # For each token, since the caller may train between two of them, or never come back.
        with evaluating(model), no_grad():
            logits = logits_at(window, np.array(len(recent) - 1, np.int32)).numpy()
        logits[placeholders] = -np.inf
        token = _sample(logits, temperature)
        recent = [*recent, token][-context:]
        yield token


def _sample(logits: Array, temperature: float) -> int:
    largest = logits.max()
    if not np.isfinite(largest):
        raise UsageError(
            f"The model's logits contain {largest}, so no token can be drawn. Its training "
            "probably diverged: train it again with a lower learning rate."
        )
    if temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        edges = np.exp((logits.astype(np.float64) - largest) / temperature).cumsum()
    # The first edge above the draw: a token of probability 0 only repeats the edge before it.
    return int(edges.searchsorted(host_generator().random() * edges[-1], side="right"))
