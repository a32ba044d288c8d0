"""`gradloom inspect`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from gradloom.cli.options import JsonOption
from gradloom.cli.output import print_json
from gradloom.cli.sources import (
    SOURCE_HELP,
    FileOption,
    InputShapeOption,
    VersionOption,
    VocabularyOption,
    example_of,
    open_source,
)
from gradloom.errors import printable
from gradloom.formats.inputs import input_form
from gradloom.formats.model_file import CustomModelError
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.models.summary import summary
from gradloom.nn import Module

_LONGEST_VALUE = 400  # characters shown; --json has all


def inspect(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=SOURCE_HELP)],
    input_shape: InputShapeOption = None,
    version: VersionOption = None,
    vocabulary: VocabularyOption = None,
    files: FileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, and what is stored with it."""
    try:
        network = open_source(model, version, vocabulary, files)
    except CustomModelError as error:
        table, totals, notes = _weights_alone(error.reason, error.shapes)
    else:
        table, totals, notes = _whole_model(network, input_shape)
    if as_json:
        print_json(totals | notes)
        return
    shown = {name: _one_line(value) for name, value in notes.items() if value is not None}
    lines = [*table.split("\n"), *(f"{name}: {text}" for name, text in shown.items())]
    # Names and notes come from the file, and control characters could steer the terminal.
    print("\n".join(printable(line, None) for line in lines))


def _whole_model(
    model: Module, input_shape: str | None
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    example = example_of(model, input_shape)
    form = input_form(model) if example is None else None
    shape = example.shape[1:] if example is not None else None if form is None else form.shape
    found = summary(model, input_shape=None if shape is None else (1, *shape))
    totals = {
        "parameters": found.parameters,
        "trainable": found.trainable,
        "buffers": found.buffers,
        "bytes": found.bytes,
        "layers": [row._asdict() for row in found.rows],
    }
    preprocessing = model.preprocessing
    notes = {
        "input_shape": shape,
        "labels": getattr(preprocessing, "labels", None),
        "preprocessing": None if preprocessing is None else preprocessing.to_config(),
        "metadata": model.metadata,
    }
    if isinstance(model, OnnxModel):
        notes |= {
            "inputs": {name: x._asdict() for name, x in model.inputs.items()},
            "outputs": {name: x and x._asdict() for name, x in model.outputs.items()},
            "operators": model.operators,
        }
    return str(found), totals, notes


def _weights_alone(
    reason: str, shapes: dict[str, tuple[int, ...]]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    values = sum(map(math.prod, shapes.values()))
    width = min(max(map(len, shapes), default=0), 60)
    lines = [f"{name:<{width}}  {shape}" for name, shape in shapes.items()]
    table = "\n".join([*lines, "", f"{values:,} values in {len(shapes):,} tensors"])
    note = f"These are the weights of a model with {reason}. Load them with gl.load(path, into=)."
    return table, {"values": values, "tensors": shapes}, {"note": note}


def _one_line(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
