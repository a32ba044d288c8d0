"""`gl.load`, which finds out what kind of model a path holds, and hands it to that reader."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar, overload

import safetensors

from gradloom.errors import DataError, DTypeError, UsageError
from gradloom.formats.gguf.container import is_gguf
from gradloom.formats.gguf.reading import read_gguf
from gradloom.formats.header import METADATA_KEY, parse_header
from gradloom.formats.huggingface.adapters import read_adapted
from gradloom.formats.huggingface.reading import read_published
from gradloom.formats.huggingface.sources import ADAPTER_CONFIG, is_published
from gradloom.formats.model_file import read_model
from gradloom.formats.onnx.opening import is_onnx, read_onnx
from gradloom.formats.paths import PathLike, as_path
from gradloom.formats.predecessors.opening import import_model, library_of
from gradloom.formats.predecessors.tensorloop import Hints
from gradloom.models.language_model import LanguageModel, repack
from gradloom.models.matrices import WEIGHTS
from gradloom.nn.module import Module

Model = TypeVar("Model", bound=Module)


@overload
def load(
    path: PathLike,
    into: None = None,
    *,
    tensorloop_version: str | None = None,
    vocabulary: PathLike | None = None,
    files: Mapping[str, str] | None = None,
    weights: str | None = None,
    base: PathLike | None = None,
) -> Module: ...
@overload
def load(path: PathLike, into: Model) -> Model: ...
def load(
    path: PathLike,
    into: Module | None = None,
    *,
    tensorloop_version: str | None = None,
    vocabulary: PathLike | None = None,
    files: Mapping[str, str] | None = None,
    weights: str | None = None,
    base: PathLike | None = None,
) -> Module:
    """The model in a file, in eval mode. A class of your own needs `into`, built by you.

    `path` may also be a language model's Hugging Face folder, hub name or GGUF file. `weights`
    keeps such a model's matrices in "f32", "bf16", "f16", "int8", "q8" or "q4", instead of as they
    were stored. A folder of PEFT's adapters is loaded onto the model that it names, or onto `base`.

    It also opens ONNX files, the files of neurex and intricate, and tensorloop's folders.
    `tensorloop_version`, `vocabulary` and `files` say what such a folder does not record.
    """
    source = as_path(path)
    if into is not None and not isinstance(into, Module):
        raise DTypeError(
            f"into= takes a model that is already built, such as into=Net(), but got {into!r}."
        )
    hints = Hints(tensorloop_version, None if vocabulary is None else as_path(vocabulary), files)
    if weights is not None and (weights not in WEIGHTS or into is not None):
        raise UsageError(
            f"weights= is one of {', '.join(WEIGHTS)}, and does not go with into=, but got "
            f"{weights!r}."
        )
    try:
        if (source / "gradloom.js").is_file():
            raise DataError(
                f"{source} is an export for the browser, which cannot be read back. Give the "
                "model file that it was made from."
            )
        library = _writer_of(source)
        if library != "tensorloop" and hints != Hints() and source.exists():
            raise UsageError(
                f"A version, a vocabulary and files are for tensorloop's folders, but {source} is "
                "not one. Leave them out."
            )
        if base is not None and library != "PEFT":
            raise UsageError(
                f"A base is for a folder of PEFT's adapters, but {source} has no {ADAPTER_CONFIG}. "
                "Leave it out."
            )
        if library is None:
            return in_format(read_model(source, into), weights).eval()
        if into is not None:
            raise UsageError(
                f"into= is for files that gl.save wrote, but {source} looks like {library}'s. Load "
                "it without, and take what you need from its state_dict()."
            )
        if library == "ONNX":
            return in_format(read_onnx(source), weights).eval()
        if library == "llama.cpp":
            return read_gguf(source, weights).eval()
        if library == "PEFT":
            return read_adapted(source, None if base is None else as_path(base), weights).eval()
        if library == "Hugging Face":
            return read_published(source, weights).eval()
        return in_format(import_model(source, library, hints), weights).eval()
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename or source}: {error.strerror or error}. Check its "
            "permissions."
        ) from None


def holds_decoder(source: Path) -> bool:
    """Whether `load` would give a GPT, a Llama or a Decoder. No weights are read."""
    try:
        if is_published(source) or is_gguf(source):
            return True
        with safetensors.safe_open(source, framework="numpy") as file:
            header = parse_header((file.metadata() or {}).get(METADATA_KEY, ""), set(file.keys()))
    except (OSError, DataError, safetensors.SafetensorError):
        return False  # `load` names the cause
    return header.architecture.get("type") in ("GPT", "Llama", "Decoder")


def _writer_of(source: Path) -> str | None:
    """None for one of our own files."""
    if is_published(source):
        return "PEFT" if (source / ADAPTER_CONFIG).is_file() else "Hugging Face"
    if is_gguf(source) or (source.suffix.lower() == ".gguf" and source.is_file()):
        return "llama.cpp"
    return library_of(source) or ("ONNX" if is_onnx(source) else None)


def in_format(model: Module, weights: str | None) -> Module:
    if weights is None:
        return model
    if not isinstance(model, LanguageModel):
        raise UsageError(
            f"Only a language model can change the format of its weights, but this is a "
            f"{type(model).__name__}. Leave that out."
        )
    repack(model, weights)
    return model
