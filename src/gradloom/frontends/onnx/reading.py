"""Makes a `Graph` of an ONNX file. Only this and `arrays` need the onnx package.

Errors give the cause alone; the caller knows the file and the remedy.
"""

import reprlib
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gradloom.dtypes import Array, is_float
from gradloom.errors import DataError
from gradloom.frontends.onnx import functions
from gradloom.frontends.onnx.arrays import Arrays
from gradloom.frontends.onnx.checks import check_graph, require_operators
from gradloom.frontends.onnx.elements import UnsupportedError, type_name
from gradloom.frontends.onnx.graph import (
    DEEPEST_NESTING,
    MOST_NODES,
    Body,
    Declared,
    Graph,
    Node,
)
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.frontends.onnx.operators import OPERATORS
from gradloom.frontends.onnx.patterns import with_whole_log_softmaxes
from gradloom.frontends.onnx.weights import Stored, sort_out

_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class Contents(NamedTuple):
    model: OnnxModel
    producer: str
    properties: dict[str, str]
    labels: list[Any] | None  # of a classifier from scikit-learn


def read_file(path: Path) -> Contents:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise DataError("it is cut short, or is no ONNX file") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise DataError("it holds no graph, so it is cut short or is no ONNX file")
    reader = _Reader(proto, Arrays(path))
    try:
        graph, values = reader.graph()
    except UnicodeDecodeError:
        raise DataError("some of its text is not UTF-8") from None
    properties = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    return Contents(OnnxModel(graph, values), _text(proto.producer_name), properties, reader.labels)


def _text(value: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Scope(NamedTuple):
    """Where nodes are being read: in the model, in a body, or in a call of a function."""

    names: ChainMap[str, str]  # from the file's names to the graph's
    opsets: Mapping[str, int]
    arguments: Mapping[str, onnx.AttributeProto]  # of the function
    depth: int


class _Reader:
    def __init__(self, proto: onnx.ModelProto, arrays: Arrays) -> None:
        self._proto, self._arrays = proto, arrays
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._stored: dict[str, Stored] = {}
        self._strings: dict[str, list[str]] = {}
        # A tensor that we cannot hold is reported after the operators, and only if it is read.
        self._refusals: dict[str, UnsupportedError] = {}
        self._types: dict[str, onnx.TypeProto] = {}
        self._zipped: set[str] = set()
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._count = 0
        # Inner names give way to these, by which users know inputs, outputs and weights.
        graph = proto.graph
        self._outer = {x.name for x in (*graph.input, *graph.output, *graph.initializer)}
        self.labels: list[Any] | None = None

    def graph(self) -> tuple[Graph, dict[str, Array]]:
        """The graph, and the values of its weights."""
        scope = _Scope(ChainMap({"": ""}), functions.opsets_of(self._proto), {}, 0)
        body = self._body(self._proto.graph, scope)
        require_operators(body.walk())
        for name in body.reads():
            if name in self._refusals:
                raise self._refusals[name]
        declared = {name: _declared(name, self._types[name]) for name in body.inputs}
        for name in body.outputs:
            if name in self._zipped:
                declared[name] = Declared("float32", ("", ""))
                continue
            try:
                declared.setdefault(name, _declared(name, self._types[name]))
            except (UnsupportedError, KeyError):
                continue  # What an output is shows when the graph runs.
        arrays = {name: x.array for name, x in self._stored.items()}
        check_graph(Graph(body, declared, arrays, {}))
        body = with_whole_log_softmaxes(body, arrays)
        read = set(body.reads())
        stored = {name: value for name, value in self._stored.items() if name in read}
        constants, weights = sort_out(body, stored)
        return Graph(body, declared, constants, weights), {n: stored[n].array for n in weights}

    def _define(self, name: str, scope: _Scope) -> str:
        if not name:
            return ""
        unique = wish = _text(name)
        while unique in self._taken or (scope.depth and unique in self._outer):
            self._repeats[wish] += 1
            unique = f"{wish}_{self._repeats[wish]}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _look_up(self, name: str, scope: _Scope) -> str:
        if name not in scope.names:
            raise DataError(f"it reads {reprlib.repr(name)}, which no earlier node computes")
        return scope.names[name]

    def _body(self, graph: onnx.GraphProto, scope: _Scope) -> Body:
        if graph.sparse_initializer:
            raise UnsupportedError("it has sparse tensors")
        for tensor in graph.initializer:
            self._store(self._define(tensor.name, scope), tensor, is_initialiser=True)
        # Files of IR version 3 list their weights among the inputs.
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [self._define(x.name, scope) for x in graph.input if x.name not in weights]
        given = (x for x in graph.input if x.name not in weights)
        self._types.update((name, x.type) for name, x in zip(inputs, given, strict=True))
        types = {x.name: x.type for x in (*graph.value_info, *graph.output)}
        nodes = self._nodes(graph.node, scope, types)
        outputs = [self._look_up(x.name, scope) for x in graph.output]
        return Body(tuple(inputs), tuple(nodes), ()).computing(outputs)

    def _store(self, name: str, tensor: onnx.TensorProto, is_initialiser: bool) -> None:
        self._types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_type == onnx.TensorProto.STRING:
            self._strings[name] = [_text(item) for item in tensor.string_data]
        try:
            array = self._arrays.read(tensor)
        except UnsupportedError as error:
            self._refusals[name] = error
            return
        # Our own exporter says which are parameters.
        mark = tensor.doc_string if self._proto.producer_name == "gradloom" else ""
        self._stored[name] = Stored(array, is_initialiser, mark == "parameter" if mark else None)

    def _nodes(
        self, protos: Iterable[onnx.NodeProto], scope: _Scope, types: Mapping[str, onnx.TypeProto]
    ) -> list[Node]:
        if scope.depth > DEEPEST_NESTING:
            raise DataError(f"its bodies and functions are nested more than {DEEPEST_NESTING} deep")
        nodes = []
        for proto in protos:
            self._count += 1
            if self._count > MOST_NODES:
                raise DataError(f"it has more than the limit of {MOST_NODES:,} nodes")
            nodes += self._node(proto, scope)
            self._types.update((scope.names[x], types[x]) for x in proto.output if x in types)
        return nodes

    def _node(self, proto: onnx.NodeProto, scope: _Scope) -> list[Node]:
        """No node for a constant, and many for a call of a function."""
        domain = functions.domain_of(proto)
        operator = _text(proto.op_type) if not domain else f"{domain}.{proto.op_type}"
        opset = scope.opsets.get(domain, 0)
        inputs = [self._look_up(name, scope) for name in proto.input]
        attributes = functions.attributes_of(proto, scope.arguments)

        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        if function is None and operator not in OPERATORS:
            types = [self._types.get(name) if name else onnx.TypeProto() for name in inputs]
            function = functions.standard_body(proto, attributes, opset, types)
        if function is not None:
            return self._call(function, proto, inputs, attributes, scope)

        inner = scope._replace(depth=scope.depth + 1)
        values = {}
        if operator in OPERATORS:
            values = {name: self._attribute(x, inner) for name, x in attributes.items()}
        outputs = [self._define(name, scope) for name in proto.output]
        match operator, inputs, outputs:
            case "Constant", [], [output] if len(attributes) == 1:
                self._constant(output, *attributes.popitem())
                return []
            case "Identity", [source], [output] if self._is_float_initialiser(source):
                # PyTorch stores equal weights once, such as two fresh norms'. They train apart.
                self._arrays.counted(self._stored[source].array)
                self._stored[output] = self._stored[source]
                return []
            case "ai.onnx.ml.ZipMap", [_], [output]:  # Its dict for each row stays a row.
                self._zipped.add(output)
                operator, opset = "Identity", scope.opsets.get("", 0)
            case "ai.onnx.ml.ArrayFeatureExtractor", [table, _], [_]:
                inputs[0] = self._classes(table)
        while inputs and not inputs[-1]:
            inputs.pop()
        return [Node(operator, opset, tuple(inputs), tuple(outputs), values)]

    def _is_float_initialiser(self, name: str) -> bool:
        stored = self._stored.get(name)
        return stored is not None and stored.is_initialiser and is_float(stored.array.dtype)

    def _classes(self, table: str) -> str:
        """skl2onnx looks up the winning class in a table. Of strings, we give its number."""
        if table in self._strings:
            self.labels = self._strings[table]
            self._stored[table] = Stored(np.arange(len(self.labels)), False, None)
            self._refusals.pop(table, None)
        elif table in self._stored and self._proto.producer_name == "skl2onnx":
            self.labels = self._stored[table].array.ravel().tolist()
        return table

    def _constant(self, name: str, kind: str, attribute: onnx.AttributeProto) -> None:
        if kind == "value":
            self._store(name, attribute.t, is_initialiser=False)
        elif kind in _PLAIN_CONSTANTS:
            numbers = onnx.helper.get_attribute_value(attribute)
            try:
                array = np.array(numbers, _PLAIN_CONSTANTS[kind])
            except (TypeError, ValueError):
                raise DataError(f"the constant {reprlib.repr(name)} is malformed") from None
            self._stored[name] = Stored(self._arrays.counted(array), False, None)
        else:
            self._refusals[name] = UnsupportedError(f"it uses Constant's {reprlib.repr(kind)}")

    def _attribute(self, attribute: onnx.AttributeProto, scope: _Scope) -> Any:
        kinds = onnx.AttributeProto
        match attribute.type:
            case kinds.GRAPH:
                return self._body(attribute.g, scope._replace(names=scope.names.new_child()))
            case kinds.TENSOR:
                return self._arrays.read(attribute.t)
            case kinds.STRING:
                return _text(attribute.s)
            case kinds.STRINGS:
                return [_text(item) for item in attribute.strings]
            case kinds.INT | kinds.INTS | kinds.FLOAT | kinds.FLOATS:
                return onnx.helper.get_attribute_value(attribute)
        raise UnsupportedError(
            f"it has the attribute {reprlib.repr(attribute.name)} of a rare type"
        )

    def _call(
        self,
        function: onnx.FunctionProto,
        proto: onnx.NodeProto,
        inputs: list[str],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: _Scope,
    ) -> list[Node]:
        names = dict.fromkeys(["", *function.input], "") | dict(
            zip(function.input, inputs, strict=False)
        )
        inner = _Scope(
            ChainMap(names),
            {**scope.opsets, **functions.opsets_of(function)},
            {x.name: x for x in function.attribute_proto} | dict(attributes),
            scope.depth + 1,
        )
        nodes = self._nodes(function.node, inner, {})
        for outer, own in zip(proto.output, function.output, strict=False):
            if outer:
                source, target = self._look_up(own, inner), self._define(outer, scope)
                nodes.append(Node("Identity", inner.opsets.get("", 0), (source,), (target,), {}))
        return nodes


def _declared(name: str, kind: onnx.TypeProto) -> Declared:
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(f"its input {reprlib.repr(name)} is no tensor")
    tensor = kind.tensor_type
    # Some converters write 0 or -1 for a free length.
    shape = tuple(x.dim_value if x.dim_value > 0 else _text(x.dim_param) for x in tensor.shape.dim)
    return Declared(type_name(tensor.elem_type), shape if tensor.HasField("shape") else None)
