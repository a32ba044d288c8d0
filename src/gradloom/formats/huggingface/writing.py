"""`gl.export_huggingface`: a language model as a folder that transformers loads."""

import functools
import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.formats import architecture
from gradloom.formats.huggingface.configs import family_of, write_config
from gradloom.formats.huggingface.families import HEAD, Family, LayerMapping
from gradloom.formats.huggingface.reading import FORMAT_OF_TYPE, WEIGHTS, bias_of, is_norm, shapes
from gradloom.formats.huggingface.sources import CONFIG, Folder
from gradloom.formats.paths import PathLike, as_path
from gradloom.formats.tensor_file import Promised, write_tensors
from gradloom.models import Decoder, matrices
from gradloom.outputs import FolderKind, writing
from gradloom.outputs.kinds import begins_with

_MARK = {"exported_by": "gradloom"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_TORCH_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_TYPE_OF_FORMAT = {format: type for type, format in FORMAT_OF_TYPE.items()}


def _is_marked(file: Path) -> bool:
    """transformers copies the mark when it saves a model again, so this alone is no proof."""
    try:
        config = Folder(file.parent).json(CONFIG)
    except DataError:
        return False
    # An export that was killed while its files moved one by one has no config.
    return not config or _MARK.items() <= config.items()


def _is_own_weights(file: Path) -> bool:
    """`write_tensors` puts spaces in the header, which the safetensors library never does."""
    opening = b'{"__metadata__": {"format": "pt"}, '
    return file.name == WEIGHTS and _is_marked(file) and begins_with(file, opening, offset=8)


HUGGING_FACE_EXPORT = FolderKind(
    name="Hugging Face export",
    # Any of these that was left from another model would be read along with the new one.
    members=(
        r"(generation_|adapter_|tokenizer_)?config\.json|tokenizer\.(json|model)|vocab\.json"
        r"|merges\.txt|special_tokens_map\.json|added_tokens\.json|chat_template\.(jinja|json)"
        r"|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    ),
    index=CONFIG,
    is_intact=_is_own_weights,
    resembles=_is_marked,
)


def export_huggingface(model: nn.Module, folder: PathLike, *, force: bool = False) -> None:
    """Write the weights, the config and the tokenizer. `folder` is new, empty or an earlier export.

    Adapters are merged into the matrices, which are then float32: 16 bits would round away much
    of what the adapters have learnt. With `force`, another model in the folder is replaced too.
    """
    model = as_built(model, "a Hugging Face folder")
    if (family := family_of(model)) is None:
        raise UsageError(
            "No model type of transformers that gradloom knows has this Decoder's combination of "
            "settings. Keep it in a model file, or export it to ONNX."
        )
    target = as_path(folder)
    is_exact = model.weights in _TORCH_NAMES and model.lora_rank is None
    format = model.weights if is_exact else "f32"
    files, token_ids = _tokenizer_files(model)
    config = write_config(family, model) | token_ids | {"torch_dtype": _TORCH_NAMES[format]}
    files |= {"generation_config.json": token_ids, CONFIG: config | _MARK}
    with writing(target, HUGGING_FACE_EXPORT, force=force) as temporary:
        write_tensors(temporary / WEIGHTS, _tensors(family, model, format), {"format": "pt"})
        for name, fields in files.items():
            text = json.dumps(fields, indent=None if name == "tokenizer.json" else 2)
            (temporary / name).write_bytes(text.encode())  # with the same line ends everywhere


def as_built(model: nn.Module, format: str) -> Decoder:
    """The model, if its settings describe it, as the formats of other programs assume."""
    if not isinstance(model, Decoder) or "custom" in architecture.describe(model):
        article = "a changed" if isinstance(model, Decoder) else "a"
        raise UsageError(
            "Only a GPT, a Llama or a Decoder with the layers that it was built with fits "
            f"{format}, but this is {article} {type(model).__name__}. Export it to ONNX instead."
        )
    return model


def _tensors(family: Family, model: Decoder, format: str) -> dict[str, Promised]:
    layers = dict(model.named_modules())
    tensors = {}
    for part in family.parts(model):
        own_layers = [layers[name] for name in part.ours]
        offset = family.norm_offset if is_norm(own_layers[0]) else 0.0
        ends = [*itertools.accumulate(filter(None, part.theirs.values()), initial=0), None]
        for name, shape in shapes(part, layers).items():
            is_bias = name.endswith(".bias")
            number = list(part.theirs).index(name.rpartition(".")[0])
            rows = slice(ends[number], ends[number + 1])
            # What we keep in float32 stays so, unless 16 bits hold it exactly.
            make = functools.partial(_elements, own_layers, part, is_bias, rows, offset)
            is_packed = isinstance(own_layers[0], matrices.Packed) and not is_bias
            is_kept = format == "f32" or is_packed or _fits(make("f32"), format)
            own = format if is_kept else "f32"
            key = name if part is HEAD else family.names.prefix + name
            tensors[key] = Promised(_TYPE_OF_FORMAT[own], shape, functools.partial(make, own))
    return tensors


def _fits(values: Array, format: str) -> bool:
    return bool((matrices.rounded(values, format).astype(values.dtype) == values).all())


def _elements(
    layers: list[Any], part: LayerMapping, is_bias: bool, rows: slice, offset: float, format: str
) -> Array:
    def values_of(layer: Any) -> Array:
        if is_bias or is_norm(layer):
            vector: Any = bias_of(layer) if is_bias else layer.weight
            values: Array = vector.numpy() - offset
            return values
        return matrices.values_of(layer)

    stacked = (
        values_of(layers[0]) if len(layers) == 1 else np.concatenate([*map(values_of, layers)])
    )
    elements = matrices.rounded(stacked[rows], format)
    return elements.T if part.is_transposed else elements


def _tokenizer_files(model: Decoder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files by name, and the config's ids of the first and the last token."""
    tokenizer = model.preprocessing
    token_ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    if not isinstance(tokenizer, SubwordTokenizer):
        warnings.warn(
            "The folder has no tokenizer, because only a published or a 'bpe' one fits "
            "tokenizer.json. Give transformers the ids from model.preprocessing.encode.",
            stacklevel=3,
        )
        return {}, token_ids
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    # Training added no first or last token, whatever the tokenizer's own file asked for.
    definition = tokenizer.definition | {"post_processor": None}
    if isinstance(tokenizer, PretrainedTokenizer):
        definition = tokenizer.definition
        settings |= tokenizer.special_tokens
        if tokenizer.chat_template is not None:
            settings["chat_template"] = tokenizer.chat_template
        stops = list(tokenizer.stop_ids)
        token_ids["bos_token_id"] = tokenizer.id_of(tokenizer.special_tokens.get("bos_token", ""))
        token_ids["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return dict(zip(_TOKENIZER_FILES, (definition, settings), strict=True)), token_ids
