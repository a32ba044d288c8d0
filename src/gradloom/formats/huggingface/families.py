"""The table of families: how each one's config.json and tensors correspond to a `Decoder`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from gradloom.models import GPT, Decoder, Llama

Fields: TypeAlias = dict[str, Any]


class LayerMapping(NamedTuple):
    """Some layers of ours and some of theirs that, stacked, have the same rows."""

    ours: tuple[str, ...]
    theirs: dict[str, int | None]  # with the number of rows; None for all
    is_transposed: bool = False


HEAD = LayerMapping(("head",), {"lm_head": None})


class Names(NamedTuple):
    """What a family calls our layers. Layers that it stacks have one name."""

    prefix: str  # of all tensors but the head's. Older files lack it
    ends: dict[str, str]
    blocks: str
    in_block: dict[str, str | tuple[str, str, str]]  # three for the query, the key and the value
    leftovers: tuple[str, ...]  # how the names of stored constants end
    transposes: bool = False  # the matrices of its blocks are [in, out]


class Family(NamedTuple):
    model_type: str
    architecture: str
    names: Names
    # Our argument: (their key, its default in transformers).
    arguments: dict[str, tuple[str, Any]]
    fixed: dict[str, tuple[Any, ...]]  # their key: the values that mean what we compute
    # The arguments that no single key gives, from the config and from the arguments above.
    derived: Callable[[Mapping[str, Any], Fields], Fields] = lambda config, arguments: {}
    # The reverse: more keys for a model's config.
    written: Callable[[Decoder], Fields] = lambda model: {}
    kind: type[Decoder] = Decoder
    norm_offset: float = 0.0  # its norms multiply by their weight plus this
    accepted: tuple[str, ...] = ()  # keys that other families refuse, besides its `arguments`

    def parts(self, model: Decoder) -> Iterator[LayerMapping]:
        """All the model's layers that have weights. A tied head has none of its own."""
        names = self.names
        yield from (LayerMapping((ours,), {theirs: None}) for ours, theirs in names.ends.items())
        stacked: dict[str | tuple[str, ...], list[str]] = {}
        for ours, theirs in names.in_block.items():
            stacked.setdefault(theirs, []).append(ours)
        heads = (model.heads, model.key_heads, model.key_heads)
        for number in range(model.layers):
            for key, layers in stacked.items():
                rows: dict[str, int | None] = (
                    {key: None}
                    if isinstance(key, str)
                    else {name: n * model.head_size for name, n in zip(key, heads, strict=True)}
                )
                yield LayerMapping(
                    tuple(f"blocks.{number}.{name}" for name in layers),
                    {f"{names.blocks}.{number}.{name}": count for name, count in rows.items()},
                    names.transposes,
                )
        if not model.tied:
            yield HEAD


# The names of tensors.

_GPT2_NAMES = Names(
    "transformer.",
    {"token_embedding": "wte", "position_embedding": "wpe", "final_norm": "ln_f"},
    "h",
    {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.hidden": "mlp.c_fc",
        "mlp.output": "mlp.c_proj",
    },
    (".attn.bias", ".attn.masked_bias"),
    transposes=True,
)
_LLAMA_NAMES = Names(
    "model.",
    {"token_embedding": "embed_tokens", "final_norm": "norm"},
    "layers",
    {
        "attention_norm": "input_layernorm",
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.hidden": "mlp.up_proj",
        "mlp.output": "mlp.down_proj",
    },
    (".rotary_emb.inv_freq",),
)
_QK_NORMS = {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"}
_PHI_STACKS = {
    "attention.qkv": "self_attn.qkv_proj",
    "mlp.gate": "mlp.gate_up_proj",
    "mlp.hidden": "mlp.gate_up_proj",
}
_GEMMA_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def _llama_names(changes: Mapping[str, str]) -> Names:
    return _LLAMA_NAMES._replace(in_block={**_LLAMA_NAMES.in_block, **changes})


# The keys of configs.

_LLAMA_KEYS = {
    "vocab_size": ("vocab_size", 32000),
    "context": ("max_position_embeddings", 2048),
    "layers": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "width": ("hidden_size", 4096),
    "key_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "hidden": ("intermediate_size", 11008),
    "rotary_base": ("rope_theta", 10000.0),
    "rotary_scaling": ("rope_scaling", None),
    "eps": ("rms_norm_eps", 1e-6),
    "tied": ("tie_word_embeddings", False),
}
_QWEN_DEFAULTS = {"vocab_size": 151936, "context": 32768, "hidden": 22016, "key_heads": 32}
_SILU: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def _llama_keys(**defaults: Any) -> dict[str, tuple[str, Any]]:
    return {ours: (key, defaults.get(ours, usual)) for ours, (key, usual) in _LLAMA_KEYS.items()}


def _biases(config: Mapping[str, Any], *, has_mlp_key: bool) -> Fields:
    in_attention = ["qkv", "output"] if config.get("attention_bias") else []
    return {"biases": in_attention + ["mlp"] * bool(has_mlp_key and config.get("mlp_bias"))}


def _bias_keys(model: Decoder) -> Fields:
    return {"attention_bias": "qkv" in model.biases, "mlp_bias": "mlp" in model.biases}


def _windows(
    config: Mapping[str, Any], arguments: Fields, window: Any, slides: Callable[[int], bool]
) -> Fields:
    """`slides` says which layers have the window, if the config does not list them."""
    layers = range(arguments["layers"])
    if (types := config.get("layer_types")) is not None:
        whole = [n for n in layers if types[n] == "full_attention"]
    else:
        whole = [n for n in layers if not slides(n)]
    is_used = window is not None and len(whole) < len(layers)
    return {"window": window, "global_layers": whole} if is_used else {}


def _window_keys(model: Decoder) -> Fields:
    slides = [model.window_of(layer) is not None for layer in range(model.layers)]
    return {
        "sliding_window": model.window,
        "use_sliding_window": any(slides),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
    }


def _qwen_windows(config: Mapping[str, Any], arguments: Fields) -> Fields:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return _windows(config, arguments, window, lambda n: n >= config.get("max_window_layers", 28))


def _smollm3(config: Mapping[str, Any], arguments: Fields) -> Fields:
    """Every fourth layer has no positions (NoPE)."""
    layers, interval = range(arguments["layers"]), config.get("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers") or [(n + 1) % interval for n in layers]
    window, is_on = config.get("sliding_window"), config.get("use_sliding_window")
    return {
        "unrotated_layers": [n for n in layers if not rotates[n]],
        **_windows(config, arguments, window, lambda n: bool(is_on) and not rotates[n]),
        **_biases(config, has_mlp_key=True),
    }


def _smollm3_keys(model: Decoder) -> Fields:
    rotates = [int(n not in model.unrotated_layers) for n in range(model.layers)]
    return {"no_rope_layers": rotates} | _window_keys(model) | _bias_keys(model)


def _phi3(config: Mapping[str, Any], arguments: Fields) -> Fields:
    """Phi-4-mini turns only a part of each head."""
    size = arguments["head_size"] or arguments["width"] // arguments["heads"]
    turned = int(size * (config.get("partial_rotary_factor") or 1))
    return {"rotary_size": None if turned == size else turned}


def _phi3_keys(model: Decoder) -> Fields:
    original = (model.rotary_scaling or {}).get("original_max_position_embeddings", model.context)
    share = (model.rotary_size or model.head_size) / model.head_size
    # Without a padding id, transformers would take one that a small vocabulary lacks.
    keys = {"original_max_position_embeddings": original, "pad_token_id": None}
    return keys | {"partial_rotary_factor": share}


def _gemma3(config: Mapping[str, Any], arguments: Fields) -> Fields:
    window, period = config.get("sliding_window", 4096), config.get("sliding_window_pattern", 6)
    return {
        "activation": "gelu_tanh",
        "qk_norm": True,
        "output_norms": True,
        "embedding_scale": math.sqrt(arguments["width"]),
        "attention_scale": config.get("query_pre_attn_scalar", 256) ** -0.5,
        **_windows(config, arguments, window, lambda n: (n + 1) % period > 0),
        **_biases(config, has_mlp_key=False),
    }


def _gpt2_keys(model: Decoder) -> Fields:
    """As in the published configs, the usual width of the MLP is null."""
    keys: Fields = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), model.dropout)
    return keys | ({"n_inner": None} if model.hidden == 4 * model.width else {})


def _gemma3_keys(model: Decoder) -> Fields:
    scalar = round(model.score_scale**-2)
    windows = _window_keys(model) | {"sliding_window": model.window or model.context}
    return {"query_pre_attn_scalar": scalar, "attention_bias": "qkv" in model.biases} | windows


FAMILIES = (
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        _GPT2_NAMES,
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
            "activation_function": _TANH_GELUS,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        written=_gpt2_keys,
        kind=GPT,
    ),
    Family(
        "llama",
        "LlamaForCausalLM",
        _LLAMA_NAMES,
        _LLAMA_KEYS,
        _SILU,
        lambda config, _: _biases(config, has_mlp_key=True),
        _bias_keys,
        kind=Llama,
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        _LLAMA_NAMES,
        _llama_keys(context=131072, hidden=14336, key_heads=8)
        | {"window": ("sliding_window", 4096)},
        _SILU,
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        _LLAMA_NAMES,
        _llama_keys(**_QWEN_DEFAULTS),
        _SILU,
        lambda config, arguments: {"biases": ["qkv"]} | _qwen_windows(config, arguments),
        _window_keys,
        accepted=("sliding_window", "layer_types"),
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        _llama_names(_QK_NORMS),
        _llama_keys(**_QWEN_DEFAULTS, head_size=128),
        _SILU,
        lambda config, arguments: (
            {"qk_norm": True}
            | _biases(config, has_mlp_key=False)
            | _qwen_windows(config, arguments)
        ),
        lambda model: _window_keys(model) | {"attention_bias": "qkv" in model.biases},
        accepted=("sliding_window", "layer_types"),
    ),
    Family(
        "smollm3",
        "SmolLM3ForCausalLM",
        _LLAMA_NAMES,
        _llama_keys(
            vocab_size=128256,
            context=32768,
            layers=36,
            heads=16,
            width=2048,
            key_heads=4,
            rotary_base=2e6,
            tied=True,
        ),
        _SILU,
        _smollm3,
        lambda model: _smollm3_keys(model) | {"pad_token_id": None},
        accepted=("sliding_window", "layer_types"),
    ),
    Family(
        "phi3",  # Phi-4 too
        "Phi3ForCausalLM",
        _llama_names(_PHI_STACKS),
        _llama_keys(vocab_size=32064, context=4096, width=3072, hidden=8192, eps=1e-5)
        | {"window": ("sliding_window", None)},
        _SILU,
        _phi3,
        _phi3_keys,
        # Its published configs name code of their own, which transformers does not run either.
        accepted=("auto_map", "partial_rotary_factor"),
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        _llama_names(_QK_NORMS | _GEMMA_NORMS),
        _llama_keys(
            vocab_size=262208,
            context=131072,
            layers=26,
            heads=8,
            width=2304,
            key_heads=4,
            head_size=256,
            hidden=9216,
            rotary_base=1e6,
            tied=True,
        )
        | {
            "window_rotary_base": ("rope_local_base_freq", 10000.0),
            "logit_cap": ("final_logit_softcapping", None),
        },
        {"hidden_activation": ("gelu_pytorch_tanh", *_TANH_GELUS)},
        _gemma3,
        _gemma3_keys,
        norm_offset=1.0,
        accepted=("sliding_window", "layer_types"),
    ),
)
