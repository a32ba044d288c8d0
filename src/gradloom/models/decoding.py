"""Runs a language model one token after another, with a key-value cache where it can."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.backends.compiled import CompiledDevice
from gradloom.dtypes import OPERAND_TYPES, DType, Precision
from gradloom.errors import UsageError
from gradloom.models.blocks import Attention, Block
from gradloom.models.decoder import GPT, Decoder, Llama
from gradloom.models.kv_cache import LayerCache, Past
from gradloom.models.language_model import packed_count
from gradloom.models.sampling import MOST_UNREAD, Sampler, Sampling
from gradloom.nn import Buffer, Dropout
from gradloom.nn.module import Module, evaluating
from gradloom.tensors.context import no_grad
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.tensors.tracing.watched import attributes_of

# Past its context, a model reads the end of its text anew. Up to this context that is done for
# every token. A longer one drops its older half, and so has room for many tokens again.
LONGEST_SLIDING_CONTEXT = 512

# A cache has this many rows times a power of four, so that few sizes are ever compiled.
_FEWEST_ROWS = 256
_CHUNK, _CARD_CHUNK = 64, 256  # tokens of a prompt that are read at once
_LONGEST_CHUNK = 2048  # on matrix units, where a chunk is as long as the prompt if it can be
# A chunk takes as long as about so many single tokens. A short prompt then compiles only one plan.
_FEW_TOKENS = 12
# A card draws so many tokens between two reads, and more while a reader would notice no pause.
_FIRST_BURST, _QUICK_BURST_SECONDS = 8, 0.02
# A smaller model's prompt takes no longer in float32 than its launches do, so it is not rounded.
_FEWEST_WEIGHTS_FOR_MATRIX_UNITS = 2**23


def _prompt_precision(model: Decoder) -> Precision:
    """16 bits where the device has matrix units, and the weights have no more bits than that."""
    device = current_device()
    is_small = packed_count(model) < _FEWEST_WEIGHTS_FOR_MATRIX_UNITS
    if is_small or not isinstance(device, CompiledDevice):
        return "f32"
    multiplied = {shape.operands for shape in device.capabilities.matrices}
    usable = [x for x in device.precisions if OPERAND_TYPES[x] in multiplied]
    # The weights' own type needs no copy of them.
    return min(usable, key=lambda precision: precision != model.weights, default="f32")


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


class CachedDecoder:
    """One plan turns a token into the next logits, and a few read chunks of the prompt."""

    def __init__(self, model: Decoder, rows: int, sampler: Sampler) -> None:
        self.rows, self.sampler = rows, sampler
        self._context, self._short_length = model.context, model.short_length
        self._cached: list[int] = []  # the tokens whose keys and values the caches hold
        self._start = start = Buffer(np.int32(0))  # how many of them the next input follows
        # The length of the text when it was last read, which decides LongRoPE's frequencies.
        self._length, self._is_long = (length := Buffer(np.int32(0))), False
        # float16 has three more bits than bfloat16, and keys and values do not need the range.
        dtype = DType.FLOAT32 if model.weights == "f32" else DType.FLOAT16
        self._caches = caches = [
            LayerCache.empty(model.key_heads, rows, model.head_size, dtype) for _ in model.blocks
        ]
        self._precision = _prompt_precision(model)
        self._chunk_readers: dict[tuple[bool, int | None], Callable[..., None]] = {}
        # A decoder is kept for as long as its model lives, so it must not keep the model alive.
        self._model = own = weakref.proxy(model)

        def read_token() -> None:
            pasts = [Past(cache, start.detach()) for cache in caches]
            x = own.read(sampler.token.reshape(1, 1), pasts, length.detach())
            sampler.logits.assign(own.logits(x).reshape(-1)[: sampler.logits.size])
            start.assign(start + 1)

        self._read_token = compile(read_token)

    def forget(self) -> None:
        self._cached = []

    def tokens(self, prompt: Sequence[int], count: int, ahead: int | None = None) -> Iterator[int]:
        """The ids that follow `prompt`. `ahead` of them are drawn between two reads."""
        # A card would stand idle while each token is read back.
        adapts = ahead is None and current_device().info.kind == "discrete"
        ahead = _FIRST_BURST if adapts else ahead or 1
        slides = self._context <= LONGEST_SLIDING_CONTEXT
        text, room = list(prompt[-self._context :]), 0
        while count:
            if not room:
                if len(text) > self._context:
                    text = text[-self._context :] if slides else text[-(self._context // 2) :]
                room = self._go_to(text)
            burst, began = min(ahead, count, room), time.perf_counter()
            with no_grad():
                for _ in range(burst):
                    self._read_token()
                    self.sampler.draw()
            try:
                drawn = self.sampler.read(burst)
            except UsageError:
                self._clear()
                if self._precision != "f16":
                    raise
                # Some models, such as Gemma, have activations beyond float16's range.
                self._precision, self._chunk_readers, room = "f32", {}, 0
                continue
            if adapts and time.perf_counter() - began < _QUICK_BURST_SECONDS:
                ahead = min(2 * ahead, MOST_UNREAD)
            text += drawn
            self._cached += text[-burst - 1 : -1]
            count, room = count - burst, room - burst
            yield from drawn

    def _clear(self) -> None:
        """A masked attention would spread a NaN even from a row that it hides."""
        self.forget()
        for cache in self._caches:
            for table in cache:
                table.assign(0)

    def _go_to(self, text: list[int]) -> int:
        """Have all but the last token in the caches, and that one as the next input.

        Returns how many tokens may be drawn before the text must be read anew.
        """
        is_long = self._short_length is not None and len(text) > self._short_length
        if is_long != self._is_long:
            self.forget()
        self._is_long = is_long
        self._length.assign(np.int32(len(text)))
        *earlier, last = text
        pairs = enumerate(zip(earlier, self._cached, strict=False))
        same = next((at for at, (a, b) in pairs if a != b), min(len(earlier), len(self._cached)))
        self._cached, start = earlier[:same], same
        with no_grad():
            while size := self._chunk_size(len(earlier) - start):
                # Padding writes rows that no query sees before a real token has overwritten them.
                ids = np.array([(earlier[start : start + size] + [0] * size)[:size]], np.int32)
                self._chunk_reader(start, size)(ids, np.array(start, np.int32))
                start = min(start + size, len(earlier))
            self._start.assign(np.int32(start))
            for token in earlier[start:]:
                self.sampler.token.assign(np.int32(token))
                self._read_token()
        self._cached = earlier
        self.sampler.token.assign(np.int32(last))
        short = min(self._short_length or self._context, self._context)
        return (self._context if is_long else short) + 1 - len(text)

    def _chunk_size(self, unread: int) -> int:
        """The tokens to read at once, or 0 if it is better to read them one by one."""
        if self._context <= LONGEST_SLIDING_CONTEXT:
            size = self.rows
        elif self._precision != "f32":
            size = min(max(_power_of_two_above(unread), _CARD_CHUNK), _LONGEST_CHUNK)
        else:
            size = _CARD_CHUNK if current_device().info.kind == "discrete" else _CHUNK
        return size if unread > min(_FEW_TOKENS, size // 4) else 0

    def _chunk_reader(self, first: int, size: int) -> Callable[..., None]:
        has_earlier, masked_rows = True, None
        if self._precision != "f32":
            has_earlier = first > 0
            masked_rows = min(_power_of_two_above(first + size), self.rows) if first else None
        if (has_earlier, masked_rows) not in self._chunk_readers:
            model, caches, length = self._model, self._caches, self._length

            def read_chunk(ids: Tensor, start: Tensor) -> None:
                pasts = [Past(cache, start, has_earlier, masked_rows) for cache in caches]
                model.read(ids, pasts, length.detach())

            reader = compile(read_chunk, precision=self._precision)
            self._chunk_readers[has_earlier, masked_rows] = reader
        return self._chunk_readers[has_earlier, masked_rows]


# The decoder that each model last used, and what it was made for.
_idle: weakref.WeakKeyDictionary[Module, tuple[object, CachedDecoder]] = weakref.WeakKeyDictionary()


@contextmanager
def decoder_for(
    model: Decoder, length: int, vocab_size: int, banned: Sequence[int] = ()
) -> Iterator[CachedDecoder]:
    """One for texts of `length` tokens, which nobody else uses meanwhile."""
    rows = _FEWEST_ROWS
    while rows < length:
        rows *= 4
    rows = model.context if model.context <= LONGEST_SLIDING_CONTEXT else min(rows, model.context)
    # The plans follow any other change of the model by themselves, as all compiled functions do.
    storage = (model.weights, model.lora_rank, len(model.blocks), model.key_heads, model.head_size)
    purpose = (storage, model.context, model.short_length, vocab_size, tuple(banned))
    known, decoder = _idle.pop(model, (None, None))
    if decoder is None or decoder.rows < rows or known != purpose:
        del decoder  # first, to free its memory for the new one
        decoder = CachedDecoder(model, rows, Sampler(vocab_size, banned))
    try:
        yield decoder
    finally:
        _idle[model] = purpose, decoder


def _can_use_cache(model: Module) -> bool:
    """Not if a user's own code has a say in the logits."""
    if type(model) not in (Decoder, GPT, Llama):
        return False
    assert isinstance(model, Decoder)
    blocks_fit = all(
        isinstance(block, Block) and isinstance(block.attention, Attention)
        for block in model.blocks
    )
    return blocks_fit and _is_built_in(model)


def _is_built_in(module: Module, name: str = "") -> bool:
    """Whether it and the layers that it calls are ours. This runs before every text."""
    kind, attributes = type(module), attributes_of(module)
    return (
        kind.__module__.startswith("gradloom.")
        and "forward" not in attributes
        # The cached path leaves out its own dropout layers, and knows of no others.
        and (name == "drop" or not issubclass(kind, Dropout))
        and all(
            _is_built_in(x, key) for key, x in attributes.items() if issubclass(type(x), Module)
        )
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
    assert isinstance(model, Decoder)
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
