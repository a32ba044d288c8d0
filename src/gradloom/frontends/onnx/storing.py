"""A graph as the JSON values that a model file holds. docs/onnx.md describes them.

Files keep these for ever, so fields may be added, but none may change its meaning.
"""

import math
import reprlib
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.frontends.imported import MOST_AXES, decode_shape
from gradloom.frontends.onnx.elements import TYPE_NAMES, host_type
from gradloom.frontends.onnx.graph import DEEPEST_NESTING, Body, Declared, Graph, Node, Weight


def to_json(graph: Graph) -> dict[str, Any]:
    return {
        "body": _body_json(graph.body),
        "declared": {
            name: {"type": kind, "shape": None if shape is None else list(shape)}
            for name, (kind, shape) in graph.declared.items()
        },
        "constants": {name: _array_json(array) for name, array in graph.constants.items()},
        "weights": {
            name: weight._asdict() | {"shape": list(weight.shape)}
            for name, weight in graph.weights.items()
        },
    }


def _body_json(body: Body) -> dict[str, Any]:
    nodes = [
        [
            node.operator,
            node.opset,
            list(node.inputs),
            list(node.outputs),
            {name: _attribute_json(value) for name, value in node.attributes.items()},
        ]
        for node in body.nodes
    ]
    return {"inputs": list(body.inputs), "nodes": nodes, "outputs": list(body.outputs)}


def _attribute_json(value: Any) -> Any:
    if isinstance(value, Body):
        return _body_json(value)
    if isinstance(value, np.ndarray):
        return _array_json(value)
    if isinstance(value, list):
        return [_attribute_json(item) for item in value]
    is_unwritable = isinstance(value, float) and not math.isfinite(value)  # JSON has no such number
    return {"float": str(value)} if is_unwritable else value


def _array_json(array: Array) -> dict[str, Any]:
    return {"type": array.dtype.name, "shape": list(array.shape), "hex": array.tobytes().hex()}


def from_json(stored: object) -> Graph:
    """`stored` is not trusted. This checks its form, and `checks.check_graph` its sense."""
    match stored:
        case {
            "body": body,
            "declared": dict(declared),
            "constants": dict(constants),
            "weights": dict(weights),
        }:
            return Graph(
                _body(body, 0),
                {name: _declared(entry) for name, entry in declared.items()},
                {name: _array(entry) for name, entry in constants.items()},
                {name: _weight(entry) for name, entry in weights.items()},
            )
    raise _not_a("graph", stored)


def _not_a(what: str, stored: object) -> DataError:
    return DataError(f"{reprlib.repr(stored)} is no {what}")


def _all_of(items: list[Any], *kinds: type) -> bool:
    return all(type(item) in kinds for item in items)


def _body(stored: object, depth: int) -> Body:
    match stored:
        case {"inputs": list(inputs), "nodes": list(nodes), "outputs": list(outputs)} if (
            _all_of(inputs + outputs, str) and depth <= DEEPEST_NESTING
        ):
            return Body(tuple(inputs), tuple(_node(node, depth) for node in nodes), tuple(outputs))
    raise _not_a("body of a graph", stored)


def _node(stored: object, depth: int) -> Node:
    match stored:
        case [str(operator), int(opset), list(inputs), list(outputs), dict(attributes)] if _all_of(
            inputs + outputs, str
        ):
            values = {name: _attribute(value, depth) for name, value in attributes.items()}
            return Node(operator, opset, tuple(inputs), tuple(outputs), values)
    raise _not_a("node", stored)


def _attribute(stored: object, depth: int) -> Any:
    match stored:
        case {"nodes": _}:
            return _body(stored, depth + 1)
        case {"hex": _}:
            return _array(stored)
        case list():
            return [_scalar(item) for item in stored]
    return _scalar(stored)


def _scalar(stored: object) -> Any:
    match stored:
        case int() | float() | str():
            return stored
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
    raise _not_a("attribute", stored)


def _array(stored: object) -> Array:
    match stored:
        case {"type": kind, "shape": shape, "hex": str(digits)} if kind in TYPE_NAMES.values():
            try:
                flat = np.frombuffer(bytes.fromhex(digits), host_type(kind))
                return flat.reshape(decode_shape(shape))
            except ValueError:
                pass
    raise _not_a("array", stored)


def _declared(stored: object) -> Declared:
    match stored:
        case {"type": kind, "shape": list() | None as shape} if (
            kind in TYPE_NAMES.values()
            and _all_of(shape or [], int, str)
            and len(shape or []) <= MOST_AXES
        ):
            return Declared(kind, None if shape is None else tuple(shape))
    raise _not_a("input", stored)


def _weight(stored: object) -> Weight:
    match stored:
        case {"key": str(key), "type": kind, "shape": shape, "trains": bool(trains)} if (
            kind in TYPE_NAMES.values()
        ):
            return Weight(key, kind, decode_shape(shape), trains)
    raise _not_a("weight", stored)
