"""An ONNX graph as plain data, which needs no onnx package to run.

Functions are inlined, and every value has a name of its own, in the bodies of loops too. All the
constants and weights belong to the outermost graph.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradloom.dtypes import Array, Shape

MOST_NODES = 200_000
DEEPEST_NESTING = 16  # of bodies and functions inside one another
# The most numbers in a value that is computed on the host. Shapes, axes and pads have fewer.
MOST_HOST_NUMBERS = 64


@dataclass(frozen=True, eq=False)
class Node:
    operator: str  # with its domain in front, unless that is ONNX's own
    opset: int
    inputs: tuple[str, ...]  # "" stands for one that is left out, here and among the outputs
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # numbers, strings, lists of those, arrays and bodies

    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    def reads(self) -> list[str]:
        """Its inputs, and all that its bodies read, which may come from around them."""
        inner = (name for body in self.bodies() for name in body.reads())
        return [name for name in (*self.inputs, *inner) if name]


@dataclass(frozen=True, eq=False)
class Body:
    """Nodes in the order in which they run: a whole model, a branch, or the step of a loop."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def reads(self) -> list[str]:
        return [*self.outputs, *(name for node in self.nodes for name in node.reads())]

    def walk(self) -> Iterator[Node]:
        """Every node, those of inner bodies included."""
        for node in self.nodes:
            for body in node.bodies():
                yield from body.walk()
            yield node

    def computing(self, outputs: Sequence[str]) -> "Body":
        """With these outputs, and without the nodes and the nodes' outputs that they don't need."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                named = tuple(name if name in needed else "" for name in node.outputs)
                kept.append(replace(node, outputs=named))
                needed.update(node.reads())
        return Body(self.inputs, tuple(reversed(kept)), tuple(outputs))


class Declared(NamedTuple):
    """An input or an output of a model."""

    type: str
    shape: tuple[int | str, ...] | None  # A free length has a name, which may be empty.


class Weight(NamedTuple):
    key: str  # in the model's state_dict
    type: str  # in which the graph reads it. A parameter itself is always float32
    shape: Shape
    trains: bool


@dataclass(frozen=True, eq=False)
class Graph:
    body: Body
    declared: dict[str, Declared]  # for each input, and for the outputs where the file says
    constants: dict[str, Array]  # small values, which stay on the host
    weights: dict[str, Weight]

    def computing(self, outputs: Sequence[str]) -> "Graph":
        body = self.body.computing(outputs)
        read = set(body.reads())
        constants = {name: value for name, value in self.constants.items() if name in read}
        weights = {name: weight for name, weight in self.weights.items() if name in read}
        return Graph(body, self.declared, constants, weights)
