"""A model as a whole ONNX file: its inputs, outputs, weights and metadata."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.dtypes import Array, DType
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.formats.inputs import InputForm
from gradloom.formats.model_file import stored_metadata, stored_preprocessing
from gradloom.formats.onnx.operations import write_graph
from gradloom.formats.onnx.sizes import (
    BATCH,
    LENGTH,
    Size,
    SizeDependenceError,
    generalise,
    points_to_trace,
)
from gradloom.formats.onnx.writer import Value, Writer, declaration
from gradloom.formats.tracing import Traced, trace
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.graph import build
from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op
from gradloom.nn.module import Module, named_states
from gradloom.tensors.state import Parameter, State
from gradloom.tensors.tensor import Tensor

OPSET = 19  # the first whose average pooling has a dilation
_IR_VERSION = 9  # of that opset's release; older runtimes refuse a later one
_MOST_WEIGHT_BYTES = 2**31 - 2**26  # a protobuf message holds 2 GiB, the graph included
_SHORTEST_FREE_LENGTH = 6
_WIDE_TYPES = {DType.INT32: TensorProto.INT64, DType.FLOAT32: TensorProto.DOUBLE}


def as_onnx(
    model: Callable[..., Any],
    forms: Sequence[InputForm],
    free_length: bool,
    keywords: Sequence[str] = (),
) -> bytes:
    """With `free_length`, the second axis of each input that is as long as the first's is free.

    With `keywords`, the model takes its inputs by those names, and so does the file.
    """
    length = forms[0].shape[0] if free_length and forms[0].shape else None
    if free_length and (length or 0) < _SHORTEST_FREE_LENGTH:
        raise SizeDependenceError(
            f"a free length needs an example that is at least {_SHORTEST_FREE_LENGTH} long"
        )

    def shapes(batch: Size, steps: Size) -> Iterator[tuple[Any, ...]]:
        for form in forms:
            is_free = form.shape[:1] == (length,)
            yield (batch, steps, *form.shape[1:]) if is_free else (batch, *form.shape)

    points = points_to_trace(length)
    dtypes = [form.dtype for form in forms]
    traces = [
        _trace_at(model, list(zip(shapes(*point), dtypes, strict=True)), keywords)
        for point in points
    ]
    graph = generalise([_with_sources(traced) for traced in traces], points)

    # A model that came from ONNX keeps the names and the types that the programs around it use.
    takes, gives = (model.inputs, model.outputs) if isinstance(model, OnnxModel) else ({}, {})
    wide = {name for name, x in (takes | gives).items() if x and x.type in ("int64", "float64")}
    inputs = [
        Value(name, shape, dtype, shape)
        for name, shape, dtype in zip(
            takes or keywords or _numbered("input", len(forms)),
            shapes(BATCH, LENGTH),
            dtypes,
            strict=True,
        )
    ]
    is_distinct = len(gives) == len(graph.outputs) and takes.keys().isdisjoint(gives)
    names = list(gives) if is_distinct else _output_names(traces[0], [x.name for x in inputs])
    writer = Writer([x.name for x in inputs], names)
    narrowed = [
        x._replace(name=writer.cast(x.name, x.dtype)) if x.name in wide else x for x in inputs
    ]
    outputs = write_graph(writer, graph, _graph_inputs(writer, graph, model, narrowed))
    for name, value in zip(names, outputs, strict=True):
        if name in wide and value.dtype in _WIDE_TYPES:
            writer.add_named("Cast", [writer.whole(value)], [name], to=_WIDE_TYPES[value.dtype])
        else:
            writer.add_named("Identity", [writer.whole(value)], [name])

    def declare(name: str, x: Value) -> Any:
        declared = declaration(name, x.shape, x.dtype)
        if name in wide and x.dtype in _WIDE_TYPES:
            declared.type.tensor_type.elem_type = _WIDE_TYPES[x.dtype]
        return declared

    proto = helper.make_model(
        helper.make_graph(
            writer.outer_nodes,
            getattr(model, "__name__", type(model).__name__),
            [declare(x.name, x) for x in inputs],
            [declare(name, x) for name, x in zip(names, outputs, strict=True)],
            writer.initializers,
        ),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="gradloom",
    )
    helper.set_model_props(proto, _properties(model))
    serialized: bytes = proto.SerializeToString()
    return serialized


def _trace_at(model: Callable[..., Any], arguments: list[Any], keywords: Sequence[str]) -> Traced:
    try:
        traced = trace(model, arguments, keywords)
    except (ShapeError, RangeError) as error:
        shapes = " and ".join(str(shape) for shape, _ in arguments)
        raise SizeDependenceError(f"it fails on an input of shape {shapes}: {error}") from error
    if not traced.graph.outputs:
        raise DTypeError(
            f"Only tensors can be exported, but the model returns {type(traced.returned).__name__}."
        )
    return traced


class _Captured:
    """An array that the model made or held itself. Traces make it anew, so values are compared."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Captured) and self.array.tobytes() == other.array.tobytes()


class _Held:
    """A parameter or buffer, compared by identity."""

    def __init__(self, state: State) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self.state is other.state


def _with_sources(traced: Traced) -> Graph:
    """Each input gets its source as its attribute, so that traces can be compared."""
    sources = iter(traced.sources)
    flat_nodes = [
        _sourced(node, next(sources)) if node.op is Op.INPUT else node
        for node in traced.graph.flat_nodes
    ]
    is_random = any(node.op is Op.RANDOM for node in flat_nodes)  # a later error names that
    if traced.assigned and not is_random:
        raise UsageError(
            "The model cannot be exported to ONNX, because it uses the operation 'assign' on a "
            "parameter or buffer, and an ONNX model has no state. Return the new value instead."
        )
    return traced.graph._replace(flat_nodes=tuple(flat_nodes))


def _sourced(node: FlatNode, source: int | Tensor) -> FlatNode:
    if isinstance(source, int):
        return node._replace(attribute=source)
    if isinstance(source, State):
        return node._replace(attribute=_Held(source))
    # np.zeros((len(x), n)) and np.arange(len(x)) follow the batch size, as no stored array can.
    flat = source.numpy().reshape(-1)
    if flat.size and (flat == flat[0]).all():
        return node._replace(op=Op.CONSTANT, attribute=build.encode(flat[0], node.dtype))
    if node.dtype is DType.INT32 and np.array_equal(flat, np.arange(flat.size)):
        return node._replace(op=Op.IOTA)
    return node._replace(attribute=_Captured(flat.reshape(node.shape)))


def _graph_inputs(
    writer: Writer, graph: Graph, model: object, arguments: Sequence[Value]
) -> list[Value]:
    inputs = [node for node in graph.flat_nodes if node.op is Op.INPUT]
    held = [node for node in inputs if not isinstance(node.attribute, int)]
    weight_bytes = sum(math.prod(node.shape) * node.dtype.numpy.itemsize for node in held)
    if weight_bytes > _MOST_WEIGHT_BYTES:
        raise UsageError(
            f"An ONNX file holds {_MOST_WEIGHT_BYTES:,} bytes of weights, but the model has "
            f"{weight_bytes:,}. Export a smaller model, or its parts."
        )
    states = named_states(model) if isinstance(model, Module) else {}
    names = {id(state): name for name, state in reversed(states.items())}
    values = []
    for node in inputs:
        source = node.attribute
        if isinstance(source, int):
            values.append(arguments[source])
            continue
        if isinstance(source, _Held):
            wish, trains = (
                names.get(id(source.state), "weight"),
                isinstance(source.state, Parameter),
            )
            name = writer.weight(wish, source.state.numpy(), trains)
        else:
            name = writer.weight("array", source.array)
        values.append(Value(name, node.shape, node.dtype, node.shape))
    return values


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{number}" for number in range(count)]


def _output_names(traced: Traced, taken: Sequence[str]) -> list[str]:
    returned = traced.returned
    if isinstance(returned, dict) and all(
        isinstance(key, str) and key and key not in taken and isinstance(value, Tensor)
        for key, value in returned.items()
    ):
        return list(returned)
    return _numbered("output", len(traced.graph.outputs))


def _properties(model: object) -> dict[str, str]:
    preprocessing = getattr(model, "preprocessing", None)
    if isinstance(preprocessing, TablePreprocessing):
        preprocessing.require_no_encoder("an ONNX export")
    labels = getattr(preprocessing, "labels", None)
    config = stored_preprocessing(preprocessing)
    if config and config["kind"] in ("table", "images", "arrays") and "split" in config:
        config["split"] = None  # only training needs its hashes of the user's examples
    properties = {
        "preprocessing": config,
        "labels": None if labels is None else list(labels),
        "metadata": stored_metadata(model),
    }
    return {name: json.dumps(value) for name, value in properties.items() if value is not None}
