"""`gradloom convert`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from gradloom.cli.output import tell
from gradloom.cli.paths import require_no_data_lost, require_writable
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
from gradloom.formats.exporting import export_onnx
from gradloom.formats.huggingface.sources import is_published
from gradloom.formats.huggingface.writing import export_huggingface
from gradloom.formats.model_file import save
from gradloom.formats.predecessors.opening import library_of
from gradloom.models.language_model import LanguageModel, repack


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
) -> None:
    """Write a model in another format. These are our own, ONNX, a web page and transformers'."""
    chosen = to or _format_of(target)
    if chosen not in (Format.WEB, Format.HUGGINGFACE):
        require_writable(target, "TARGET", source, vocabulary)
    if chosen is Format.SAFETENSORS:
        require_no_data_lost(target, "TARGET")
    if input_shape is not None and chosen not in (Format.ONNX, Format.WEB):
        raise UsageError("--input-shape is for ONNX and the web. Leave it out.")
    model = open_source(source, version, vocabulary, files)
    example = example_of(model, input_shape)
    if chosen is Format.SAFETENSORS:
        save(model, target)
    elif chosen is Format.ONNX:
        if isinstance(model, LanguageModel):
            repack(model, "f32")  # our ONNX files have no narrower weights
        export_onnx(model, target, example)
    elif chosen is Format.HUGGINGFACE:
        export_huggingface(model, target)
    else:
        from gradloom.formats.web import export_web  # late: it brings the whole compiler

        export_web(model, target, example, title=source.stem)
    origin = f" ({model.metadata['imported_from']})" if _was_imported(source) else ""
    tell(f"Converted {source}{origin} to {target}.")
    if chosen is Format.WEB:
        tell(f"Open {target / 'index.html'} in a browser.")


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
