"""`gl.summary`: a model's layers, with their output shapes and their numbers of parameters."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradloom.dtypes import DType, Shape
from gradloom.errors import DTypeError, UsageError
from gradloom.graph import build
from gradloom.models.language_model import packed_count
from gradloom.models.matrices import Packed
from gradloom.models.tracing import Call, as_inputs, require_module, trace_calls
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import as_shape
from gradloom.tensors.tensor import Tensor


class Row(NamedTuple):
    """One module. Its counts include the modules inside it."""

    name: str  # dotted, and "" for the model itself
    type: str
    depth: int
    arguments: dict[str, Any]
    output_shape: Shape | None  # of the first tensor from its first call; None without a call
    parameters: int
    trainable: int


@dataclass(frozen=True, repr=False)
class Summary:
    """It prints as a table. The totals count what is tied or shared once."""

    rows: tuple[Row, ...]
    parameters: int
    trainable: int
    buffers: int
    bytes: int

    def __repr__(self) -> str:
        columns = {
            "Layer": ["  " * row.depth + (row.name or "(model)") for row in self.rows],
            "Type": [row.type for row in self.rows],
            "Output shape": [
                "" if row.output_shape is None else str(row.output_shape) for row in self.rows
            ],
            "Parameters": [f"{row.parameters:,}" for row in self.rows],
        }
        if self.trainable != self.parameters:
            columns["Trainable"] = [f"{row.trainable:,}" for row in self.rows]
        aligned = [_aligned(title, cells) for title, cells in columns.items() if any(cells)]
        lines = ["  ".join(cells) for cells in zip(*aligned, strict=True)]
        buffers = f", {self.buffers:,} values in buffers" if self.buffers else ""
        size = f"{self.bytes / 1e6:,.1f} MB" if self.bytes >= 1e6 else f"{self.bytes:,} bytes"
        totals = f"{self.parameters:,} parameters ({self.trainable:,} trainable){buffers}: {size}"
        return "\n".join([*lines, "", totals])


def _aligned(title: str, cells: list[str]) -> list[str]:
    width = max(map(len, [title, *cells]))
    align = str.rjust if title in ("Parameters", "Trainable") else str.ljust
    return [align(cell, width) for cell in [title, "-" * width, *cells]]


def _calls_for_shape(model: Module, shape: Shape) -> list[Call]:
    def calls(dtype: DType) -> list[Call]:
        return trace_calls(model, (Tensor._of(build.leaf(shape, dtype)),))

    with contextlib.suppress(DTypeError):
        return calls(DType.FLOAT32)
    return calls(DType.INT32)  # the model takes ids


def summary(
    model: Module, example: Any = None, *, input_shape: Sequence[int] | None = None
) -> Summary:
    """One row for each module. Output shapes need a batch, or its shape; nothing is computed.

    For a model of several inputs, `example` is a tuple.
    """
    require_module("gl.summary", model)
    is_shape = isinstance(example, tuple) and all(type(x) is int for x in example)
    if example is not None and (is_shape or input_shape is not None):
        raise UsageError(
            "gl.summary takes either a batch as the example, or a shape by name, as in "
            "input_shape=(1, 28, 28, 1)."
        )
    calls: list[Call] = []
    if example is not None:
        calls = trace_calls(model, as_inputs(example))
    elif input_shape is not None:
        calls = _calls_for_shape(model, as_shape(input_shape))
    shapes = {id(call.module): call.outputs[0].shape for call in reversed(calls) if call.outputs}

    rows: list[Row] = []
    holders: list[str] = []  # the names of the modules around the present one
    for name, module in model.named_modules():
        while len(holders) > 1 and not name.startswith(f"{holders[-1]}."):
            holders.pop()
        parameters = module.parameters()
        rows.append(
            Row(
                name,
                getattr(module, "_kind", type(module).__name__),  # an imported part has its own
                len(holders),
                module._arguments(),
                shapes.get(id(module)),
                sum(x.size for x in parameters) + packed_count(module),
                sum(x.size for x in parameters if x.requires_grad),
            )
        )
        holders.append(name)
    buffers = model.buffers()
    packed = {id(module.elements) for module in model.modules() if isinstance(module, Packed)}
    return Summary(
        tuple(rows),
        rows[0].parameters,
        rows[0].trainable,
        sum(x.size for x in buffers if id(x) not in packed),
        sum(x.size * x.dtype.itemsize for x in [*model.parameters(), *buffers]),
    )
