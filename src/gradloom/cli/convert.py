"""`gradloom convert`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from gradloom.cli.generate import Weights
from gradloom.cli.options import ForceOption
from gradloom.cli.output import tell, tell_held_text
from gradloom.cli.paths import claim_output
from gradloom.cli.sources import (
    SOURCE_HELP,
    FileOption,
    InputShapeOption,
    VersionOption,
    VocabularyOption,
    example_of,
    open_source,
)
from gradloom.errors import UsageError
from gradloom.formats.exporting import ONNX_FILE, export_onnx
from gradloom.formats.gguf.writing import GGUF_FILE, export_gguf
from gradloom.formats.huggingface.adapters import PEFT_EXPORT, export_peft
from gradloom.formats.huggingface.sources import ADAPTER_CONFIG, is_published
from gradloom.formats.huggingface.writing import HUGGING_FACE_EXPORT, export_huggingface
from gradloom.formats.loading import in_format
from gradloom.formats.model_file import MODEL_FILE, save
from gradloom.formats.predecessors.opening import library_of
from gradloom.models.language_model import LanguageModel, repack
from gradloom.nn import Module
from gradloom.outputs import FolderKind, Kind


class Format(enum.StrEnum):
    SAFETENSORS = "safetensors"
    ONNX = "onnx"
    WEB = "web"
    HUGGINGFACE = "huggingface"
    GGUF = "gguf"
    PEFT = "peft"


def convert(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    target: Annotated[
        Path,
        typer.Argument(metavar="TARGET", help="A .safetensors, .onnx or .gguf file, or a folder."),
    ],
    to: Annotated[
        Format | None, typer.Option("--to", help="The format. Default: by TARGET's ending.")
    ] = None,
    weights: Annotated[
        Weights | None,
        typer.Option(help="The format of a language model's matrices, in a model or GGUF file."),
    ] = None,
    base: Annotated[
        Path | None,
        typer.Option(
            metavar="MODEL",
            help="The hub name or folder under PEFT's adapters. Default: as recorded.",
        ),
    ] = None,
    input_shape: InputShapeOption = None,
    version: VersionOption = None,
    vocabulary: VocabularyOption = None,
    files: FileOption = None,
    force: ForceOption = False,
) -> None:
    """Write a model in another format: ours, ONNX, a web page, GGUF, transformers' or PEFT's."""
    chosen = to or _format_of(target)
    if input_shape is not None and chosen not in (Format.ONNX, Format.WEB):
        raise UsageError("--input-shape is for ONNX and the web. Leave it out.")
    if weights is not None and chosen not in (Format.SAFETENSORS, Format.GGUF):
        raise UsageError("--weights is for a .safetensors or a .gguf file. Leave it out.")
    kind = _kind_of(chosen)
    inputs = () if isinstance(kind, FolderKind) else (source, vocabulary)
    with claim_output(target, kind, "TARGET", *inputs, force=force):
        names_base = chosen is Format.PEFT and not (source / ADAPTER_CONFIG).is_file()
        model = open_source(source, version, vocabulary, files, None if names_base else base)
        format = None if weights is None else weights.value
        if chosen is Format.GGUF:
            export_gguf(model, target, weights=format)
        elif chosen is Format.PEFT:
            export_peft(model, target, base=base)
        else:
            example = example_of(model, input_shape)
            _write(in_format(model, format), chosen, target, example, source.stem)
    origin = f" ({model.metadata['imported_from']})" if _was_imported(source) else ""
    tell(f"Converted {source}{origin} to {target}.")
    tell_held_text(model)
    if chosen is Format.WEB:
        tell(f"Open {target / 'index.html'} in a browser.")


def _kind_of(chosen: Format) -> Kind:
    if chosen is Format.WEB:
        from gradloom.formats.web.export import WEB_EXPORT  # late: it brings the whole compiler

        return WEB_EXPORT
    kinds = {Format.ONNX: ONNX_FILE, Format.HUGGINGFACE: HUGGING_FACE_EXPORT}
    kinds |= {Format.GGUF: GGUF_FILE, Format.PEFT: PEFT_EXPORT}
    return kinds.get(chosen, MODEL_FILE)


def _write(model: Module, chosen: Format, target: Path, example: Any, title: str) -> None:
    if chosen is Format.SAFETENSORS:
        save(model, target)
    elif chosen is Format.ONNX:
        if isinstance(model, LanguageModel):
            repack(model, "f32")  # our ONNX files have no narrower weights
        export_onnx(model, target, example)
    elif chosen is Format.HUGGINGFACE:
        export_huggingface(model, target)
    else:
        from gradloom.formats.web import export_web

        export_web(model, target, example, title=title)


def _format_of(target: Path) -> Format:
    suffix = target.suffix.lower()
    if suffix not in (".safetensors", ".onnx", ".gguf"):
        raise UsageError(
            f"The name {target} does not say which format to write. End it with .safetensors, "
            ".onnx or .gguf, or pass --to web, --to huggingface or --to peft for a folder."
        )
    return Format(suffix[1:])


def _was_imported(source: Path) -> bool:
    return not is_published(source) and library_of(source) is not None
