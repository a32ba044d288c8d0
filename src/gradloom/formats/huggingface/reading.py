"""Builds a model from a published one's files. None of them is trusted, and none is code."""

import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from gradloom import nn
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, printable
from gradloom.formats.huggingface.configs import (
    UnsupportedError,
    empty_model,
    read_config,
    text_config,
)
from gradloom.formats.huggingface.families import FAMILIES, Family, LayerMapping
from gradloom.formats.huggingface.sources import CONFIG, Folder, Hub, is_hub_name
from gradloom.formats.huggingface.tokenizer_files import read_tokenizer
from gradloom.formats.pretrained import DownloadError
from gradloom.formats.tensor_file import Stored, tensors_in
from gradloom.models import Decoder, matrices
from gradloom.models.importance import Importance

WEIGHTS = "model.safetensors"
FORMAT_OF_TYPE = {"F32": "f32", "BF16": "bf16", "F16": "f16"}
_INDEX = "model.safetensors.index.json"
# In a Gemma 3 that also reads pictures, the parts that text does not pass through.
_VISION = ("vision_tower.", "multi_modal_projector.")


def read_published(path: Path, weights: str | None) -> Decoder:
    """The model in a folder or under a hub name. By default its matrices keep their format."""
    types = ", ".join(x.model_type for x in FAMILIES)
    supported = f"It runs the model types {types}, from safetensors in f32, f16 or bf16"
    remedy = (
        "Download it again, or save it with transformers' save_pretrained, and its tokenizer too"
    )
    with explained(path, supported, remedy):
        folder = Hub(path.as_posix()) if is_hub_name(path) else Folder(path)
        model = _read(folder, weights)
    if isinstance(folder, Hub):
        folder.warn_of_assumptions()
    model.metadata = {"base_model": {"name": path.as_posix(), "digest": _digest(model)}}
    return model


@contextmanager
def explained(path: Path, supported: str, remedy: str) -> Iterator[None]:
    """Makes whole messages of errors that give only a cause, such as "it is cut short"."""
    start = f"Cannot load {path.as_posix()}"
    try:
        yield
    except DownloadError:
        raise
    except UnsupportedError as error:
        raise DataError(
            f"{start}: {error}, which gradloom does not implement. {supported}."
        ) from None
    except (DataError, safetensors.SafetensorError) as error:
        raise DataError(f"{start}: {printable(error).rstrip('.')}. {remedy}.") from None


def base_of(model: Decoder) -> str | None:
    """The hub name or folder that the model was read from, unless its weights have been trained."""
    match model.metadata:
        case {"base_model": {"name": str(name), "digest": digest}} if digest == _digest(model):
            return name
    return None


def _digest(model: Decoder) -> int:
    """Of the last norm's weights, which adapters and other formats keep, and training changes."""
    return zlib.crc32(b"".join(x.numpy().tobytes() for x in model.final_norm.parameters()))


def _read(folder: Folder, weights: str | None) -> Decoder:
    whole = folder.json(CONFIG)
    config = text_config(whole)
    family, arguments = read_config(config)
    empty_model(family, arguments)  # a config that makes no sense is refused before any download
    tokenizer = read_tokenizer(folder, config)
    stored_tensors = _tensors(folder)
    if config is not whole:
        stored_tensors = {
            name.replace("language_model.", ""): stored
            for name, stored in stored_tensors.items()
            if not name.removeprefix("model.").startswith(_VISION)
        }
    tensors = {
        name.removeprefix(family.names.prefix): stored
        for name, stored in stored_tensors.items()
        if not name.endswith(family.names.leftovers)
    }
    for name, stored in tensors.items():
        if stored.type not in FORMAT_OF_TYPE:
            raise UnsupportedError(f"its tensor {reprlib.repr(name)} has the type {stored.type}")
    if arguments["tied"]:
        arguments["tied"] = _keep_one_if_equal(tensors, family)
    types = {stored.type for stored in tensors.values() if len(stored.shape) == 2}
    own_format = FORMAT_OF_TYPE[types.pop()] if len(types) == 1 else "f32"
    model = empty_model(family, arguments | {"weights": weights or own_format})

    layers = dict(model.named_modules())
    parts = list(family.parts(model))
    expected = {name: shape for part in parts for name, shape in shapes(part, layers).items()}
    require_fit({name: x.shape for name, x in tensors.items()}, expected, f"its {CONFIG} says")
    importance = Importance(model)
    # The largest come first: reading one briefly takes twice its size.
    for part in sorted(parts, key=lambda part: part.ours[0] not in ("token_embedding", "head")):
        _fill([layers[name] for name in part.ours], part, tensors, family.norm_offset, importance)
    if model.tied:
        matrices.tie(model.head, model.token_embedding)
    model.preprocessing = tokenizer
    return model


def has_weights(folder: Folder) -> bool:
    return any(folder.find(name) for name in (WEIGHTS, _INDEX))


def _tensors(folder: Folder) -> dict[str, Stored]:
    if (single := folder.find(WEIGHTS)) is not None:
        return tensors_in(single)
    places = folder.json(_INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise DataError(
            f"it has neither {WEIGHTS} nor an index of shards (a pytorch_model.bin can run code, "
            "and is never opened)"
        )
    tensors: dict[str, Stored] = {}
    for name in dict.fromkeys(map(str, places.values())):
        if (shard := folder.find(name)) is None:
            raise DataError(f"its shard {name} is missing")
        tensors |= {key: x for key, x in tensors_in(shard).items() if places.get(key) == name}
    return tensors


def _keep_one_if_equal(tensors: dict[str, Stored], family: Family) -> bool:
    """Whether the head is the embedding. A file may hold it under either name, or under both."""
    head, name = tensors.get("lm_head.weight"), f"{family.names.ends['token_embedding']}.weight"
    if head is None:
        return True
    if name in tensors and not np.array_equal(head.read(), tensors[name].read()):
        return False
    tensors[name] = tensors.pop("lm_head.weight")
    return True


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.LayerNorm | nn.RMSNorm)


def shapes(part: LayerMapping, layers: dict[str, nn.Module]) -> dict[str, Shape]:
    """Of each of their tensors for this part."""
    layer: Any = layers[part.ours[0]]  # layers that are stacked have equal shapes
    own_rows, *rest = layer.weight.shape if is_norm(layer) else matrices.shape_of(layer)
    found = {}
    for name, rows in part.theirs.items():
        shape = (rows or own_rows * len(part.ours), *rest)
        found[f"{name}.weight"] = shape[::-1] if part.is_transposed else shape
        if bias_of(layer) is not None:
            found[f"{name}.bias"] = shape[:1]
    return found


def bias_of(layer: nn.Module) -> nn.Parameter | None:
    return getattr(layer.base if isinstance(layer, matrices.Adapted) else layer, "bias", None)


def require_fit(found: dict[str, Shape], expected: dict[str, Shape], source_says: str) -> None:
    for name, shape in expected.items():
        if name not in found:
            raise DataError(f"it lacks the tensor {name}")
        if found[name] != shape:
            raise DataError(f"its tensor {name} has shape {found[name]}, but {source_says} {shape}")
    for name in found.keys() - expected.keys():
        raise UnsupportedError(f"it has the tensor {reprlib.repr(name)}")


def _fill(
    layers: list[nn.Module],
    part: LayerMapping,
    tensors: dict[str, Stored],
    norm_offset: float,
    importance: Importance,
) -> None:
    def joined(suffix: str) -> Array:
        arrays = [tensors[f"{name}.{suffix}"].read() for name in part.theirs]
        if len({array.dtype for array in arrays}) > 1:
            return np.concatenate([array.astype(np.float32) for array in arrays])
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    weight = joined("weight")
    if norm_offset and is_norm(layers[0]):
        weight = weight.astype(np.float32) + norm_offset
    weight = np.ascontiguousarray(weight.T) if part.is_transposed else weight
    for layer, rows in zip(layers, np.split(weight, len(layers)), strict=True):
        importance.fill(layer, rows)
    if bias_of(layers[0]) is not None:
        for layer, rows in zip(layers, np.split(joined("bias"), len(layers)), strict=True):
            vars(layer)["bias"] = nn.Parameter(rows)
