"""The table of llama.cpp's architectures: what each one computes, and its tensors' names."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array
from gradloom.formats.huggingface.families import (
    FAMILIES,
    HEAD,
    Family,
    Fields,
    LayerMapping,
    Names,
)
from gradloom.models import Decoder

_GEMMA_27B_LAYERS = 62


class Architecture(NamedTuple):
    name: str
    model_type: str  # of the family in transformers
    names: Names
    # The decoder's arguments that llama.cpp has in its code, from those that the file gives.
    built_in: Callable[[Fields], Fields] = lambda arguments: {}
    optional_biases: tuple[str, ...] = ("qkv",)  # which it adds if the file has them
    # Its rotary positions turn neighbouring features. Ours turn feature i and i + size / 2.
    interleaves: bool = False
    takes_rotary_factors: bool = False  # a divisor for each frequency, as Llama 3 and LongRoPE need
    takes_head_size: bool = True  # or else it is the width over the heads
    # Every so-manyth layer has no window. Without this, llama.cpp applies no window at all.
    window_period: int | None = None

    @property
    def family(self) -> Family:
        return next(family for family in FAMILIES if family.model_type == self.model_type)

    def parts(self, model: Decoder) -> Iterator[LayerMapping]:
        for part in self.family._replace(names=self.names).parts(model):
            yield part._replace(theirs={"output": None}) if part is HEAD else part

    def row_order(self, model: Decoder, name: str, rows: int) -> Array | None:
        """For each row of the file's tensor, the number of that row in ours. None if equal."""
        if self.interleaves and name.endswith((".attn_q", ".attn_k")):
            return np.arange(rows).reshape(-1, 2, model.head_size // 2).swapaxes(1, 2).ravel()
        return None


_LLAMA_NAMES = Names(
    "",
    {"token_embedding": "token_embd", "final_norm": "output_norm"},
    "blk",
    {
        "attention_norm": "attn_norm",
        "attention.qkv": ("attn_q", "attn_k", "attn_v"),
        "attention.output": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.gate": "ffn_gate",
        "mlp.hidden": "ffn_up",
        "mlp.output": "ffn_down",
    },
    (),
)
_GPT2_NAMES = _LLAMA_NAMES._replace(
    ends=_LLAMA_NAMES.ends | {"position_embedding": "position_embd"},
    in_block={ours: x for ours, x in _LLAMA_NAMES.in_block.items() if ours != "mlp.gate"}
    | {"attention.qkv": "attn_qkv"},
)
_QK_NORMS = {"attention.query_norm": "attn_q_norm", "attention.key_norm": "attn_k_norm"}
_GEMMA_NORMS = {"attention_output_norm": "post_attention_norm", "mlp_output_norm": "post_ffw_norm"}


def _llama_names(changes: Mapping[str, str]) -> Names:
    return _LLAMA_NAMES._replace(in_block={**_LLAMA_NAMES.in_block, **changes})


def _gemma3(arguments: Fields) -> Fields:
    """The file does not hold the scores' scale. llama.cpp knows the one exception by its depth."""
    is_27b = arguments["layers"] == _GEMMA_27B_LAYERS
    size = max(arguments["width"] // arguments["heads"], 1) if is_27b else arguments["head_size"]
    return {
        "activation": "gelu_tanh",
        "qk_norm": True,
        "output_norms": True,
        "embedding_scale": math.sqrt(arguments["width"]),
        "attention_scale": size**-0.5,
    }


ARCHITECTURES = (
    Architecture("gpt2", "gpt2", _GPT2_NAMES, optional_biases=(), takes_head_size=False),
    Architecture(
        "llama",  # Mistral too
        "llama",
        _LLAMA_NAMES,
        optional_biases=("qkv", "output", "mlp"),
        interleaves=True,
        takes_rotary_factors=True,
    ),
    Architecture("qwen2", "qwen2", _LLAMA_NAMES, takes_head_size=False),
    Architecture("qwen3", "qwen3", _llama_names(_QK_NORMS), lambda _: {"qk_norm": True}),
    Architecture(
        "smollm3",
        "smollm3",
        _LLAMA_NAMES,
        lambda arguments: {"unrotated_layers": list(range(3, arguments["layers"], 4))},
        interleaves=True,
    ),
    Architecture(
        "phi3",
        "phi3",
        _llama_names({"attention.qkv": "attn_qkv", "mlp.gate": "ffn_up"}),
        optional_biases=(),
        takes_rotary_factors=True,
        takes_head_size=False,
    ),
    Architecture(
        "gemma3", "gemma3_text", _llama_names(_QK_NORMS | _GEMMA_NORMS), _gemma3, window_period=6
    ),
)
