"""Runs a graph, by calling each node's operator. Under `gl.compile`, that traces it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.errors import DataError, GradloomError, printable
from gradloom.frontends.onnx.graph import MOST_NODES, Body, Node
from gradloom.frontends.onnx.host import on_host, static_names
from gradloom.frontends.onnx.operators import OPERATORS
from gradloom.frontends.onnx.operators.table import Call, Value, as_numbers, on_device

# Loops are unrolled, and a file says how often.
_MOST_STEPS = 5 * MOST_NODES


class Program:
    """A body, and what is worked out about it once."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.static = static_names(body)
        last_readers = {name: node for node in body.nodes for name in node.reads()}
        for name in body.outputs:
            last_readers.pop(name, None)
        # Dropping a value after its last reader frees its memory in an eager pass.
        self.last_read_by: dict[Node, list[str]] = {}
        for name, node in last_readers.items():
            self.last_read_by.setdefault(node, []).append(name)

    def run(self, fixed: Mapping[str, Value], inputs: Sequence[Value], training: bool) -> list[Any]:
        """`fixed` has the constants and the weights."""
        return _Pass(self, training).run(self.body, ChainMap(dict(fixed)), inputs)


class _Pass:
    def __init__(self, program: Program, training: bool) -> None:
        self._program, self._training = program, training
        self._steps = 0

    def run(self, body: Body, around: ChainMap[str, Value], inputs: Sequence[Value]) -> list[Value]:
        self._steps += 1 + len(body.nodes)
        if self._steps > _MOST_STEPS:
            raise DataError(f"Its loops run more than the limit of {_MOST_STEPS:,} nodes.")
        own = dict(zip(body.inputs, inputs, strict=True))
        values = around.new_child(own)
        for node in body.nodes:
            try:
                results = self._results(node, values)
                own.update((name, results[at]) for at, name in enumerate(node.outputs) if name)
            except GradloomError as error:
                raise type(error)(f"{_place(node)}: {error}") from None
            except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                # A file may give any operator any operands.
                raise DataError(
                    f"{_place(node)}: its operands or attributes do not fit it "
                    f"({printable(error)}). Check the shapes of the model's inputs, and the file."
                ) from error
            for name in self._program.last_read_by.get(node, ()):
                own.pop(name, None)
        return [values[name] for name in body.outputs]

    def _results(self, node: Node, values: ChainMap[str, Value]) -> Sequence[Value]:
        operands = [values[name] if name else None for name in node.inputs]
        is_static = not self._program.static.isdisjoint(node.outputs)
        if arrays := on_host(node, operands, is_static):
            return arrays
        operator = OPERATORS[node.operator]
        for place, operand in enumerate(operands):
            if operand is not None and not operator.takes_as_is(place):
                convert = as_numbers if place in operator.number_places else on_device
                operands[place] = convert(operand)
        keywords = dict(node.attributes)
        if operator.takes_call:
            keywords["call"] = Call(
                node, self._training, lambda body, inputs: self.run(body, values, inputs)
            )
        results = operator.function(*operands, **keywords)
        return results if isinstance(results, tuple) else [results]  # a list is a sequence


def _place(node: Node) -> str:
    name = next(filter(None, node.outputs), "")
    return f"In the {node.operator} node that computes {printable(name, 100)!r}"
