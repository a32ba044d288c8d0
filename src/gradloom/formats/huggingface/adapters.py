"""Adapters alone, as the folder of the PEFT library: `gl.export_peft`, and reading one.

PEFT has an adapter for each of transformers' matrices, which are not ours: we stack query, key and
value, and Phi stacks the MLP's gate with its hidden layer. The adapters of stacked matrices are one
adapter of the summed rank, whose `down` is theirs stacked and whose `up` is block diagonal.
"""

import json
import math
import re
import reprlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.formats.huggingface.configs import UnsupportedError, family_of
from gradloom.formats.huggingface.families import Family, Fields, LayerMapping
from gradloom.formats.huggingface.reading import (
    FORMAT_OF_TYPE,
    base_of,
    explained,
    has_weights,
    read_published,
    shapes,
)
from gradloom.formats.huggingface.sources import ADAPTER_CONFIG, Folder, is_hub_name, is_published
from gradloom.formats.huggingface.writing import HUGGING_FACE_EXPORT, as_built
from gradloom.formats.paths import PathLike, as_path
from gradloom.formats.tensor_file import Promised, Stored, tensors_in, write_tensors
from gradloom.models import Decoder, matrices
from gradloom.models.language_model import lora
from gradloom.outputs import FolderKind, writing

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ENDINGS = (".lora_A.weight", ".lora_B.weight")
# The settings that would change the logits, each with the values that do not.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none", None),
    # The other ways of starting, such as PiSSA, change the base's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_UNSET = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "arrow_config",
    "modules_to_save",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
_SUPPORTED = "It reads plain LoRA adapters on the matrices of a decoder's blocks"
_REMEDY = "Download it again, or save it with PEFT's save_pretrained"
_LITERAL_NAME = re.compile(r"\^?(?:\w|\\?\.)+")

PEFT_EXPORT = FolderKind(
    name="PEFT folder",
    # transformers would apply the adapters to any model that lay beside them.
    members=HUGGING_FACE_EXPORT.members,
    index=ADAPTER_CONFIG,
    resembles=lambda file: file.name in (ADAPTER_CONFIG, _WEIGHTS),
)


class _Factors(NamedTuple):
    """An adapter adds `up @ down`, times its scale, to a matrix."""

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank]


def _stacked(adapters: Sequence[_Factors]) -> _Factors:
    """One adapter for the matrices of `adapters`, stacked. Equal `down`s stay shared."""
    downs = {x.down.tobytes(): x.down for x in adapters}
    ups = [
        [x.up if key == x.down.tobytes() else _zeros(len(x.up), len(d)) for key, d in downs.items()]
        for x in adapters
    ]
    return _Factors(np.concatenate([*downs.values()]), np.block(ups))


def _zeros(*shape: int) -> Array:
    return np.zeros(shape, np.float32)


def _adapted_parts(family: Family, model: Decoder) -> Iterator[tuple[LayerMapping, Fields]]:
    """The matrices of the blocks, each with the shapes [outputs, inputs] of theirs by name."""
    layers = dict(model.named_modules())
    for part in family.parts(model):
        found = shapes(part._replace(is_transposed=False), layers)
        theirs = {name: found[f"{name}.weight"] for name in part.theirs}
        if part.ours[0].startswith("blocks.") and all(len(x) == 2 for x in theirs.values()):
            yield part, theirs


def export_peft(
    model: nn.Module, folder: PathLike, *, base: PathLike | None = None, force: bool = False
) -> None:
    """Write the model's adapters for `PeftModel.from_pretrained`.

    `base` is the hub name or the folder of the model under them; by default, the one it was loaded
    from. `folder` is new, empty or an unchanged earlier export, unless `force` is given.
    """
    decoder, target = as_built(model, "a PEFT folder"), as_path(folder)
    if decoder.lora_rank is None or decoder.lora_alpha is None:
        raise UsageError(
            "The model has no adapters. Train some with --lora or gl.lora, or export all its "
            "weights to a Hugging Face folder."
        )
    if (family := family_of(decoder)) is None:
        raise UsageError(
            "No model type of transformers that gradloom knows has this Decoder's combination of "
            "settings, so PEFT has no model to put its adapters on. Keep it in a model file."
        )
    layers: dict[str, Any] = dict(decoder.named_modules())
    tensors, ranks = {}, {}
    for part, theirs in _adapted_parts(family, decoder):
        own = [_Factors(layers[x].down.numpy(), layers[x].up.numpy()) for x in part.ours]
        down, up = _stacked(own)
        cuts = np.cumsum([outputs for outputs, _ in theirs.values()])[:-1]
        for name, rows in zip(theirs, np.split(up, cuts), strict=True):
            key = f"{_PREFIX}{family.names.prefix}{name}"
            for ending, values in zip(_ENDINGS, (down, rows), strict=True):
                tensors[key + ending] = Promised("F32", values.shape, values.copy)
            ranks[name.rpartition(".")[2]] = len(down)
    rank, alpha = decoder.lora_rank, decoder.lora_alpha
    wider = {name: own_rank for name, own_rank in ranks.items() if own_rank != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_naming_base(decoder, base),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": list(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {name: alpha * own_rank / rank for name, own_rank in wider.items()},
        "fan_in_fan_out": family.names.transposes,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    with writing(target, PEFT_EXPORT, force=force) as temporary:
        write_tensors(temporary / _WEIGHTS, tensors, {"format": "pt"})
        (temporary / ADAPTER_CONFIG).write_bytes(json.dumps(config, indent=2).encode())


def _naming_base(model: Decoder, given: PathLike | None) -> Fields:
    name = base_of(model) if given is None else as_path(given).as_posix()
    if name is None:
        warnings.warn(
            "The adapters' folder names no base model, because the weights under them are not "
            "those of a hub name or a folder. Give one with base= or --base.",
            stacklevel=3,
        )
    if name is not None and "@" in name and is_hub_name(name):
        repository, _, revision = name.partition("@")
        return {"base_model_name_or_path": repository, "revision": revision}
    return {"base_model_name_or_path": name}


def read_adapted(path: Path, base: Path | None, weights: str | None) -> Decoder:
    """The model that the folder names, or `base`, with the folder's adapters."""
    folder = Folder(path)
    with explained(path, _SUPPORTED, _REMEDY):
        config = folder.json(ADAPTER_CONFIG)
        for key, allowed in _PLAIN.items():
            if config.get(key) not in allowed:
                raise UnsupportedError(f"its {key} is {reprlib.repr(config.get(key))}")
        for key in filter(config.get, _UNSET):
            raise UnsupportedError(f"its {key} is {reprlib.repr(config[key])}")
        if (file := folder.find(_WEIGHTS)) is None:
            raise DataError(
                f"it has no {_WEIGHTS} (an adapter_model.bin can run code, and is never opened)"
            )
        tensors = tensors_in(file)
    named = config.get("base_model_name_or_path")
    if isinstance(named, str) and config.get("revision") and is_hub_name(named):
        named = f"{named}@{config['revision']}"
    if base is None and has_weights(folder):  # as transformers reads such a folder
        base = path
    if base is None and not (isinstance(named, str) and "\0" not in named and is_published(named)):
        raise DataError(
            f"The adapters in {path} are for the model {reprlib.repr(named)}, which is no hub name "
            "or folder here. Name their model with gl.load(base=) or gradloom convert --base."
        )
    model = read_published(base or Path(str(named)), weights)
    with explained(path, _SUPPORTED, f"Check that {base or named} is the model of these adapters"):
        _attach(model, config, tensors)
    return model


def _attach(model: Decoder, config: Fields, stored: dict[str, Stored]) -> None:
    family = family_of(model)
    assert family is not None  # it was read as one
    tensors = {_short_name(name, family): x for name, x in stored.items()}
    usual_scale = _scale(config, "", _positive("r", config.get("r")))
    found: dict[str, _Factors] = {}
    for part, theirs in _adapted_parts(family, model):
        adapters = []
        for name, shape in theirs.items():
            down, up = _read_factors(tensors, name, shape)
            scale = _scale(config, family.names.prefix + name, max(len(down), 1))
            adapters.append(_Factors(down, up * np.float32(scale / usual_scale)))
        down, up = _stacked(adapters)
        for name, rows in zip(part.ours, np.split(up, len(part.ours)), strict=True):
            # Of Phi's stacked adapter, each of our two layers may use only a part.
            is_used = rows.any(0) if len(part.ours) > 1 and rows.any() else slice(None)
            found[name] = _compact(_Factors(down[is_used], rows[:, is_used]))
    for name in tensors:
        raise UnsupportedError(f"it has the tensor {reprlib.repr(name)}")
    if not (rank := max(len(x.down) for x in found.values())):
        raise DataError("it has no adapters")
    if rank > model.width:
        raise UnsupportedError(f"its rank, {rank}, is above the model's width")
    lora(model, rank, usual_scale * rank)
    layers = dict(model.named_modules())
    for name, (down, up) in found.items():
        # The rest of the rank stays as a new adapter starts, so that training can use it.
        layer = layers[name]
        assert isinstance(layer, matrices.Adapted)
        layer.down = nn.Parameter(np.concatenate([down, layer.down.numpy()[len(down) :]]))
        layer.up = nn.Parameter(np.pad(up, ((0, 0), (0, rank - len(down)))))


def _short_name(name: str, family: Family) -> str:
    """As `Family.parts` has it. A Gemma 3 that reads pictures nests its language model."""
    name = name.removeprefix(_PREFIX).replace("language_model.", "")
    return name.removeprefix(family.names.prefix)


def _read_factors(tensors: dict[str, Stored], name: str, shape: tuple[int, int]) -> _Factors:
    """Takes them out of `tensors`. A matrix without an adapter gets one of rank 0."""
    outputs, inputs = shape
    down, up = (tensors.pop(name + ending, None) for ending in _ENDINGS)
    if down is None and up is None:
        return _Factors(_zeros(0, inputs), _zeros(outputs, 0))
    if down is None or up is None:
        raise DataError(f"its adapter of {name} has only one of its two matrices")
    rank = down.shape[:1]
    if (down.shape, up.shape) != ((*rank, inputs), (outputs, *rank)):
        raise DataError(
            f"its adapter of {name} has the shapes {down.shape} and {up.shape}, but the model's "
            f"matrix has {shape}"
        )
    for type in {down.type, up.type} - FORMAT_OF_TYPE.keys():
        raise UnsupportedError(f"its adapter of {name} has the type {type}")
    return _Factors(down.read().astype(np.float32), up.read().astype(np.float32))


def _compact(adapter: _Factors) -> _Factors:
    """The same product, with a rank of at most the number of inputs."""
    rank, inputs = adapter.down.shape
    if rank <= inputs:
        return adapter
    return _Factors(np.eye(inputs, dtype=np.float32), adapter.up @ adapter.down)


def _scale(config: Fields, name: str, rank: float) -> float:
    alpha, patterns = config.get("lora_alpha", 8), config.get("alpha_pattern") or {}
    # PEFT takes regular expressions here. A stranger's could take any time to match.
    if not isinstance(patterns, dict) or not all(map(_LITERAL_NAME.fullmatch, patterns)):
        raise UnsupportedError(f"its alpha_pattern is {reprlib.repr(patterns)}")
    for pattern, own in patterns.items():
        literal = pattern.replace("\\", "")
        if f"^{name}" == literal or f".{name}".endswith(f".{literal}"):
            alpha = own
            break
    return _positive("lora_alpha", alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _positive(key: str, value: object) -> float:
    if not isinstance(value, int | float) or not 1e-9 < value < 1e9:
        raise DataError(f"its {key} is {reprlib.repr(value)}, which is no positive number")
    return float(value)
