"""What two traces of a function have in common, with a variable for all in which they differ.

The function's Python may do anything with a length, so it is traced at each new one. A template
then recognises the trace as one more of its own, and reads the variables' values from it. Besides
lengths, those are the *numbers* that the function derived from them: a mean's divisor, or the
start of `x[:, -1]`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradloom.compiler.dynamic.factors import (
    CannotPad,
    Factors,
    Variable,
    infer_factors,
    is_varying,
)
from gradloom.compiler.dynamic.outline import outline
from gradloom.dtypes import FLOATS, DType, Scalar
from gradloom.graph import build
from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op


class Number(NamedTuple):
    """A number in a node's attribute that differs between traces."""

    is_float: bool
    values: tuple[Any, Any]  # in the two traces. Numbers with equal values are taken to be one


class Values(NamedTuple):
    """All that sets one trace apart from the others of its template."""

    extents: dict[Variable, int]
    numbers: dict[Number, Scalar]


def _numbers_in(node: FlatNode) -> tuple[Sequence[Any], object]:
    """The node's attribute in two parts: the numbers that may vary, and what may not."""
    attribute = node.attribute
    match node.op:
        case Op.CONSTANT:
            return [attribute], None
        case Op.SLICE:
            return [start for start, _ in attribute], [step for _, step in attribute]
        case Op.PAD:
            return attribute[0], attribute[1]
        case Op.CHECK_INDEX:
            return [attribute.limit], attribute.kind
    return [], attribute


def _skeleton(node: FlatNode) -> tuple[Op, tuple[int, ...], int, DType, object]:
    return node.op, node.operands, len(node.shape), node.dtype, _numbers_in(node)[1]


def extent_of(factors: Factors, extents: Mapping[Variable, int]) -> int:
    return math.prod(x if isinstance(x, int) else extents[x] for x in factors)


def have_same_operations(first: Graph, second: Graph) -> bool:
    """Whether they differ at most in lengths, and in numbers that may come from lengths."""
    if first[1:] != second[1:] or len(first.flat_nodes) != len(second.flat_nodes):
        return False
    ones, others = outline(first), outline(second)
    return len(ones) == len(others) and all(
        one == other or _skeleton(one) == _skeleton(other)
        for one, other in zip(ones, others, strict=True)
    )


def have_same_shapes(first: Graph, second: Graph) -> bool:
    if len(first.flat_nodes) != len(second.flat_nodes):
        return False
    pairs = zip(first.flat_nodes, second.flat_nodes, strict=True)
    return all(one.shape == other.shape for one, other in pairs)


class Template:
    def __init__(self, graph: Graph, other: Graph) -> None:
        """The two have the same operations. It raises CannotPad."""
        self.graph, self.nodes = graph, outline(graph)
        others = outline(other)
        if any(0 in node.shape for node in (*self.nodes, *others)):
            raise CannotPad("a tensor is empty")
        self.axes = [tuple(axes) for axes in infer_factors(self.nodes, others)]
        # For each node that differs, the numbers in its attribute. Most of those are still fixed.
        self.numbers: dict[int, list[Any]] = {}
        # For each variable, a node's place and axis that has only this variable, and the multiple.
        self._witnesses: dict[Variable, tuple[int, int, int]] = {}
        for place, (node, twin) in enumerate(zip(self.nodes, others, strict=True)):
            if node == twin:
                continue
            is_float = node.op is Op.CONSTANT and node.dtype in FLOATS
            pairs = zip(_numbers_in(node)[0], _numbers_in(twin)[0], strict=True)
            self.numbers[place] = [x[0] if x[0] == x[1] else Number(is_float, x) for x in pairs]
            for axis, factors in enumerate(self.axes[place]):
                if len(variables := [x for x in factors if isinstance(x, Variable)]) == 1:
                    multiple = extent_of(factors, {variables[0]: 1})
                    self._witnesses.setdefault(variables[0], (place, axis, multiple))
        self.variables = list(self._witnesses)
        found = (x for own in self.numbers.values() for x in own if isinstance(x, Number))
        self.varying_numbers = list(dict.fromkeys(found))
        # `match` runs at every new length, so it works out each kind of shape only once.
        self._kinds = list(dict.fromkeys(self.axes[place] for place in self.numbers))
        kinds = {axes: kind for kind, axes in enumerate(self._kinds)}
        self._fixed = [(at, node) for at, node in enumerate(self.nodes) if at not in self.numbers]
        self._differing = [
            (place, kinds[self.axes[place]], own, any(isinstance(x, Number) for x in own))
            for place, own in self.numbers.items()
        ]

    def varies(self, place: int) -> bool:
        return any(map(is_varying, self.axes[place]))

    def match(self, graph: Graph) -> Values | None:
        """The values that turn the template into `graph`, if there are any."""
        if graph[1:] != self.graph[1:] or len(nodes := outline(graph)) != len(self.nodes):
            return None
        extents = {}
        for variable, (place, axis, multiple) in self._witnesses.items():
            if axis >= len(nodes[place].shape) or nodes[place].shape[axis] < multiple:
                return None
            extents[variable] = nodes[place].shape[axis] // multiple
        shapes = [tuple(extent_of(x, extents) for x in axes) for axes in self._kinds]
        numbers: dict[Number, Scalar] = {}
        if any(nodes[place] != node for place, node in self._fixed):
            return None
        for place, kind, expected, has_numbers in self._differing:
            node, own = nodes[place], self.nodes[place]
            if not has_numbers:
                if node != (own.op, own.operands, shapes[kind], own.dtype, own.attribute):
                    return None
                continue
            if node.shape != shapes[kind] or _skeleton(node) != _skeleton(own):
                return None
            for number, given in zip(expected, _numbers_in(node)[0], strict=True):
                if isinstance(number, Number):
                    value = build.decode(given, node.dtype) if node.op is Op.CONSTANT else given
                    if numbers.setdefault(number, value) != value:
                        return None
                elif number != given:
                    return None
        return Values(extents, numbers)
