"""`gl.generate` and `gl.chat`: text from a language model, one token after another."""

import collections
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, Protocol, TypedDict, Unpack, overload, runtime_checkable

import numpy as np

from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DTypeError, UsageError
from gradloom.models.decoding import continuation
from gradloom.models.sampling import Sampling
from gradloom.nn.module import Module

DEFAULT_TOKENS = 200
DEFAULT_REPLY_TOKENS = 512
_PIECES_OF_CONTEXT = 64  # a tokenizer may spell a rare word letter by letter
_BROKEN = "\ufffd"  # what bytes that are no whole character decode to

Messages = Sequence[Mapping[str, str]]


@runtime_checkable
class _Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...
    def encode(self, text: str) -> Array: ...
    def decode(self, ids: Array) -> str: ...


class _Options(TypedDict, total=False):
    top_k: int | None
    top_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str]


@overload
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = ...,
    temperature: float = ...,
    *,
    stream: Literal[False] = ...,
    **options: Unpack[_Options],
) -> str: ...
@overload
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = ...,
    temperature: float = ...,
    *,
    stream: Literal[True],
    **options: Unpack[_Options],
) -> Iterator[str]: ...
def generate(
    model: Module,
    prompt: str,
    max_tokens: int = DEFAULT_TOKENS,
    temperature: float = 1.0,
    *,
    stream: bool = False,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
) -> str | Iterator[str]:
    """The text that follows `prompt`; with `stream`, an iterator of its pieces.

    A temperature of 0 always takes the likeliest token. The text ends before one of the model's
    stop tokens or of the strings in `stop`. Once it is longer than the model's context, the model
    sees its end.
    """
    tokenizer = _tokenizer_of(model)
    if not isinstance(prompt, str):
        raise DTypeError(f"The prompt is a string, but got {type(prompt).__name__}.")
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty, seed)
    is_pretrained = isinstance(tokenizer, PretrainedTokenizer)
    ids = model.preprocessing.encode_prompt(prompt) if is_pretrained else tokenizer.encode(prompt)
    pieces = _text_after(model, ids.tolist(), max_tokens, sampling, stop)
    return pieces if stream else "".join(pieces)


def chat(
    model: Module,
    messages: Messages,
    max_tokens: int = DEFAULT_REPLY_TOKENS,
    temperature: float = 1.0,
    *,
    stream: bool = False,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
) -> str | Iterator[str]:
    """The assistant's answer to `messages`, each a {"role": ..., "content": ...}.

    They are laid out by the model's chat template. The other arguments are those of `generate`.
    """
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty, seed)
    pieces = reply(model, messages, max_tokens, sampling, stop)
    return pieces if stream else "".join(pieces)


def reply(
    model: Module,
    messages: Messages,
    max_tokens: int,
    sampling: Sampling,
    stop: str | Sequence[str] = (),
    *,
    is_unchanged: bool = False,
) -> Iterator[str]:
    tokenizer = chat_tokenizer_of(model)
    ids = tokenizer.encode(tokenizer.chat_text(messages, opens_reply=True))
    return _text_after(model, ids.tolist(), max_tokens, sampling, stop, is_unchanged)


def chat_tokenizer_of(model: Module) -> PretrainedTokenizer:
    tokenizer = _tokenizer_of(model)
    if not isinstance(tokenizer, PretrainedTokenizer) or tokenizer.chat_template is None:
        raise UsageError(
            "This model has no chat template, so it only continues text. Use generate, or a model "
            "that was tuned for chat, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return tokenizer


def _tokenizer_of(model: Module) -> _Tokenizer:
    if not isinstance(model, Module) or not isinstance(getattr(model, "context", None), int):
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
    return tokenizer


def _text_after(
    model: Module,
    prompt: list[int],
    max_tokens: int,
    sampling: Sampling,
    stop: str | Sequence[str],
    is_unchanged: bool = False,
) -> Iterator[str]:
    """The arguments are checked now, and not when the first piece is asked for."""
    if not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
        raise UsageError(f"max_tokens is a whole number from 0 up, but got {max_tokens!r}.")
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(x, str) and x for x in stops):
        raise UsageError(f"stop is a string or a list of them, none empty, but got {stop!r}.")
    if not prompt:
        raise UsageError("The prompt is empty. Give some text to continue; a space will do.")
    tokenizer = model.preprocessing
    banned, stop_ids = (getattr(tokenizer, name, ()) for name in ("placeholder_ids", "stop_ids"))
    # The model's vocabulary may be padded beyond the tokenizer's.
    tokens = continuation(
        model, prompt, max_tokens, sampling, tokenizer.vocab_size, banned, is_unchanged=is_unchanged
    )
    pieces = _pieces(tokenizer, prompt, itertools.takewhile(lambda x: x not in stop_ids, tokens))
    return _until(stops, pieces) if stops else pieces


def _pieces(tokenizer: _Tokenizer, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens`, as soon as it is whole characters. Stray bytes are left out.

    Tokens are decoded after those `before` them, which decide whether a space comes first.
    """
    # Whole pieces, so that what is kept never starts inside a character.
    recent = collections.deque([before], _PIECES_OF_CONTEXT)

    def text_of(ids: list[int]) -> str:
        shown = tokenizer.decode(np.array(before, np.int32))
        return tokenizer.decode(np.array(before + ids, np.int32))[len(shown) :]

    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        text = text_of(pending)
        if not text.endswith(_BROKEN):
            yield text.replace(_BROKEN, "")
            recent.append(pending)
            before, pending = [*itertools.chain(*recent)], []
    if rest := text_of(pending).replace(_BROKEN, ""):
        yield rest


def _until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        safe = next(
            at for at in range(len(held) + 1) if any(x.startswith(held[at:]) for x in stops)
        )
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
