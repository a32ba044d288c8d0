"""Chooses the next token on the device, so that only its id comes back."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.nn import Buffer
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, tensor
from gradloom.tensors.ops.maths import exp, isnan, log
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.record import as_tensor, record
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.tensors.tracing.scan import scan

MOST_UNREAD = 32  # tokens that may be drawn before they are read
_LOWEST = -3e38  # a shader need not know infinity
_NO_TOKEN = -1

# A threshold is looked for this far below the largest logit, and found to within 2^-22.
_SEARCHED_RANGE = 1024.0
_CANDIDATES = 16
_ROUNDS = 8


@dataclass(frozen=True)
class Sampling:
    """The steps apply in transformers' order: penalty, temperature, top-k, top-p."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        def require(name: str, kind: type, holds: Callable[[float], bool], what: str) -> None:
            value = getattr(self, name)
            if not isinstance(value, kind) or not holds(value):  # type: ignore[arg-type]
                raise UsageError(f"{name} is {what}, but got {value!r}.")

        require("temperature", numbers.Real, lambda x: 0 <= x < math.inf, "a number from 0 up")
        require("top_p", numbers.Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
        require(
            "repetition_penalty",
            numbers.Real,
            lambda x: 1e-6 <= x <= 1e6,
            "a number from 1e-6 to 1e6, such as 1.2",
        )
        if self.top_k is not None:
            require("top_k", numbers.Integral, lambda x: x >= 1, "a whole number from 1 up")
        if self.seed is not None:
            require("seed", numbers.Integral, lambda x: x >= 0, "a whole number from 0 up")


class Sampler:
    """Whoever runs the model assigns `logits`, calls `draw`, and finds the choice in `token`."""

    def __init__(self, vocab_size: int, banned: Sequence[int] = ()) -> None:
        self.logits = Buffer(np.zeros(vocab_size, np.float32))
        self.token = Buffer(np.int32(0))
        self._banned = tuple(banned)
        self._seen = Buffer(np.zeros(vocab_size, bool))
        self._key = Buffer(np.zeros(2, np.int32))  # a seed, and the number of draws so far
        self._numbers = Buffer(np.zeros(4, np.float32))
        self._recent = Buffer(np.zeros(MOST_UNREAD, np.int32))  # a ring
        self._read_count = 0
        self._plans: dict[tuple[bool, ...], Callable[[], None]] = {}

    def start(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        (size,) = self.logits.shape
        generator = (
            host_generator() if sampling.seed is None else np.random.default_rng(sampling.seed)
        )
        is_random = sampling.temperature > 0
        self._key.assign(np.array([generator.integers(2**31) if is_random else 0, 0], np.int32))
        self._read_count = 0
        top_k = min(sampling.top_k or size, size)
        sharpness = 1 / max(sampling.temperature, 1e-20)
        values = [sharpness, top_k, sampling.top_p, sampling.repetition_penalty]
        self._numbers.assign(np.array(values, np.float32))
        # The numbers are data. Only which steps are needed decides the plan.
        steps = (sampling.repetition_penalty != 1, is_random, top_k < size, sampling.top_p < 1)
        if steps[0]:
            self._seen.assign(np.isin(np.arange(size), prompt))
        if steps not in self._plans:
            state = (self.logits, self.token, self._seen, self._key, self._numbers, self._recent)
            self._plans[steps] = compile(functools.partial(_draw, *state, self._banned, *steps))
        self.draw = self._plans[steps]

    def read(self, count: int) -> list[int]:
        """The `count` tokens that were drawn since the last call."""
        places = np.arange(self._read_count, self._read_count + count) % MOST_UNREAD
        self._read_count += count
        tokens: list[int] = self._recent.numpy()[places].tolist()
        if _NO_TOKEN in tokens:
            raise UsageError(
                "The model's logits are not finite, so no token can be drawn. Its training "
                "probably diverged: train it again with a lower learning rate."
            )
        return tokens


def _draw(
    given: Buffer,
    token: Buffer,
    seen: Buffer,
    key: Buffer,
    numbers: Buffer,
    recent: Buffer,
    banned: Sequence[int],
    has_penalty: bool,
    is_random: bool,
    has_top_k: bool,
    has_top_p: bool,
) -> None:
    logits, ids = as_tensor(given), arange(given.size)
    sharpness, top_k, top_p, penalty = (numbers[at] for at in range(4))
    if has_penalty:
        logits = where(seen, where(logits > 0, logits / penalty, logits * penalty), logits)
    for banned_id in banned:
        logits = where(ids == banned_id, _LOWEST, logits)
    largest = where(isnan(logits), -_LOWEST, logits).max()
    scores = logits
    if is_random:
        is_kept = logits > _LOWEST
        scaled = (logits - largest).clip(min=-1e15) * sharpness
        ranks = (logits - largest).clip(min=-_SEARCHED_RANGE)
        if has_top_k:
            is_kept &= ranks >= _threshold(ranks, is_kept.astype("float32"), top_k)
        if has_top_p:
            weights = where(is_kept, exp(scaled), 0)
            is_kept &= ranks >= _threshold(ranks, weights, top_p * weights.sum())
        # With Gumbel noise added, each score is the largest as often as its softmax says.
        uniform = record(build.random(as_tensor(key)._node, logits.shape))
        scores = where(is_kept, scaled - log(-log(uniform.clip(min=1e-10))), _LOWEST)
    token.assign(scores.argmax())
    reported = where(abs(largest) < -_LOWEST, token, _NO_TOKEN)
    recent.assign(where(arange(MOST_UNREAD) == key[1] % MOST_UNREAD, reported, recent))
    key.assign(key + arange(2))
    if has_penalty:
        seen.assign(seen | (ids == token))


def _threshold(ranks: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """The highest rank at and above which the weights add up to `needed`. It takes no sort."""

    def narrow(lowest: Tensor, spacing: Tensor) -> tuple[Tensor, None]:
        candidates = lowest + spacing * arange(1, _CANDIDATES + 1)
        totals = where(ranks >= candidates[:, None], weights, 0).sum(-1)
        return where((totals >= needed) & (totals > 0), candidates, lowest).max(), None

    spacings = _SEARCHED_RANGE / float(_CANDIDATES) ** np.arange(1, _ROUNDS + 1)
    found: Tensor = scan(narrow, tensor(-_SEARCHED_RANGE), spacings)[0]
    return found
