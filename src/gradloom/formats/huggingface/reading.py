"""Builds a model from a published one's files. None of them is trusted, and none is code."""

import reprlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from gradloom import nn
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, printable
from gradloom.formats import architecture
from gradloom.formats.huggingface.families import (
    HEAD,
    Family,
    LayerMapping,
    UnsupportedError,
    read_config,
)
from gradloom.formats.huggingface.sources import CONFIG, Folder, Hub, is_hub_name
from gradloom.formats.huggingface.tokenizer_files import read_tokenizer
from gradloom.formats.pretrained import DownloadError
from gradloom.formats.tensor_file import Stored, tensors_in
from gradloom.models import matrices
from gradloom.models.language_model import LanguageModel

WEIGHTS = "model.safetensors"
FORMAT_OF_TYPE = {"F32": "f32", "BF16": "bf16", "F16": "f16"}
_INDEX = "model.safetensors.index.json"


def read_published(path: Path, weights: str | None) -> LanguageModel:
    """The model in a folder or under a hub name. By default its matrices keep their format."""
    start = f"Cannot load {path.as_posix()}"
    try:
        return _read(Hub(path.as_posix()) if is_hub_name(path) else Folder(path), weights)
    except DownloadError:
        raise
    except UnsupportedError as error:
        raise DataError(
            f"{start}: {error}, which gradloom does not implement. It runs GPT-2 and Llama models "
            "with plain rotary positions, from safetensors in f32, f16 or bf16."
        ) from None
    except (DataError, safetensors.SafetensorError) as error:
        raise DataError(
            f"{start}: {printable(error).rstrip('.')}. Download it again, or save it with "
            "transformers' save_pretrained, and its tokenizer too."
        ) from None


def _read(folder: Folder, weights: str | None) -> LanguageModel:
    config = folder.json(CONFIG)
    family, arguments = read_config(config)
    _empty(family, arguments)  # a config that makes no sense is refused before any download
    tokenizer = read_tokenizer(folder, config)
    tensors = {
        name.removeprefix(family.prefix): stored
        for name, stored in _tensors(folder).items()
        if not name.endswith(family.leftovers)
    }
    for name, stored in tensors.items():
        if stored.type not in FORMAT_OF_TYPE:
            raise UnsupportedError(f"its tensor {reprlib.repr(name)} has the type {stored.type}")
    if arguments["tied"]:
        arguments["tied"] = _keep_one_if_equal(tensors)
    types = {stored.type for stored in tensors.values() if len(stored.shape) == 2}
    own_format = FORMAT_OF_TYPE[types.pop()] if len(types) == 1 else "f32"
    model = _empty(family, arguments | {"weights": weights or own_format})

    layers = dict(model.named_modules())
    parts = [*family.parts(model), *([] if model.tied else [HEAD])]
    _require_fit(tensors, {n: x for part in parts for n, x in shapes(part, layers).items()})
    # The largest come first: reading one briefly takes twice its size.
    for part in sorted(parts, key=lambda part: part.ours not in ("token_embedding", "head")):
        _fill(layers[part.ours], part, tensors)
    if model.tied:
        matrices.tie(model.head, model.token_embedding)
    model.preprocessing = tokenizer
    return model


def _empty(family: Family, arguments: dict[str, Any]) -> LanguageModel:
    model = architecture.build({"type": family.kind.__name__, "arguments": arguments})
    assert isinstance(model, LanguageModel)
    return model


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


def _keep_one_if_equal(tensors: dict[str, Stored]) -> bool:
    """Whether the head is the embedding. A file may hold it under either name, or under both."""
    head = tensors.get("lm_head.weight")
    name = next((x for x in ("wte.weight", "embed_tokens.weight") if x in tensors), None)
    if head is None:
        return True
    if name is None:
        name = "wte.weight" if "wpe.weight" in tensors else "embed_tokens.weight"
    elif not np.array_equal(head.read(), tensors[name].read()):
        return False
    tensors[name] = tensors.pop("lm_head.weight")
    return True


def shapes(part: LayerMapping, layers: dict[str, nn.Module]) -> dict[str, Shape]:
    """Of each of their tensors for this part."""
    layer: Any = layers[part.ours]
    is_norm = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
    all_rows, *rest = layer.weight.shape if is_norm else matrices.shape_of(layer)
    found = {}
    for name, rows in part.theirs.items():
        shape = (rows or all_rows, *rest)
        found[f"{name}.weight"] = shape[::-1] if part.is_transposed else shape
        if bias_of(layer) is not None:
            found[f"{name}.bias"] = shape[:1]
    return found


def bias_of(layer: nn.Module) -> nn.Parameter | None:
    return getattr(layer.base if isinstance(layer, matrices.Adapted) else layer, "bias", None)


def _require_fit(tensors: dict[str, Stored], expected: dict[str, Shape]) -> None:
    for name, shape in expected.items():
        if name not in tensors:
            raise DataError(f"it lacks the tensor {name}")
        if tensors[name].shape != shape:
            raise DataError(
                f"its tensor {name} has shape {tensors[name].shape}, but its {CONFIG} says {shape}"
            )
    for name in tensors.keys() - expected.keys():
        raise UnsupportedError(f"it has the tensor {reprlib.repr(name)}")


def _fill(layer: nn.Module, part: LayerMapping, tensors: dict[str, Stored]) -> None:
    def joined(suffix: str) -> Array:
        arrays = [tensors[f"{name}.{suffix}"].read() for name in part.theirs]
        if len({array.dtype for array in arrays}) > 1:
            return np.concatenate([array.astype(np.float32) for array in arrays])
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    weight = joined("weight")
    matrices.fill(layer, np.ascontiguousarray(weight.T) if part.is_transposed else weight)
    if bias_of(layer) is not None:
        vars(layer)["bias"] = nn.Parameter(joined("bias"))
