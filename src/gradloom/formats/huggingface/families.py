"""How each family's config.json and tensors correspond to our models, in both directions."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gradloom.errors import DataError
from gradloom.models import GPT, Llama
from gradloom.models.language_model import LanguageModel


class UnsupportedError(DataError):
    """The model is sound, but would need something that gradloom does not compute."""


class LayerMapping(NamedTuple):
    """One of our layers, and the layers of theirs whose rows it holds."""

    ours: str
    theirs: dict[str, int | None]  # with the number of rows; None for all
    is_transposed: bool = False


class Family(NamedTuple):
    model_type: str
    architecture: str
    kind: type[LanguageModel]
    prefix: str  # of all tensors but the head's. Older files lack it
    arguments: dict[str, tuple[str, Any]]  # ours: (their key, its default in transformers)
    fixed: dict[str, tuple[Any, ...]]  # their key: the values that mean what we compute
    leftovers: tuple[str, ...]  # how the names of stored constants end

    def parts(self, model: LanguageModel) -> Iterator[LayerMapping]:
        yield from _llama_parts(model) if isinstance(model, Llama) else _gpt_parts(model)


HEAD = LayerMapping("head", {"lm_head": None})

_GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    GPT,
    "transformer.",
    {
        "vocab_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "layers": ("n_layer", 12),
        "heads": ("n_head", 12),
        "width": ("n_embd", 768),
        "hidden": ("n_inner", None),
        "eps": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", True),
    },
    {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    (".attn.bias", ".attn.masked_bias"),
)
_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    Llama,
    "model.",
    {
        "vocab_size": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "layers": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "width": ("hidden_size", 4096),
        "key_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "hidden": ("intermediate_size", 11008),
        "rotary_base": ("rope_theta", 10000.0),
        "eps": ("rms_norm_eps", 1e-6),
        "tied": ("tie_word_embeddings", False),
    },
    {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
    },
    (".rotary_emb.inv_freq",),
)
FAMILIES = (_GPT2, _LLAMA)

# For every family. None of these is written when a model is exported.
_ABSENT: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None, {}),
    "pruned_heads": (None, {}),
    "sliding_window": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
}


def _gpt_parts(model: LanguageModel) -> Iterator[LayerMapping]:
    yield LayerMapping("token_embedding", {"wte": None})
    yield LayerMapping("position_embedding", {"wpe": None})
    for number in range(len(model.blocks)):
        ours, theirs = f"blocks.{number}", f"h.{number}"
        yield LayerMapping(f"{ours}.attention_norm", {f"{theirs}.ln_1": None})
        yield LayerMapping(f"{ours}.attention.qkv", {f"{theirs}.attn.c_attn": None}, True)
        yield LayerMapping(f"{ours}.attention.output", {f"{theirs}.attn.c_proj": None}, True)
        yield LayerMapping(f"{ours}.mlp_norm", {f"{theirs}.ln_2": None})
        yield LayerMapping(f"{ours}.mlp.hidden", {f"{theirs}.mlp.c_fc": None}, True)
        yield LayerMapping(f"{ours}.mlp.output", {f"{theirs}.mlp.c_proj": None}, True)
    yield LayerMapping("final_norm", {"ln_f": None})


def _llama_parts(model: Llama) -> Iterator[LayerMapping]:
    yield LayerMapping("token_embedding", {"embed_tokens": None})
    heads = {"q": model.heads, "k": model.key_heads, "v": model.key_heads}
    for number in range(len(model.blocks)):
        ours, theirs = f"blocks.{number}", f"layers.{number}"
        yield LayerMapping(f"{ours}.attention_norm", {f"{theirs}.input_layernorm": None})
        yield LayerMapping(
            f"{ours}.attention.qkv",
            {f"{theirs}.self_attn.{x}_proj": n * model.head_size for x, n in heads.items()},
        )
        yield LayerMapping(f"{ours}.attention.output", {f"{theirs}.self_attn.o_proj": None})
        yield LayerMapping(f"{ours}.mlp_norm", {f"{theirs}.post_attention_layernorm": None})
        yield LayerMapping(f"{ours}.mlp.gate", {f"{theirs}.mlp.gate_proj": None})
        yield LayerMapping(f"{ours}.mlp.hidden", {f"{theirs}.mlp.up_proj": None})
        yield LayerMapping(f"{ours}.mlp.output", {f"{theirs}.mlp.down_proj": None})
    yield LayerMapping("final_norm", {"norm": None})


def _unsupported(key: str, value: object) -> UnsupportedError:
    return UnsupportedError(f"its {key} is {reprlib.repr(value)}")


def read_config(config: Mapping[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The family, and the arguments that build the model."""
    family = next((x for x in FAMILIES if x.model_type == config.get("model_type")), None)
    if family is None:
        raise _unsupported("model_type", config.get("model_type"))
    if config.get("architectures") not in (None, [], [family.architecture]):
        raise _unsupported("architectures", config["architectures"])
    for key, allowed in (family.fixed | _ABSENT).items():
        if key in config and config[key] not in allowed:
            raise _unsupported(key, config[key])
    settings = dict(config)
    # Version 5 of transformers moved rope_theta into the second of these.
    for key in "rope_scaling", "rope_parameters":
        rotary = config.get(key) or {}
        if not isinstance(rotary, dict):
            raise _unsupported(key, rotary)
        if (name := rotary.get("rope_type", rotary.get("type", "default"))) != "default":
            raise _unsupported(f"{key}'s type", name)
        if rotary.get("partial_rotary_factor", 1) != 1 or "factor" in rotary:
            raise _unsupported(key, rotary)
        if "rope_theta" in rotary:
            settings["rope_theta"] = rotary["rope_theta"]
    return family, {ours: settings.get(*theirs) for ours, theirs in family.arguments.items()}


def write_config(family: Family, model: LanguageModel) -> dict[str, Any]:
    config = {"model_type": family.model_type, "architectures": [family.architecture]}
    config |= {key: getattr(model, ours) for ours, (key, _) in family.arguments.items()}
    config |= {key: allowed[0] for key, allowed in family.fixed.items()}
    if isinstance(model, GPT):
        return config | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), model.dropout)
    return config
