"""Runs a language model one token after another, with a key-value cache where it can."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.models.gpt import GPT, Block, CausalSelfAttention
from gradloom.models.kv_cache import LayerCache
from gradloom.models.language_model import LanguageModel
from gradloom.models.llama import GroupedAttention, Llama, LlamaBlock
from gradloom.models.sampling import MOST_UNREAD, Sampler, Sampling
from gradloom.nn import Buffer, Dropout
from gradloom.nn.module import Module, evaluating, walk
from gradloom.tensors.context import no_grad
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile

# Past its context, a model reads the end of its text anew. Up to this context that is done for
# every token. A longer one drops its older half, and so has room for many tokens again.
LONGEST_SLIDING_CONTEXT = 512

# A cache has this many rows times a power of four, so that few sizes are ever compiled.
_FEWEST_ROWS = 256
_CHUNK, _CARD_CHUNK = 64, 256  # tokens of a prompt that are read at once
# A chunk takes as long as about so many single tokens. A short prompt then compiles only one plan.
_FEW_TOKENS = 12


class Decoder:
    """Two plans: one reads a chunk of the prompt, and one turns a token into the next logits."""

    def __init__(self, model: LanguageModel, rows: int, sampler: Sampler) -> None:
        self.rows, self.sampler = rows, sampler
        self._context = model.context
        self._cached: list[int] = []  # the tokens whose keys and values the caches hold
        self._length = length = Buffer(np.int32(0))
        caches = [LayerCache(rows) for _ in model.blocks]
        # A decoder is kept for as long as its model lives, so it must not keep the model alive.
        own = weakref.proxy(model)

        def read_chunk(ids: Tensor, start: Tensor) -> None:
            own.read(ids, caches, start)

        def read_token() -> None:
            x = own.read(sampler.token.reshape(1, 1), caches, length.detach())
            sampler.logits.assign(own.logits(x).reshape(-1)[: sampler.logits.size])
            length.assign(length + 1)

        self._read_chunk, self._read_token = compile(read_chunk), compile(read_token)

    def forget(self) -> None:
        self._cached = []

    def tokens(self, prompt: Sequence[int], count: int, ahead: int | None = None) -> Iterator[int]:
        """The ids that follow `prompt`. `ahead` of them are drawn between two reads."""
        is_card = current_device().info.kind == "discrete"
        if ahead is None:  # a card would stand idle while each token is read back
            ahead = MOST_UNREAD if is_card else 1
        slides = self._context <= LONGEST_SLIDING_CONTEXT
        chunk = self.rows if slides else _CARD_CHUNK if is_card else _CHUNK
        text = list(prompt[-self._context :])
        self._go_to(text, chunk)
        while count:
            if len(text) > self._context:
                text = text[-self._context :] if slides else text[-(self._context // 2) :]
                self._go_to(text, chunk)
            burst = min(ahead, count, self._context + 1 - len(text))
            with no_grad():
                for _ in range(burst):
                    self._read_token()
                    self.sampler.draw()
            drawn = self.sampler.read(burst)
            text += drawn
            self._cached += text[-burst - 1 : -1]
            count -= burst
            yield from drawn

    def _go_to(self, text: list[int], chunk: int) -> None:
        """Have all but the last token in the caches, and that one as the next input."""
        *earlier, last = text
        pairs = enumerate(zip(earlier, self._cached, strict=False))
        same = next((at for at, (a, b) in pairs if a != b), min(len(earlier), len(self._cached)))
        self._cached = earlier[:same]
        # Padding writes rows that no query sees before a real token has overwritten them.
        padded = np.array([earlier + [0] * chunk], np.int32)
        start, few = same, min(_FEW_TOKENS, chunk // 4)
        with no_grad():
            while len(earlier) - start > few:
                self._read_chunk(padded[:, start : start + chunk], np.array(start, np.int32))
                start = min(start + chunk, len(earlier))
            self._length.assign(np.int32(start))
            for token in earlier[start:]:
                self.sampler.token.assign(np.int32(token))
                self._read_token()
        self._cached = earlier
        self.sampler.token.assign(np.int32(last))


# The decoder that each model last used, and what it was made for.
_idle: weakref.WeakKeyDictionary[Module, tuple[object, Decoder]] = weakref.WeakKeyDictionary()


@contextmanager
def decoder_for(
    model: LanguageModel, length: int, vocab_size: int, banned: Sequence[int] = ()
) -> Iterator[Decoder]:
    """One for texts of `length` tokens, which nobody else uses meanwhile."""
    rows = _FEWEST_ROWS
    while rows < length:
        rows *= 4
    rows = model.context if model.context <= LONGEST_SLIDING_CONTEXT else min(rows, model.context)
    parts = [part for _, part in walk(model) if part is not model]
    settings = [part._arguments() for part in (model, *parts) if isinstance(part, Module)]
    purpose = (list(map(id, parts)), settings, vocab_size, tuple(banned))
    known, decoder = _idle.pop(model, (None, None))
    if decoder is None or decoder.rows < rows or known != purpose:
        del decoder  # first, to free its memory for the new one
        decoder = Decoder(model, rows, Sampler(vocab_size, banned))
    try:
        yield decoder
    finally:
        _idle[model] = purpose, decoder


def _can_use_cache(model: Module) -> bool:
    """Not if a user's own code has a say in the logits."""
    if type(model) not in (GPT, Llama):
        return False
    assert isinstance(model, LanguageModel)
    modules = model.modules()
    return (
        all(type(x).__module__.startswith("gradloom.") for x in modules)
        and not any("forward" in vars(x) for x in modules)
        and all(
            isinstance(block, Block | LlamaBlock)
            and isinstance(block.attention, CausalSelfAttention | GroupedAttention)
            for block in model.blocks
        )
        # The cached path leaves out its own dropout layers, and knows of no others.
        and all(name.endswith("drop") for name, x in walk(model) if isinstance(x, Dropout))
    )


def continuation(
    model: Module,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    vocab_size: int,
    banned: Sequence[int] = (),
    *,
    is_unchanged: bool = False,
) -> Iterator[int]:
    """The `count` ids that follow `prompt`, all below `vocab_size`.

    If the model `is_unchanged` since its last text, what the two share is not read again.
    """
    if not count:
        return
    if not _can_use_cache(model):
        yield from _without_cache(model, prompt, count, sampling, vocab_size, banned)
        return
    assert isinstance(model, LanguageModel)
    vocab_size = min(vocab_size, model.vocab_size)
    with decoder_for(model, len(prompt) + count, vocab_size, banned) as decoder:
        if not is_unchanged:
            decoder.forget()
        decoder.sampler.start(sampling, prompt)
        yield from decoder.tokens(prompt, count)


def _without_cache(
    model: Module,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    vocab_size: int,
    banned: Sequence[int],
) -> Iterator[int]:
    # The window always has the full length, so one trace serves the whole text. The padding
    # follows the text, where a causal model cannot see it.
    @compile
    def logits_at(window: Tensor, position: Tensor) -> Tensor:
        logits: Tensor = model(window)[0]
        return logits[position][:vocab_size]

    context: int = model.context  # type: ignore[attr-defined]
    recent = list(prompt[-context:])
    window = np.zeros((1, context), np.int32)
    sampler = None
    for _ in range(count):
        window[0, : len(recent)] = recent
        # For each token, since the caller may train between two of them, or never come back.
        with evaluating(model), no_grad():
            logits = logits_at(window, np.array(len(recent) - 1, np.int32))
            if sampler is None:
                sampler = Sampler(logits.size, banned)
                sampler.start(sampling, prompt)
            sampler.logits.assign(logits)
            sampler.draw()
        (token,) = sampler.read(1)
        recent = [*recent, token][-context:]
        yield token
