"""`gradloom convert`, and the options that say what a model's file does not record."""

import enum
import math
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from gradloom.backends.choice import use_device
from gradloom.cli.output import tell
from gradloom.cli.paths import require_writable
from gradloom.dtypes import INT32_MAX, Array
from gradloom.errors import UsageError
from gradloom.models.language_model import LanguageModel, repack
from gradloom.nn import Module


class Format(enum.StrEnum):
    SAFETENSORS = "safetensors"
    ONNX = "onnx"
    WEB = "web"
    HUGGINGFACE = "huggingface"


SOURCE_HELP = (
    "A model file, a hub name, a Hugging Face or tensorloop folder, or a file of neurex or "
    "intricate."
)
InputShapeOption = Annotated[
    str | None,
    typer.Option(
        "--input-shape", metavar="N,N,...", help="The shape of one example, such as 28,28,1."
    ),
]
VersionOption = Annotated[
    str | None,
    typer.Option(
        "--tensorloop-version", metavar="X.Y.Z", help="The release that wrote the folder."
    ),
]
VocabularyOption = Annotated[
    Path | None, typer.Option("--vocabulary", metavar="FILE", help="tensorloop's vocabs.json.")
]
FileOption = Annotated[
    list[str] | None,
    typer.Option(
        "--file",
        metavar="ROLE=NAME",
        help="Which of a tensorloop folder's files is tokens, positions, head_weight or head_bias; "
        "or blocks=A,B,... in order.",
    ),
]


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
    from gradloom.formats.exporting import export_onnx
    from gradloom.formats.huggingface.writing import export_huggingface
    from gradloom.formats.model_file import save
    from gradloom.formats.web import export_web

    chosen = to or _format_of(target)
    if chosen not in (Format.WEB, Format.HUGGINGFACE):
        require_writable(target, "TARGET", source, vocabulary)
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
        export_web(model, target, example, title=source.stem)
    origin = f" ({model.metadata['imported_from']})" if _was_imported(source) else ""
    tell(f"Converted {source}{origin} to {target}.")
    if chosen is Format.WEB:
        tell(f"Open {target / 'index.html'} in a browser.")


def open_source(
    path: Path, version: str | None, vocabulary: Path | None, files: list[str] | None
) -> Module:
    from gradloom.formats.model_file import load

    named = {}
    for item in files or []:
        role, separator, name = item.partition("=")
        if not separator:
            raise UsageError(f"--file takes ROLE=NAME, such as tokens=vec.bin, but got {item!r}.")
        named[role] = name
    use_device("reference")  # nothing is computed, so no GPU need start
    return load(path, tensorloop_version=version, vocabulary=vocabulary, files=named or None)


def example_of(model: Module, input_shape: str | None) -> Array | None:
    """One example of the shape that --input-shape gives. It takes no memory."""
    from gradloom.formats.inputs import takes_ids

    if input_shape is None:
        return None
    lengths = re.split(r"\s*[,x ]\s*", input_shape.strip("()[], "))
    shape = [int(n) if re.fullmatch("[0-9]{1,9}", n) else 0 for n in lengths]
    if not 0 < math.prod(shape) <= INT32_MAX or len(shape) > 8:
        raise UsageError(
            f"--input-shape is the shape of one example, without the batch, such as 28,28,1, but "
            f"got {input_shape!r}."
        )
    return np.broadcast_to(np.zeros((), np.int32 if takes_ids(model) else np.float32), (1, *shape))


def _format_of(target: Path) -> Format:
    suffix = target.suffix.lower()
    if suffix not in (".safetensors", ".onnx"):
        raise UsageError(
            f"The name {target} does not say which format to write. End it with .safetensors or "
            ".onnx, or pass --to web or --to huggingface for a folder."
        )
    return Format(suffix[1:])


def _was_imported(source: Path) -> bool:
    from gradloom.formats.huggingface.sources import is_published
    from gradloom.formats.predecessors.opening import library_of

    return not is_published(source) and library_of(source) is not None
