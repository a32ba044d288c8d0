"""`gradloom convert`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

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
from gradloom.formats.huggingface.sources import is_published
from gradloom.formats.huggingface.writing import HUGGING_FACE_EXPORT, export_huggingface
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


def convert(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A .safetensors or .onnx file, or a folder.")
    ],
    to: Annotated[
        Format | None, typer.Option("--to", help="The format. Default: by TARGET's ending.")
    ] = None,
    input_shape: InputShapeOption = None,
    version: VersionOption = None,
    vocabulary: VocabularyOption = None,
    files: FileOption = None,
    force: ForceOption = False,
) -> None:
    """Write a model in another format. These are our own, ONNX, a web page and transformers'."""
    chosen = to or _format_of(target)
    if input_shape is not None and chosen not in (Format.ONNX, Format.WEB):
        raise UsageError("--input-shape is for ONNX and the web. Leave it out.")
    kind = _kind_of(chosen)
    inputs = () if isinstance(kind, FolderKind) else (source, vocabulary)
    with claim_output(target, kind, "TARGET", *inputs, force=force):
        model = open_source(source, version, vocabulary, files)
        _write(model, chosen, target, example_of(model, input_shape), source.stem)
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
    if suffix not in (".safetensors", ".onnx"):
        raise UsageError(
            f"The name {target} does not say which format to write. End it with .safetensors or "
            ".onnx, or pass --to web or --to huggingface for a folder."
        )
    return Format(suffix[1:])


def _was_imported(source: Path) -> bool:
    return not is_published(source) and library_of(source) is not None
