"""Turns a GGUF file's settings into a decoder's arguments, and back.

Settings here lack the architecture's name, with which they begin in the file. The few vectors that
scale rotary positions count as settings too, though the file holds them as tensors.
"""

import math
import reprlib
from collections.abc import Collection
from dataclasses import astuple
from typing import Any

import numpy as np

from gradloom.errors import DataError, UsageError
from gradloom.formats.gguf.architectures import ARCHITECTURES, Architecture
from gradloom.formats.gguf.container import Settings, setting
from gradloom.formats.huggingface.configs import UnsupportedError, empty_model
from gradloom.formats.huggingface.families import Fields
from gradloom.formats.untrusted import require_within, whole_number
from gradloom.models import Decoder
from gradloom.models.rotary import Rotary, rotary

FACTORS = _ALL, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
MOST_LAYERS = 512  # as in llama.cpp
LARGEST_HEAD = 4096

_SIZES = {
    "context": "context_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "width": "embedding_length",
    "hidden": "feed_forward_length",
}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
_KEY_HEADS, _CAP = "attention.head_count_kv", "final_logit_softcapping"
_RMS_EPS, _LAYER_EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_TURNED, _BASE, _WINDOW_BASE = "rope.dimension_count", "rope.freq_base", "rope.freq_base_swa"
_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_OLD_FACTOR, _ORIGINAL = "rope.scale_linear", "rope.scaling.original_context_length"
_ORIGINAL_ARGUMENT = "original_max_position_embeddings"
# Any other setting of attention, of rotary positions or of experts is refused.
_CHECKED = ("attention.", "rope.", "expert_", "attn_")
_READ = {*_SIZES.values(), _WINDOW, _PATTERN, _KEY_SIZE, _KEY_HEADS, _RMS_EPS, _LAYER_EPS, _TURNED}
_READ |= {_BASE, _WINDOW_BASE, _TYPE, _FACTOR, _GAIN, _OLD_FACTOR, _ORIGINAL}
_READ |= {"rope.scaling.finetuned"}
_HARMLESS = {"attention.causal": True, "expert_count": 0, "expert_used_count": 0}
_HARMLESS |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
_BIAS_TENSORS = {
    "qkv": "blk.0.attn_q.bias",
    "output": "blk.0.attn_output.bias",
    "mlp": "blk.0.ffn_up.bias",
}


def read_arguments(architecture: Architecture, own: Settings, tensors: Collection[str]) -> Fields:
    """All but the size of the vocabulary and the format of the weights."""
    arguments = {ours: _size(own, key) for ours, key in _SIZES.items()}
    require_within("its number of layers", arguments["layers"], MOST_LAYERS)
    head_size = arguments["width"] // arguments["heads"]
    if architecture.takes_head_size:
        head_size = _size(own, _KEY_SIZE, head_size)
    require_within("the size of its heads", head_size, LARGEST_HEAD)
    harmless = _HARMLESS | {_VALUE_SIZE: head_size}
    for key, value in own.items():
        is_harmless = isinstance(value, int | float) and value == harmless.get(key)
        if key.startswith(_CHECKED) and key not in _READ and not is_harmless:
            raise UnsupportedError(f"its {reprlib.repr(key)} is {reprlib.repr(value)}")
    found: Fields = arguments | {"tied": "output.weight" not in tensors}
    if architecture.name == "gpt2":
        return found | {"eps": setting(own, _LAYER_EPS, float)}
    turned = _size(own, _TURNED, head_size)
    found |= {
        "key_heads": _size(own, _KEY_HEADS, arguments["heads"]),
        "head_size": head_size,
        "eps": setting(own, _RMS_EPS, float),
        "biases": [x for x in architecture.optional_biases if _BIAS_TENSORS[x] in tensors],
        "rotary_base": setting(own, _BASE, float, 10_000.0),
        "rotary_size": None if turned == head_size or architecture.name != "phi3" else turned,
        "rotary_scaling": _read_scaling(architecture, own, arguments["context"]),
    }
    if turned != (found["rotary_size"] or head_size):
        raise UnsupportedError(f"its {_TURNED} is {turned}")
    found |= _read_windows(architecture, own, arguments["layers"])
    if architecture.name == "gemma3":
        found["window_rotary_base"] = setting(own, _WINDOW_BASE, float, 10_000.0)
        found["logit_cap"] = setting(own, _CAP, float, None) or None
    if architecture.family.kind is Decoder:
        found["family"] = architecture.model_type
    return found | architecture.built_in(found)


def _size(own: Settings, key: str, *default: int) -> int:
    return whole_number(f"its {key}", setting(own, key, int, *default))


def _read_windows(architecture: Architecture, own: Settings, layers: int) -> Fields:
    if not (window := setting(own, _WINDOW, int, 0)):
        return {}
    pattern = own.get(_PATTERN)
    if isinstance(pattern, np.ndarray) and len(pattern) == layers:
        whole = np.flatnonzero(pattern == 0).tolist()
    else:
        period = setting(own, _PATTERN, int, architecture.window_period)
        whole = [n for n in range(layers) if period and (n + 1) % period == 0]
    return {"window": window, "global_layers": whole} if len(whole) < layers else {}


def _read_scaling(architecture: Architecture, own: Settings, context: int) -> Fields | None:
    name, gain = setting(own, _TYPE, str, "linear"), setting(own, _GAIN, float, 1.0)
    factor = setting(own, _FACTOR, float, setting(own, _OLD_FACTOR, float, 1.0)) or 1.0
    factor = 1.0 if name == "none" else factor
    original = {_ORIGINAL_ARGUMENT: setting(own, _ORIGINAL, int, 0) or context}
    short, long = own.get(_ALL, own.get(_SHORT)), own.get(_ALL, own.get(_LONG))
    if name not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"its {_TYPE} is {reprlib.repr(name)}")
    if short is not None or long is not None:
        if short is None or long is None or name == "yarn" or not architecture.takes_rotary_factors:
            raise UnsupportedError(f"it has the tensor {next(x for x in FACTORS if x in own)}")
        # LongRoPE is a divisor for each frequency, so it also expresses Llama 3's scaling.
        lists = {"short_factor": (short * factor).tolist(), "long_factor": (long * factor).tolist()}
        return {"rope_type": "longrope", "attention_factor": gain} | lists | original
    if name == "yarn":
        sharpened = {} if gain == 1 else {"attention_factor": gain * _yarn_gain(factor)}
        return {"rope_type": "yarn", "factor": factor} | original | sharpened
    if gain != 1:
        raise UnsupportedError(f"its {_GAIN} is {gain}")
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def describe(model: Decoder) -> tuple[Architecture, Settings, Decoder]:
    """The architecture and settings with which llama.cpp computes what `model` does.

    With them comes the model, without values, that they describe. Its scores may have another
    scale, if it has a norm of the queries whose weights can make up for that.
    """
    tensors = [_BIAS_TENSORS[x] for x in model.biases] + ["output.weight"] * (not model.tied)
    misfits: list[list[str]] = []
    for architecture in sorted(ARCHITECTURES, key=lambda x: x.model_type != model.family):
        own = _written(architecture, model)
        try:
            arguments = read_arguments(architecture, own, tensors) | {"vocab_size": 1}
            described = empty_model(architecture.family, arguments)
        except DataError:
            continue
        if not (differences := _differences(model, described)):
            return architecture, own, described
        misfits.append(differences)
    fewest = min(misfits, key=len) if misfits else ["settings"]
    names = ", ".join(fewest)
    raise UsageError(
        f"No architecture of llama.cpp that gradloom knows has this model's {names}, so it would "
        "give other logits there. Keep it in a model file, or export it to ONNX."
    )


def _written(architecture: Architecture, model: Decoder) -> Settings:
    own: Settings = {key: getattr(model, ours) for ours, key in _SIZES.items()}
    if architecture.name == "gpt2":
        return own | {_LAYER_EPS: float(model.eps)}
    own |= {
        _KEY_HEADS: model.key_heads,
        _KEY_SIZE: model.head_size,
        _VALUE_SIZE: model.head_size,
        _RMS_EPS: float(model.eps),
        _TURNED: model.rotary_size or model.head_size,
        _BASE: float(model.rotary_base),
    }
    slides = np.array([model.window_of(layer) is not None for layer in range(model.layers)])
    if slides.any():
        own[_WINDOW] = model.window
        if architecture.window_period is not None:  # older releases read only a period
            period = int(np.append(slides, False).argmin()) + 1
            if slides.all():
                period = max(period, architecture.window_period)
            own[_PATTERN] = period
            own[_WINDOW_BASE] = float(model.window_rotary_base or model.rotary_base)
        elif not slides.all():
            own[_PATTERN] = slides
    if model.logit_cap is not None:
        own[_CAP] = float(model.logit_cap)
    return own | _written_scaling(architecture, model)


def _written_scaling(architecture: Architecture, model: Decoder) -> Settings:
    if (scaling := model.rotary_scaling) is None:
        return {}
    size, name = model.rotary_size or model.head_size, scaling["rope_type"]
    if name == "linear":
        return {_TYPE: name, _FACTOR: float(scaling["factor"])}
    scaled = rotary(size, model.rotary_base, scaling, model.context)
    original = int(scaling[_ORIGINAL_ARGUMENT])
    if name == "yarn":
        factor = float(scaling.get("factor", model.context / original))
        own = {_TYPE: name, _FACTOR: factor, _ORIGINAL: original}
        gain = scaled.gain / _yarn_gain(factor)
        return own if math.isclose(gain, 1) else own | {_GAIN: gain}
    plain = np.array(rotary(size, model.rotary_base, None, model.context).frequencies)
    short, long = (
        (plain / frequencies).astype(np.float32)
        for frequencies in (scaled.frequencies, scaled.long_frequencies or scaled.frequencies)
    )
    own = {} if scaled.gain == 1 else {_GAIN: float(scaled.gain)}
    if architecture.name == "phi3":
        return own | {_SHORT: short, _LONG: long, _ORIGINAL: original}
    if scaled.long_frequencies is None:
        return own | {_ALL: short}
    return own | {_SHORT: short, _LONG: long, _ORIGINAL: original, _TYPE: "longrope"}


def _differences(model: Decoder, described: Decoder) -> list[str]:
    """The names of the arguments that make the two compute different things."""
    names = ["key_heads", "head_size", "qk_norm", "positions", "activation", "gated", "norm"]
    names += ["output_norms", "biases", "embedding_scale", "logit_cap"]
    found = [x for x in names if not _is_close(getattr(model, x), getattr(described, x))]
    if not model.qk_norm and not _is_close(model.score_scale, described.score_scale):
        found.append("attention_scale")
    layers = range(model.layers)
    if any(model.window_of(layer) != described.window_of(layer) for layer in layers):
        found.append("global_layers")
    if [x is None for x in model.rotaries] != [x is None for x in described.rotaries]:
        found.append("unrotated_layers")
    elif not _is_close(model.rotaries, described.rotaries):
        found.append("rotary positions")
    return found


def _is_close(one: Any, other: Any) -> bool:
    """Equal, but for the rounding of floats to the file's 32 bits."""
    if isinstance(one, Rotary) and isinstance(other, Rotary):
        return _is_close(astuple(one), astuple(other))
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)
