"""Builds a decoder from a GGUF file. The file is not trusted, and holds no code."""

import math
import reprlib
from pathlib import Path

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.formats.gguf.architectures import ARCHITECTURES, Architecture
from gradloom.formats.gguf.blocks import FLOAT_FORMATS, fill_packed, floats
from gradloom.formats.gguf.container import Stored, read_header, setting
from gradloom.formats.gguf.settings import FACTORS, LARGEST_HEAD, read_arguments
from gradloom.formats.gguf.vocabulary import read_tokenizer
from gradloom.formats.huggingface.configs import UnsupportedError, empty_model
from gradloom.formats.huggingface.families import LayerMapping
from gradloom.formats.huggingface.reading import bias_of, explained, require_fit, shapes
from gradloom.formats.untrusted import require_within
from gradloom.models import Decoder, matrices
from gradloom.models.importance import Importance

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def read_gguf(path: Path, weights: str | None) -> Decoder:
    """By default the matrices get the smallest of our formats that holds the file's well."""
    names = ", ".join(x.name for x in ARCHITECTURES)
    with explained(path, f"It runs GGUF files of the architectures {names}", "Download it again"):
        return _read(path, weights)


def _read(path: Path, weights: str | None) -> Decoder:
    settings, tensors = read_header(path)
    if (kind := setting(settings, "general.type", str, "model")) != "model":
        raise UnsupportedError(f"its type is {reprlib.repr(kind)}")
    name = setting(settings, "general.architecture", str)
    architecture = next((x for x in ARCHITECTURES if x.name == name), None)
    if architecture is None:
        raise UnsupportedError(f"its architecture is {reprlib.repr(name)}")
    prefix = f"{name}."
    own = {key.removeprefix(prefix): x for key, x in settings.items() if key.startswith(prefix)}
    own = {key: value for key, value in own.items() if key not in FACTORS}
    own |= {key: _factors(tensors.pop(key)) for key in FACTORS if key in tensors}
    arguments = read_arguments(architecture, own, tensors)
    if _EMBEDDING not in tensors:
        raise DataError(f"it lacks the tensor {_EMBEDDING}")
    arguments["vocab_size"] = tensors[_EMBEDDING].shape[0]
    model = empty_model(architecture.family, arguments | {"weights": weights or _format(tensors)})

    layers = dict(model.named_modules())
    parts = list(architecture.parts(model))
    expected = {name: shape for part in parts for name, shape in shapes(part, layers).items()}
    require_fit({name: x.shape for name, x in tensors.items()}, expected, "its settings say")
    tokenizer = read_tokenizer(settings)
    if tokenizer is not None and tokenizer.vocab_size > model.vocab_size:
        raise DataError(f"it has {tokenizer.vocab_size} tokens, but {model.vocab_size} embeddings")
    importance = Importance(model)
    for part in parts:
        _fill(architecture, model, [layers[name] for name in part.ours], part, tensors, importance)
    if model.tied:
        matrices.tie(model.head, model.token_embedding)
    model.preprocessing = tokenizer
    return model


def _factors(stored: Stored) -> Array:
    require_within("its number of rotary factors", math.prod(stored.shape), LARGEST_HEAD)
    return floats(stored.read(), stored.type).astype(np.float64).ravel()


def _format(tensors: dict[str, Stored]) -> str:
    """In "q4" the head has 8 bits. GPT-2's positions are float32 in every format."""
    head = _HEAD if _HEAD in tensors else _EMBEDDING
    types = {name: x.type for name, x in tensors.items() if len(x.shape) == 2}
    types.pop("position_embd.weight", None)
    if set(types.values()) <= FLOAT_FORMATS.keys():
        formats = {FLOAT_FORMATS[type] for type in types.values()}
        return formats.pop() if len(formats) == 1 else "f32"
    return "q4" if all(x == "Q4_0" for name, x in types.items() if name != head) else "q8"


def _fill(
    architecture: Architecture,
    model: Decoder,
    layers: list[nn.Module],
    part: LayerMapping,
    tensors: dict[str, Stored],
    importance: Importance,
) -> None:
    """Either the layers are stacked in one tensor, or the tensors in one layer."""

    def in_our_order(name: str, rows: Array) -> Array:
        order = architecture.row_order(model, name, len(rows))
        return rows if order is None else rows[np.argsort(order)]

    def joined(suffix: str) -> list[Array]:
        found = {name: tensors[f"{name}.{suffix}"] for name in part.theirs}
        pieces = [
            in_our_order(name, floats(x.read(), x.type).astype(np.float32).reshape(x.shape))
            for name, x in found.items()
        ]
        return np.split(pieces[0] if len(pieces) == 1 else np.concatenate(pieces), len(layers))

    found = {name: tensors[f"{name}.weight"] for name in part.theirs}
    format = layers[0].format if isinstance(layers[0], matrices.Packed) else None
    is_rounded_to_4_bits = format == "q4" and any(x.type != "Q4_0" for x in found.values())
    if format is not None and not is_rounded_to_4_bits:
        pieces = [(in_our_order(name, x.read()), x.type) for name, x in found.items()]
        for number, layer in enumerate(layers):
            assert isinstance(layer, matrices.Packed)
            fill_packed(layer, [(np.split(x, len(layers))[number], type) for x, type in pieces])
    else:
        for layer, values in zip(layers, joined("weight"), strict=True):
            importance.fill(layer, values)
    if bias_of(layers[0]) is not None:
        for layer, values in zip(layers, joined("bias"), strict=True):
            vars(layer)["bias"] = nn.Parameter(values)
