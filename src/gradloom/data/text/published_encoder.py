"""Makes a sentence encoder from a BERT as Hugging Face publishes it, on the hub or in a folder."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.data.text.sentence_encoder import LAYER_PARTS, LENGTHS, SentenceEncoder
from gradloom.dtypes import Array
from gradloom.errors import DataError

# In the order of LAYER_PARTS.
_PUBLISHED_PARTS = (
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    ("attention.output.dense",),
    ("attention.output.LayerNorm",),
    ("intermediate.dense",),
    ("output.dense",),
    ("output.LayerNorm",),
)
_ARCHITECTURE = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


class UnreachableError(DataError):
    """The encoder is not in the cache, and the hub does not give it."""


def published_encoder(source: str) -> SentenceEncoder:
    """`source` is a folder or a hub name."""
    import safetensors.numpy

    paths = [_find(source, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    try:
        config, tokenizer = (json.loads(path.read_bytes()) for path in paths[:2])
        for name, value in _ARCHITECTURE.items():
            if config.get(name, value) != value:
                raise ValueError(f"its {name} is {config[name]!r}, not {value!r}")
        layers = config["num_hidden_layers"]
        arrays = _renamed(safetensors.numpy.load_file(paths[2]), layers)
        own = {"heads": config["num_attention_heads"], "epsilon": config["layer_norm_eps"]}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _no_bert(source, error) from None
    except safetensors.SafetensorError as error:
        raise _no_bert(source, error) from None
    return SentenceEncoder({"layers": layers, **own, "tokenizer": tokenizer}, arrays)


def _no_bert(source: str, error: Exception) -> DataError:
    return DataError(
        f"{source} is not a BERT with config.json, tokenizer.json and model.safetensors "
        f"({type(error).__name__}: {error}). Check GRADLOOM_ENCODER, or download it again."
    )


def _renamed(published: dict[str, Any], layers: int) -> dict[str, Array]:
    published = {name.removeprefix("bert."): array for name, array in published.items()}
    positions = published["embeddings.position_embeddings.weight"][: LENGTHS[-1]]
    arrays = {
        "words": published["embeddings.word_embeddings.weight"],
        # A lone text is all of token type 0, so that embedding is part of each position's.
        "positions": positions + published["embeddings.token_type_embeddings.weight"][0],
    }
    for kind in "weight", "bias":
        arrays[f"norm.{kind}"] = published[f"embeddings.LayerNorm.{kind}"]
        for layer in range(layers):
            for part, names in zip(LAYER_PARTS, _PUBLISHED_PARTS, strict=True):
                pieces = [published[f"encoder.layer.{layer}.{name}.{kind}"] for name in names]
                arrays[f"{layer}.{part}.{kind}"] = np.concatenate(pieces)
    return {name: array.astype(np.float16) for name, array in arrays.items()}


def _find(source: str, name: str) -> Path:
    if os.path.isdir(source):
        return Path(source, name)
    import huggingface_hub

    repository, _, revision = source.partition("@")
    download = functools.partial(
        huggingface_hub.hf_hub_download, repository, name, revision=revision or None
    )
    # The cache comes first, so that a later run never waits for the network.
    with contextlib.suppress(OSError, ValueError):
        return Path(download(local_files_only=True))
    try:
        return Path(download())
    except Exception as error:  # which kinds depends on the client's version and its HTTP library
        raise UnreachableError(
            f"Cannot download the sentence encoder {source} from the Hugging Face hub "
            f"({type(error).__name__}). Check the connection, and that HF_HUB_OFFLINE is not set."
        ) from error
