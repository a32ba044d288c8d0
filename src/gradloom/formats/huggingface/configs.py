"""Turns a config.json into a model's arguments and back, by the table of families."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradloom.errors import DataError
from gradloom.formats import architecture
from gradloom.formats.huggingface.families import FAMILIES, Family, Fields
from gradloom.models import Decoder
from gradloom.models.rotary import SCALINGS

_ORIGINAL = "original_max_position_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")
# A family that does not read one of these keys refuses all but these values.
_ABSENT: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None, {}),
    "pruned_heads": (None, {}),
    "per_layer_config": (None, {}),
    "sliding_window": (None,),
    "layer_types": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "use_bidirectional_attention": (None, False),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
}


class UnsupportedError(DataError):
    """The model is sound, but would need something that gradloom does not compute."""


def _unsupported(key: str, value: object) -> UnsupportedError:
    return UnsupportedError(f"its {key} is {reprlib.repr(value)}")


def text_config(config: Fields) -> Fields:
    """Of a Gemma 3 that also reads pictures, the config of its language model. Else `config`."""
    if config.get("model_type") != "gemma3" or not isinstance(config.get("text_config"), dict):
        return config
    shared = {x: config[x] for x in ("eos_token_id", "quantization_config") if x in config}
    own: Fields = config["text_config"] | shared
    return own | {"model_type": "gemma3_text", "architectures": None}


def read_config(config: Mapping[str, Any]) -> tuple[Family, Fields]:
    """The family, and the arguments that build the model."""
    family = next((x for x in FAMILIES if x.model_type == config.get("model_type")), None)
    if family is None:
        raise _unsupported("model_type", config.get("model_type"))
    if config.get("architectures") not in (None, [], [family.architecture]):
        raise _unsupported("architectures", config["architectures"])
    config = _with_flat_rotary_keys(config)
    read = {*family.accepted, *(key for key, _ in family.arguments.values())}
    for key, allowed in (_ABSENT | family.fixed).items():
        if key in config and key not in read and config[key] not in allowed:
            raise _unsupported(key, config[key])
    arguments = {ours: config.get(*theirs) for ours, theirs in family.arguments.items()}
    # Sizes that make no sense are refused here, by name, before anything is derived from them.
    empty_model(family, {name: x for name, x in arguments.items() if name != "rotary_scaling"})
    types = config.get("layer_types") or []
    if not isinstance(types, list) or any(x not in _LAYER_TYPES for x in types):
        raise _unsupported("layer_types", types)
    try:
        arguments |= family.derived(config, arguments)
    except (TypeError, LookupError, ArithmeticError) as error:
        raise DataError(f"its config.json has a setting that makes no sense ({error})") from None
    return family, arguments | ({"family": family.model_type} if family.kind is Decoder else {})


def empty_model(family: Family, arguments: Fields) -> Decoder:
    """A model whose weights have shapes, but no values."""
    model = architecture.build({"type": family.kind.__name__, "arguments": arguments})
    assert isinstance(model, Decoder)
    return model


def _with_flat_rotary_keys(config: Mapping[str, Any]) -> Fields:
    """Version 5 of transformers gathered the rotary settings in rope_parameters. This undoes it."""
    flat = dict(config)
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if isinstance(given, dict) and not given.keys().isdisjoint(_LAYER_TYPES):
        local = given.get("sliding_attention") or {}
        is_plain = isinstance(local, dict) and local.keys() <= {"rope_type", "rope_theta"}
        if not is_plain or local.get("rope_type", "default") != "default":
            raise _unsupported(f"{key}'s sliding_attention", local)
        if "rope_theta" in local:
            flat["rope_local_base_freq"] = local["rope_theta"]
            if config["model_type"] != "gemma3_text":
                raise _unsupported(key, given)
        given = given.get("full_attention") or {}
    if not isinstance(given, dict):
        raise _unsupported(key, given)
    scaling = {name: value for name, value in given.items() if value is not None}
    flat |= {x: scaling.pop(x) for x in ("rope_theta", "partial_rotary_factor") if x in scaling}
    name = scaling.pop("rope_type", scaling.pop("type", "default"))
    original = config.get(_ORIGINAL)
    if config["model_type"] == "phi3":  # whose first releases had other names for LongRoPE
        name, original = "longrope" if name in ("su", "yarn") else name, original or 4096
    if name == "default":
        if "factor" in scaling:
            raise _unsupported(key, given)
        return flat | {"rope_scaling": None}
    if not isinstance(name, str) or name not in SCALINGS:
        raise _unsupported(f"{key}'s type", name)
    _, required, optional = SCALINGS[name]
    if _ORIGINAL in required:
        scaling[_ORIGINAL] = original or scaling.get(
            _ORIGINAL, config.get("max_position_embeddings")
        )
    else:
        scaling.pop(_ORIGINAL, None)
    for unknown in scaling.keys() - required - optional:
        raise _unsupported(f"{key}'s {unknown}", scaling[unknown])
    return flat | {"rope_scaling": {"rope_type": name, **scaling}}


def write_config(family: Family, model: Decoder) -> Fields:
    """In the keys of transformers 4, which version 5 reads too."""
    config: Fields = {"model_type": family.model_type, "architectures": [family.architecture]}
    config |= {key: getattr(model, ours) for ours, (key, _) in family.arguments.items()}
    config |= {key: allowed[0] for key, allowed in family.fixed.items()}
    if "rope_local_base_freq" in config:
        config["rope_local_base_freq"] = model.window_rotary_base or model.rotary_base
    return config | family.written(model)


def family_of(model: Decoder) -> Family | None:
    """The family that the model came from, or else the first whose config can describe it."""
    for family in sorted(FAMILIES, key=lambda family: family.model_type != model.family):
        try:
            described = empty_model(*read_config(write_config(family, model)))
        except DataError:
            continue
        if _computation(described) == _computation(model):
            return family
    return None


def _computation(model: Decoder) -> list[Any]:
    """All that decides a model's logits, besides its weights."""
    names = ["key_heads", "head_size", "qk_norm", "positions", "activation", "gated", "norm"]
    names += ["output_norms", "biases", "embedding_scale", "logit_cap", "rotaries"]
    windows = map(model.window_of, range(model.layers))
    return [*(getattr(model, name) for name in names), np.float32(model.score_scale), *windows]
