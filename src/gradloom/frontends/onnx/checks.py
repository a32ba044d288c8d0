"""Refuses a graph that cannot run, before it runs. Errors give the cause alone."""

import reprlib
import typing
from collections import ChainMap
from collections.abc import Iterable

from gradloom.errors import DataError, printable
from gradloom.frontends.onnx.elements import UnsupportedError, type_name
from gradloom.frontends.onnx.graph import MOST_NODES, Body, Graph, Node
from gradloom.frontends.onnx.operators import OPERATORS
from gradloom.frontends.onnx.operators.table import NEWEST_OPSET, OLDEST_OPSET, TypeNumber

_MOST_NAMES_SHOWN = 20


def check_graph(graph: Graph) -> None:
    nodes = list(graph.body.walk())
    if len(nodes) > MOST_NODES:
        raise DataError(f"it has more than the limit of {MOST_NODES:,} nodes")
    require_operators(nodes)
    for node in nodes:
        _check_node(node)
    if not graph.declared.keys() >= set(graph.body.inputs) or not graph.body.outputs:
        raise DataError("its inputs or its outputs are not declared")
    _check_order(graph.body, ChainMap(dict.fromkeys([*graph.constants, *graph.weights])))


def require_operators(nodes: Iterable[Node]) -> None:
    """Names all that are missing, so that one attempt tells the whole of it."""
    if missing := sorted({node.operator for node in nodes} - OPERATORS.keys()):
        names = ", ".join(printable(name, 80) for name in missing[:_MOST_NAMES_SHOWN])
        raise UnsupportedError(f"it uses the operator{'s' * (len(missing) > 1)} {names}")


def _check_node(node: Node) -> None:
    operator = OPERATORS[node.operator]
    if "." not in node.operator and not OLDEST_OPSET <= node.opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"it has opset {node.opset}, outside the range {OLDEST_OPSET} to {NEWEST_OPSET}"
        )
    if node.operator == "Scan" and node.opset < 9:
        raise UnsupportedError("it uses the Scan of opset 8")
    if operator.most_outputs is not None and any(node.outputs[operator.most_outputs :]):
        raise UnsupportedError(f"it uses output {operator.most_outputs + 1} of {node.operator}")
    for name, value in node.attributes.items():
        if name not in operator.attributes:
            raise UnsupportedError(f"it uses {node.operator}'s attribute {reprlib.repr(name)}")
        annotation = operator.attributes[name]
        if annotation is TypeNumber and isinstance(value, int):
            type_name(value)
        is_choice = typing.get_origin(annotation) is typing.Literal
        choices = typing.get_args(annotation)
        if is_choice and not (isinstance(value, int | str) and value in choices):
            raise UnsupportedError(f"it uses {node.operator} with {name}={reprlib.repr(value)}")
    try:
        call = {"call": None} if operator.takes_call else {}
        bound = operator.signature.bind(*node.inputs, **node.attributes, **call)
    except TypeError as error:
        raise DataError(f"a {node.operator} node is malformed ({error})") from None
    for name, value in zip(bound.arguments, node.inputs, strict=False):
        parameter = operator.signature.parameters[name]
        if not value and parameter.default is parameter.empty:
            raise DataError(f"a {node.operator} node lacks its input {name}")


def _check_order(body: Body, around: ChainMap[str, None]) -> None:
    """Each value is made before it is read, which also rules out cycles."""
    known = around.new_child(dict.fromkeys(body.inputs))

    def require_known(names: Iterable[str]) -> None:
        for name in names:
            if name not in known:
                raise DataError(f"it reads {reprlib.repr(name)}, which no earlier node computes")

    for node in body.nodes:
        require_known(filter(None, node.inputs))
        for inner in node.bodies():
            _check_order(inner, known)
        known.update(dict.fromkeys(filter(None, node.outputs)))
    require_known(body.outputs)
