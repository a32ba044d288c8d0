"""Language models of published shapes with seeded weights, which need no network."""

import numpy as np

import gradloom as gl
from gradloom.models import matrices
from gradloom.nn import initial

_LLAMA_3 = {"vocab_size": 128256, "context": 8192, "heads": 32, "key_heads": 8, "rotary_base": 5e5}
SHAPES = {
    "smollm2-135m": {"vocab_size": 49152, "context": 8192, "heads": 9, "key_heads": 3}
    | {"layers": 30, "width": 576, "hidden": 1536},
    "llama-3.2-1b": _LLAMA_3 | {"layers": 16, "width": 2048, "hidden": 8192},
    "llama-3.1-8b": _LLAMA_3 | {"layers": 32, "width": 4096, "hidden": 14336, "tied": False},
}
# Drawing and rounding billions of numbers would take longer than all the rest, so rows repeat.
_DISTINCT_ROWS = 251


def seeded_model(shape, weights, **changes):
    """`weights` is any format but f32."""
    with initial.shapes_only():
        model = gl.models.Llama(**SHAPES[shape] | changes, weights=weights)
    generator, drawn = np.random.default_rng(0), {}
    for layer in model.modules():
        if isinstance(layer, gl.nn.RMSNorm):
            layer.weight = initial.constant((model.width,), 1)
        elif isinstance(layer, matrices.Packed) and not (model.tied and layer is model.head):
            rows, columns = layer.shape
            if (columns, layer.format) not in drawn:
                few = matrices.Packed((_DISTINCT_ROWS, columns), layer.format)
                few.fill(generator.normal(0, matrices.DEVIATION, few.shape))
                drawn[columns, layer.format] = [buffer.numpy() for buffer in few.buffers()]
            chosen = generator.integers(_DISTINCT_ROWS, size=rows)
            parts = sorted(drawn[columns, layer.format], key=lambda part: -part.size)
            layer.hold(*(part[chosen] for part in parts))
    if model.tied:
        matrices.tie(model.head, model.token_embedding)
    return model.eval()


def seeded_peer(shape, device, **changes):
    """transformers' model of the same shape, in bf16."""
    import torch
    import transformers

    sizes = SHAPES[shape] | changes
    config = transformers.LlamaConfig(
        vocab_size=sizes["vocab_size"],
        max_position_embeddings=sizes["context"],
        num_hidden_layers=sizes["layers"],
        num_attention_heads=sizes["heads"],
        num_key_value_heads=sizes["key_heads"],
        hidden_size=sizes["width"],
        intermediate_size=sizes["hidden"],
        tie_word_embeddings=sizes.get("tied", True),
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
