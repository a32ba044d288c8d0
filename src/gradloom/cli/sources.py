"""What `convert` and `inspect` open, and the options that say what such a file does not record."""

import math
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from gradloom.backends.choice import use_device
from gradloom.dtypes import INT32_MAX, Array
from gradloom.errors import UsageError
from gradloom.formats.inputs import takes_ids
from gradloom.formats.loading import load
from gradloom.nn import Module

SOURCE_HELP = (
    "A model file, an ONNX or GGUF file, a hub name, a Hugging Face, PEFT or tensorloop folder, or "
    "a file of neurex or intricate."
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


def open_source(
    path: Path,
    version: str | None,
    vocabulary: Path | None,
    files: list[str] | None,
    base: Path | None = None,
) -> Module:
    named = {}
    for item in files or []:
        role, separator, name = item.partition("=")
        if not separator:
            raise UsageError(f"--file takes ROLE=NAME, such as tokens=vec.bin, but got {item!r}.")
        named[role] = name
    use_device("reference")  # nothing is computed, so no GPU need start
    return load(
        path, tensorloop_version=version, vocabulary=vocabulary, files=named or None, base=base
    )


def example_of(model: Module, input_shape: str | None) -> Array | None:
    """One example of the shape that --input-shape gives. It takes no memory."""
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
