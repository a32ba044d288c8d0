"""A pretrained BERT that turns each text into one vector. It is preprocessing, and never trains."""

import functools
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.creation import tensor
from gradloom.tensors.ops.maths import erf, exp, sqrt
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile

# A text is padded to the first of these lengths that holds it, and is cut at the last. Each length
# has one shape of batch, so little is compiled, and no text's vector depends on the other texts.
LENGTHS = (16, 32, 64, 128, 256)
_TOKENS_IN_BATCH = 512
_MOST_CHARACTERS = 20 * LENGTHS[-1]
_MOST_LAYERS, _MOST_HEADS = 48, 64


class SentenceEncoder:
    """`config` and `arrays` are what a model file stores, so neither is trusted.

    The arrays are float16, with the names and shapes that `_shapes` gives. The sums are float32.
    """

    def __init__(self, config: Any, arrays: Mapping[str, Array]) -> None:
        match config:
            case {
                "layers": int(layers),
                "heads": int(heads),
                "epsilon": float(epsilon),
                "tokenizer": dict(definition),
            } if len(config) == 4:
                pass
            case _:
                raise _unsound(f"its description is {reprlib.repr(config)}")
        if not (0 < layers <= _MOST_LAYERS and 0 < heads <= _MOST_HEADS and 0 < epsilon < 1):
            raise _unsound(f"it has {layers} layers, {heads} heads and an epsilon of {epsilon}")
        _require_fitting(arrays, layers, heads)
        self.config: dict[str, Any] = config
        self.arrays = dict(arrays)
        self.width: int = arrays["words"].shape[1]
        self._tokenizer = SubwordTokenizer(definition)

    def __call__(self, texts: Sequence[str]) -> Array:
        """float32 [texts, width]: the mean over each text's tokens, scaled to length 1."""
        words, positions = self.arrays["words"], self.arrays["positions"]
        most = min(len(positions), LENGTHS[-1])
        tokens = self._tokenizer.encode_marked([text[:_MOST_CHARACTERS] for text in texts], most)
        if any(ids.max(initial=0) >= len(words) or len(ids) > most for ids in tokens):
            raise _unsound("its tokenizer gives tokens that it has no weights for")
        buckets = np.searchsorted(LENGTHS, [len(ids) for ids in tokens])
        weights = {
            name: tensor(array.astype(np.float32))
            for name, array in self.arrays.items()
            if name not in ("words", "positions")
        }
        vectors = np.empty((len(texts), self.width), np.float32)
        for bucket, length in enumerate(LENGTHS):
            members, rows = np.flatnonzero(buckets == bucket), _TOKENS_IN_BATCH // length
            for start in range(0, len(members), rows):
                batch = members[start : start + rows]
                # Only the rows of the word table that these texts use go to the device.
                x = np.zeros((rows, length, self.width), np.float32)
                is_token = np.zeros((rows, length), np.float32)
                for row, ids in enumerate(tokens[at] for at in batch):
                    x[row, : len(ids)] = words[ids].astype(np.float32) + positions[: len(ids)]
                    is_token[row, : len(ids)] = 1
                vectors[batch] = self._pooled(x, is_token, weights)[: len(batch)]
        if not np.isfinite(vectors).all():
            raise _unsound("it gives numbers that are not finite")
        return vectors

    def _pooled(self, embedded: Array, is_token: Array, weights: dict[str, Tensor]) -> Array:
        heads, epsilon = self.config["heads"], self.config["epsilon"]
        with no_grad():
            mask = tensor(is_token)
            x = _compiled(_norm)(tensor(embedded), *_pair(weights, "norm"), epsilon)
            # The weights are arguments, so all the layers share one plan.
            for layer in range(self.config["layers"]):
                own = {part: _pair(weights, f"{layer}.{part}") for part in LAYER_PARTS}
                x = _compiled(_layer)(x, mask, own, heads, epsilon)
            pooled: Array = _compiled(_unit_mean)(x, mask).numpy()
        return pooled


# The parts of a layer, each with a weight and a bias. "qkv" is three projections in one.
LAYER_PARTS = ("qkv", "mix", "norm1", "up", "down", "norm2")


def _shapes(words: int, positions: int, width: int, hidden: int, layers: int) -> dict[str, Shape]:
    own = (3 * width, width), (width, width), (width,), (hidden, width), (width, hidden), (width,)
    parts: dict[str, Shape] = {"norm": (width,)}
    for layer in range(layers):
        parts |= {f"{layer}.{part}": shape for part, shape in zip(LAYER_PARTS, own, strict=True)}
    return {
        "words": (words, width),
        "positions": (positions, width),
        **{f"{name}.weight": shape for name, shape in parts.items()},
        **{f"{name}.bias": shape[:1] for name, shape in parts.items()},
    }


def _require_fitting(arrays: Mapping[str, Array], layers: int, heads: int) -> None:
    shapes = {name: array.shape for name, array in arrays.items()}
    match [shapes.get(name) for name in ("words", "positions", "0.up.weight")]:
        case [(words, width), (positions, _), (hidden, _)] if words * width * positions * hidden:
            wanted = _shapes(words, positions, width, hidden, layers)
        case _:
            raise _unsound("it lacks its weights")
    for name in sorted(wanted.keys() | shapes.keys()):
        if shapes.get(name) != wanted.get(name) or arrays[name].dtype != np.float16:
            raise _unsound(f"its weight {reprlib.repr(name)} is missing or does not fit")
    if width % heads:
        raise _unsound(f"its {heads} heads do not divide its width of {width}")


def _unsound(cause: str) -> DataError:
    return DataError(
        f"The sentence encoder cannot be used: {cause}. Upgrade gradloom, or copy its file again."
    )


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return compile(function, pad=False)


def _pair(weights: dict[str, Tensor], part: str) -> tuple[Tensor, Tensor]:
    return weights[f"{part}.weight"], weights[f"{part}.bias"]


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    output: Tensor = x @ weight.T + bias
    return output


def _norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    x = x - x.mean(-1, keepdims=True)
    output: Tensor = x / sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight + bias
    return output


def _layer(
    x: Tensor, mask: Tensor, parts: dict[str, tuple[Tensor, Tensor]], heads: int, epsilon: float
) -> Tensor:
    """`x` is [rows, length, width], and `mask` is 1 for a token and 0 for padding."""
    rows, length, width = x.shape
    qkv = _linear(x, *parts["qkv"]).reshape(rows, length, 3, heads, width // heads)
    query, key, value = (qkv[:, :, at].swapaxes(1, 2) for at in range(3))
    scores = query @ key.swapaxes(2, 3) / math.sqrt(width // heads)
    scores = scores + (mask[:, None, None] - 1) * 1e30
    shares = exp(scores - scores.max(-1, keepdims=True))
    mixed = (shares @ value / shares.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(x.shape)
    x = _norm(x + _linear(mixed, *parts["mix"]), *parts["norm1"], epsilon)
    hidden = _linear(x, *parts["up"])
    hidden = hidden * (1 + erf(hidden / math.sqrt(2))) / 2  # GELU
    return _norm(x + _linear(hidden, *parts["down"]), *parts["norm2"], epsilon)


def _unit_mean(x: Tensor, mask: Tensor) -> Tensor:
    sums = (x * mask[..., None]).sum(1)
    output: Tensor = sums / sqrt((sums * sums).sum(-1, keepdims=True) + 1e-12)
    return output
