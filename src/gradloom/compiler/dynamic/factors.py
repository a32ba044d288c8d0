"""Finds what varies in a function's shapes, by comparing two of its traces.

An axis is a product of *factors*, outermost first, each a number or a `Variable`. A batch of 16
sequences that is reshaped to rows has the axis (16, length). Each variable is padded by itself, so
that axis has padding after every sequence, and the reshape still moves no element.

This is type inference by unification. Axes that an operation pairs up are joined in one class, and
reshapes carry factors from class to class.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradloom.graph.attention import GRADIENTS
from gradloom.graph.node import FlatNode
from gradloom.graph.ops import ATTENTIONS, CONVOLUTIONS, MAPS, POOLINGS, REDUCTIONS, VIEWS, Op


class CannotPad(Exception):
    """The two traces have no padded graph in common. Each then gets a plan of its own."""


@dataclass(frozen=True, eq=False)
class Variable:
    extents: tuple[int, int]  # in the two traces


Factors: TypeAlias = tuple[int | Variable, ...]  # no 1s, and no two numbers side by side
_Axis: TypeAlias = tuple[int, int]  # a node's place, and the number of one of its axes

_POSITIONAL = MAPS | VIEWS - {Op.RESHAPE, Op.TRANSPOSE} | POOLINGS | {Op.CONCATENATE}
_ATTENTION_AXES = ["bhqs", "bhks", "bhkv", "bhqk", "bhqk", "bhqv", "bhqv"]


def joined(axes: Sequence[Factors]) -> Factors:
    """The factors of the one axis into which `axes` would be flattened."""
    factors: list[int | Variable] = []
    for factor in (factor for axis in axes for factor in axis):
        if isinstance(factor, int) and factors and isinstance(factors[-1], int):
            factors[-1] *= factor
        else:
            factors.append(factor)
    return tuple(factors)


def is_varying(factors: Factors) -> bool:
    return len(factors) > 1 or (bool(factors) and not isinstance(factors[0], int))


def is_prefix(factors: Factors) -> bool:
    """Whether all the padding comes after all the real elements."""
    return all(isinstance(factor, int) for factor in factors[1:])


def _subscripts(node: FlatNode) -> tuple[Sequence[object], Sequence[Sequence[object]]]:
    """As in einsum, a name for each axis of the result and of each operand."""
    op, axes = node.op, range(len(node.shape))
    if op in _POSITIONAL:
        return axes, [axes] * len(node.operands)
    if op in REDUCTIONS:
        return "oi", ["oli"]
    if op in ATTENTIONS:
        result = "bhqv" if op is Op.ATTENTION else _ATTENTION_AXES[GRADIENTS.index(op)]
        return result, _ATTENTION_AXES
    if op in CONVOLUTIONS:
        return ("", [axes, axes]) if op is Op.CONVOLUTION_WEIGHT_GRADIENT else (axes, [axes])
    match op:
        case Op.TRANSPOSE:
            return node.attribute, [axes]
        case Op.MATMUL:
            return [*axes[:-2], *"mn"], [[*axes[:-2], *"mk"], [*axes[:-2], *"kn"]]
        case Op.ARGSORT:
            return axes, [axes]
        case Op.GATHER:
            return "cw", ["rw", "c"]
        case Op.SCATTER_ADD:
            return "prw", ["pcw", "pc"]
    return (), []


def _named_axes(nodes: Sequence[FlatNode], place: int) -> Iterator[tuple[object, _Axis]]:
    """The axes that the node at `place` involves. Those with one name belong together."""
    node = nodes[place]

    def named(at: int, names: Sequence[object]) -> Iterator[tuple[object, _Axis]]:
        return ((name, (at, axis)) for axis, name in enumerate(names))

    def of_value(at: int, value: int, *, is_sequence: bool) -> Iterator[tuple[object, _Axis]]:
        names = [(value, axis) for axis in range(len(nodes[at].shape) - is_sequence)]
        return named(at, ["steps", *names] if is_sequence else names)

    if node.op is Op.SCAN:
        body = node.attribute
        yield "steps", (place, 0)
        for n, (operand, own) in enumerate(zip(node.operands, body.inputs, strict=True)):
            yield from of_value(operand, n, is_sequence=0 <= n - body.carries < body.items)
            yield from of_value(own, n, is_sequence=False)
        for n in range(body.carries):
            yield from of_value(body.outputs[n], n, is_sequence=False)
    elif node.op is Op.SCAN_RESULT:
        body = nodes[node.operands[0]].attribute
        yield "steps", (node.operands[0], 0)
        yield from of_value(body.outputs[node.attribute], 0, is_sequence=False)
        yield from of_value(place, 0, is_sequence=node.attribute >= body.carries)
    else:
        result, operands = _subscripts(node)
        yield from named(place, result)
        for operand, names in zip(node.operands, operands, strict=False):
            yield from named(operand, names)


def _cut(factors: Factors, extents: Sequence[tuple[int, int]]) -> list[Factors]:
    """`factors`, shared out among the axes of a reshape's result."""
    rest, axes = list(reversed(factors)), []
    for first, second in extents:
        axis: list[int | Variable] = []
        while (first, second) != (1, 1):
            factor = rest.pop() if rest else 1
            if isinstance(factor, int):
                # The axis ends within this number, unless it still lacks a variable.
                if first == second and factor % first == 0 and factor > first:
                    rest.append(factor // first)
                    factor = first
                taken = factor, factor
            else:
                taken = factor.extents
            if taken == (1, 1) or first % taken[0] or second % taken[1]:
                raise CannotPad("a reshape cuts across an axis that varies")
            first, second = first // taken[0], second // taken[1]
            axis.append(factor)
        axes.append(tuple(axis))
    return axes


class _Inference:
    def __init__(self, nodes: Sequence[FlatNode], others: Sequence[FlatNode]) -> None:
        self._nodes = nodes
        self._extents = [
            [*zip(one.shape, other.shape, strict=True)]
            for one, other in zip(nodes, others, strict=True)
        ]
        self._varies = [one.shape != other.shape for one, other in zip(nodes, others, strict=True)]
        self._parents: dict[_Axis, _Axis] = {}  # a union-find forest of the axes that vary
        self._known: dict[_Axis, Factors] = {}  # by the root of each class
        self._variables: list[Variable] = []

    def _root(self, axis: _Axis) -> _Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents[parent]
        return axis

    def _unify(self, place: int) -> None:
        firsts: dict[object, _Axis] = {}
        for name, (at, axis) in _named_axes(self._nodes, place):
            extents = self._extents[at][axis]
            if extents[0] != extents[1]:
                first = firsts.setdefault((name, extents), (at, axis))
                self._parents[self._root((at, axis))] = self._root(first)

    def _axes_of(self, place: int) -> list[Factors] | None:
        """None while one of them is still unknown."""
        axes: list[Factors] = []
        for axis, (first, second) in enumerate(self._extents[place]):
            if first == second:
                axes.append((first,) if first > 1 else ())
            elif (known := self._known.get(self._root((place, axis)))) is None:
                return None
            else:
                axes.append(known)
        return axes

    def _carry(self, source: int, target: int) -> bool:
        """Give one side of a reshape the factors of the other, if those are known."""
        if (axes := self._axes_of(source)) is None:
            return False
        for axis, factors in enumerate(_cut(joined(axes), self._extents[target])):
            first, second = self._extents[target][axis]
            if first == second and not is_varying(factors):
                continue
            if (
                first == second
                or self._known.setdefault(self._root((target, axis)), factors) != factors
            ):
                raise CannotPad("two reshapes put the padding of one axis in different places")
        return True

    def _assumed(self, extents: tuple[int, int]) -> Factors:
        """The factors of an axis that no reshape has decided."""
        for variable in self._variables:
            multiple = extents[0] // variable.extents[0]
            if tuple(multiple * extent for extent in variable.extents) == extents:
                return (variable, multiple) if multiple > 1 else (variable,)
        self._variables.append(Variable(extents))
        return (self._variables[-1],)

    def solve(self) -> list[list[Factors]]:
        nodes, varies = self._nodes, self._varies
        unknown: dict[tuple[int, int], list[_Axis]] = defaultdict(list)
        reshapes = []
        for place, node in enumerate(nodes):
            if varies[place] or any(varies[at] for at in node.operands) or node.op is Op.SCAN:
                self._unify(place)
                if node.op is Op.RESHAPE:
                    reshapes.append((node.operands[0], place))
            for axis, extents in enumerate(self._extents[place]):
                if extents[0] != extents[1]:
                    unknown[extents].append((place, axis))
        # Short axes come first, because long ones are likely to be made of them.
        for extents in sorted(unknown):
            for root in map(self._root, unknown[extents]):
                if root not in self._known:
                    self._known[root] = self._assumed(extents)
            count = math.inf
            while len(reshapes) < count:
                count = len(reshapes)
                reshapes = [x for x in reshapes if not (self._carry(*x) or self._carry(*x[::-1]))]
        return [self._axes_of(place) or [] for place in range(len(nodes))]


def infer_factors(nodes: Sequence[FlatNode], others: Sequence[FlatNode]) -> list[list[Factors]]:
    """The factors of each axis of each node, given two outlines with the same operations."""
    return _Inference(nodes, others).solve()
