"""`gl.export_gguf`: a language model as one file for llama.cpp and Ollama."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.formats.gguf.architectures import Architecture
from gradloom.formats.gguf.blocks import BLOCK_SIZE, TYPE_OF_FORMAT, as_rows
from gradloom.formats.gguf.container import Settings, is_gguf
from gradloom.formats.gguf.settings import FACTORS, describe
from gradloom.formats.gguf.vocabulary import tokenizer_settings
from gradloom.formats.huggingface.families import LayerMapping
from gradloom.formats.huggingface.reading import bias_of, is_norm, shapes
from gradloom.formats.huggingface.writing import as_built
from gradloom.formats.paths import PathLike, as_path
from gradloom.models import Decoder, matrices
from gradloom.models.importance import Importance
from gradloom.outputs import Kind, writing

GGUF_FILE = Kind(name="GGUF file", resembles=is_gguf)


def export_gguf(
    model: nn.Module, path: PathLike, *, weights: str | None = None, force: bool = False
) -> None:
    """Write the weights, the tokenizer, the chat template and the stop tokens.

    `weights` is "f32", "bf16", "f16", "q8" (Q8_0, also called "int8") or "q4" (Q4_0). By default,
    frozen matrices keep their format. Float32 ones, and any with adapters merged in, become "f16".
    Only an unchanged earlier export is replaced, unless `force` is given.
    """
    decoder, target = as_built(model, "a GGUF file"), as_path(path)
    format = _format(decoder, weights)
    architecture, own, described = describe(decoder)
    _warn_of_window(architecture, decoder)
    factors = {name: own.pop(name) for name in FACTORS if name in own}
    own["vocab_size"] = decoder.vocab_size
    settings = {f"{architecture.name}.{key}": value for key, value in own.items()}
    settings |= _tokenizer(decoder)
    tensors = _Tensors(architecture, decoder, format, decoder.score_scale / described.score_scale)
    with writing(target, GGUF_FILE, force=force) as temporary:
        _write(temporary, settings, factors, tensors)


def _format(model: Decoder, weights: str | None) -> str:
    if weights is None:
        is_frozen = model.weights != "f32" and model.lora_rank is None
        weights = model.weights if is_frozen else "f16"
    if weights not in matrices.WEIGHTS:
        raise UsageError(f"weights= is one of {', '.join(matrices.WEIGHTS)}, but got {weights!r}.")
    if weights == model.weights == "q4" and model.lora_rank is not None:
        warnings.warn(
            "The adapters are merged into matrices that are on the levels of q4 already, so "
            "rounding to q4 again undoes each change of less than half a level. Export with the "
            "weights q8 or f16 to keep what the adapters have learnt.",
            stacklevel=3,
        )
    return "q8" if weights == "int8" else weights


def _warn_of_window(architecture: Architecture, model: Decoder) -> None:
    window = min(model.window_of(layer) or model.context for layer in range(model.layers))
    if architecture.window_period is None and window < model.context:
        warnings.warn(
            f"llama.cpp ignores the sliding window of a {architecture.name} model, so its logits "
            f"differ from the model's past {window:,} tokens. Give it a context of at most that.",
            stacklevel=3,
        )


def _tokenizer(model: Decoder) -> Settings:
    tokenizer = model.preprocessing
    if not isinstance(tokenizer, SubwordTokenizer):
        warnings.warn(
            "The file has no tokenizer, because llama.cpp has none for characters or words, so it "
            "cannot continue a text there. Use a published model, or train with --tokenizer bpe.",
            stacklevel=3,
        )
        return {"tokenizer.ggml.model": "none"}
    settings = tokenizer_settings(tokenizer, model.vocab_size)
    if any(token["rstrip"] for token in tokenizer.definition.get("added_tokens") or []):
        # Only by this name does llama.cpp let special tokens swallow the blanks after them.
        settings |= {"general.name": "Phi-3"} if model.family == "phi3" else {}
    return settings


class _Tensors:
    """The file's tensors. Each is made when its turn comes, so that memory holds only one."""

    def __init__(
        self, architecture: Architecture, model: Decoder, format: str, query_factor: float
    ) -> None:
        self.architecture, self.format = architecture, format
        self._model, self._query_factor = model, query_factor
        self._layers: dict[str, Any] = dict(model.named_modules())
        self._importance = Importance(model)
        self._parts = list(architecture.parts(model))

    def planned(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """Each one's name, shape and format."""
        for part in self._parts:
            for name, shape in shapes(part, self._layers).items():
                yield name, shape, self._format_of(part) if len(shape) == 2 else "f32"

    def made(self) -> Iterator[Array]:
        """In the same order."""
        for part in self._parts:
            layers = [self._layers[name] for name in part.ours]
            stacks = [np.concatenate([self._weight(layer, part) for layer in layers])]
            if bias_of(layers[0]) is not None:
                biases: list[Any] = [*map(bias_of, layers)]
                stacks.append(np.concatenate([bias.numpy() for bias in biases]))
            first = 0
            for name, count in part.theirs.items():
                for stack in stacks:
                    rows = stack[first : count and first + count]
                    order = self.architecture.row_order(self._model, name, len(rows))
                    yield rows if order is None else rows[order]
                first += count or 0

    def _format_of(self, part: LayerMapping) -> str:
        name = part.ours[0]
        if name == "position_embedding" or is_norm(self._layers[name]):
            return "f32"
        if self.format in ("q8", "q4") and matrices.shape_of(self._layers[name])[1] % BLOCK_SIZE:
            return "f16"
        is_head = name == "head" or (name == "token_embedding" and self._model.tied)
        return "q8" if is_head and self.format == "q4" else self.format

    def _weight(self, layer: Any, part: LayerMapping) -> Array:
        if is_norm(layer):
            factor = self._query_factor if part.ours[0].endswith("query_norm") else 1.0
            values: Array = layer.weight.numpy() * np.float32(factor)
            return values
        format = self._format_of(part)
        if isinstance(layer, matrices.Packed) and layer.format == format:
            held = (x.numpy() for x in (layer.elements, layer.group_scales) if x is not None)
            return as_rows(*held)
        values = matrices.values_of(layer)
        energy = self._importance.energy(layer, values) if format == "q4" else None
        return as_rows(*matrices.packed(values, format, energy))


def _write(path: Path, settings: Settings, factors: dict[str, Array], tensors: _Tensors) -> None:
    import gguf

    file = gguf.GGUFWriter(path, tensors.architecture.name)
    file.add_type("model")
    type = TYPE_OF_FORMAT[tensors.format]
    file.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        kind = gguf.GGUFValueType.get_type(value)
        file.add_key_value(key, value, kind.UINT32 if kind is kind.INT32 else kind)
    for name, shape, format in [
        *((x, v.shape, "f32") for x, v in factors.items()),
        *tensors.planned(),
    ]:
        stored = gguf.GGMLQuantizationType[TYPE_OF_FORMAT[format]]
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        file.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), stored)
    try:
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        for values in itertools.chain(factors.values(), tensors.made()):
            file.write_tensor_data(values)
    finally:
        file.close()
