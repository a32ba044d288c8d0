"""Puts together again the operators that an exporter has spelt out."""

from collections.abc import Mapping
from dataclasses import replace

from gradloom.dtypes import Array
from gradloom.frontends.onnx.graph import Body, Node

_OPSET = 13  # the first in which a softmax runs along one axis


def with_whole_log_softmaxes(body: Body, constants: Mapping[str, Array]) -> Body:
    """Whole, a log softmax has a shorter gradient, and keeps the digits of a result near 0."""
    matcher = _Matcher(body, constants)
    nodes = tuple(matcher.log_softmax(node) or node for node in body.nodes)
    return replace(body, nodes=nodes).computing(body.outputs)


class _Matcher:
    def __init__(self, body: Body, constants: Mapping[str, Array]) -> None:
        self._makers = {name: node for node in body.nodes for name in node.outputs if name}
        self._constants = constants

    def log_softmax(self, node: Node) -> Node | None:
        """With shifted = x - max(x), it is shifted - log(sum(exp(shifted)))."""
        if node.operator != "Sub" or not (logged := self._operands(node.inputs[1], "Log")):
            return None
        shifted = node.inputs[0]
        summed, difference = self._reduction(logged[0], "ReduceSum"), self._operands(shifted, "Sub")
        if not summed or not difference or self._operands(summed[0], "Exp") != (shifted,):
            return None
        x, axis = difference[0], summed[1]
        if self._reduction(difference[1], "ReduceMax") != (x, axis):
            return None
        return Node("LogSoftmax", _OPSET, (x,), node.outputs, {"axis": axis})

    def _operands(self, name: str, operator: str) -> tuple[str, ...]:
        """Empty if another operator computes the value."""
        node = self._makers.get(name)
        return node.inputs if node and node.operator == operator else ()

    def _reduction(self, name: str, operator: str) -> tuple[str, int] | None:
        """The operand and the axis of a reduction along one axis, which it keeps."""
        if not (operands := self._operands(name, operator)):
            return None
        attributes = self._makers[name].attributes
        given = self._constants.get(operands[1]) if len(operands) > 1 else None
        match attributes.get("axes") if given is None else given.tolist():
            case [int(axis)] if attributes.get("keepdims", 1) == 1:
                return operands[0], axis
        return None
