"""Turns a fused group into a routine, by posing it as a problem for a schedule."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from gradloom.compiler.attention import lower_attention
from gradloom.compiler.evaluate import Evaluator, reduction_of
from gradloom.compiler.factors import as_factor
from gradloom.compiler.fuse import Kind, kind_of, leader_of
from gradloom.compiler.inline import is_row_reduction
from gradloom.compiler.limits import Memory, in_pieces
from gradloom.compiler.split import matmul_shape
from gradloom.dtypes import DType, Shape
from gradloom.graph.node import Graph, Node, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Coordinates, Index, flatten, reshape, unflatten
from gradloom.kernel.language import Routine, Value
from gradloom.schedules import family_for, tensor_core
from gradloom.schedules.problems import Columns, Map, Matmul, Row, Rows, Scatter

_NAMED_MAPS = 3


class Recipe(NamedTuple):
    """A group without its place in the whole graph. Equal layers have equal recipes.

    The graph's outputs are the roots. Tensors are numbered: first its inputs, then the results
    that do not overwrite one.
    """

    graph: Graph
    stores: tuple[int | None, ...]  # for each root, the tensor that it is stored in
    types: tuple[DType, ...]  # how each tensor is stored


def lower(recipe: Recipe, capabilities: Capabilities) -> list[Routine]:
    """Routines that do the recipe's work between them. Usually there is one."""
    return in_pieces(lambda only: _Lowering(recipe, capabilities, only).routine(), capabilities)


class _Lowering:
    def __init__(self, recipe: Recipe, capabilities: Capabilities, only: range | None) -> None:
        self._nodes = recipe.graph.nodes()
        self._roots = [self._nodes[step] for step in recipe.graph.outputs]
        self._leader = leader_of(self._roots)
        self._family = family_for(capabilities)
        self._builder = Builder(self._name(), capabilities, only)
        inputs = (node for node in self._nodes if node.op is Op.INPUT)
        self._sources = {
            node: Memory(self._builder, number, recipe.types[number], node.size)
            for number, node in enumerate(inputs)
        }
        self._targets = {
            root: Memory(self._builder, number, recipe.types[number], root.size)
            for root, number in zip(self._roots, recipe.stores, strict=True)
            if number is not None
        }
        self._loads = Evaluator(self._builder, self._sources)

    def _name(self) -> str:
        leader, kind = self._leader, kind_of(self._leader)
        if kind is Kind.MATMUL:
            sizes: Shape = matmul_shape(leader)
        else:
            sizes = leader.operands[0].shape if kind in (Kind.ROWS, Kind.COLUMNS) else leader.shape
        steps = [node.op.name for node in self._nodes if node.op in MAPS or node in self._roots]
        steps = [step.removeprefix(f"{kind.name}_") for step in steps if step != kind.name]
        steps = list(dict.fromkeys(steps))[:_NAMED_MAPS]
        extents = "x".join(str(extent) for extent in sizes if extent > 1) or "1"
        return "_".join([kind.name, extents, *steps]).lower()

    def routine(self) -> Routine:
        {
            Kind.MAP: self._map,
            Kind.ROWS: self._rows,
            Kind.COLUMNS: self._columns,
            Kind.MATMUL: self._matmul,
            Kind.SCATTER: self._scatter,
            Kind.ATTENTION: self._attention,
        }[kind_of(self._leader)]()
        return self._builder.routine

    def _finish(self, at: Coordinates, shape: Shape, led: Value | None = None) -> None:
        """Compute the roots at one element of `shape`, given the leader's value, and store them."""
        known: dict[Node, Callable[[], Value]] = {}
        evaluator = Evaluator(self._builder, self._sources, known)
        for root in self._roots:
            own = reshape(at, shape, root.shape)
            value = (
                led if led is not None and root is self._leader else evaluator.compute(root, own)
            )
            known[root] = _given(_as_stored(self._targets, root, value))
        # Only now, because a root may overwrite what another reads.
        for root, target in self._targets.items():
            target.store(flatten(at, shape), known[root]())

    def _map(self) -> None:
        size = self._leader.size
        # Rows end where some operand's elements stop being contiguous.
        lengths = [
            next((extent for extent in reversed(node.shape) if extent > 1), 1)
            for node in self._nodes
            if node.size == size and node.operands and not _keeps_order(node)
        ]
        columns = math.gcd(*lengths) if lengths else size
        shape = (size // columns, columns)
        problem = Map(*shape, lambda row, column: self._finish((row, column), shape))
        self._family.map(self._builder, problem)

    def _columns(self) -> None:
        leader = self._leader
        (x,) = leader.operands
        outer, length, inner = x.shape
        problem = Columns(
            outer,
            length,
            inner,
            reduction_of(self._builder, leader),
            lambda *at: self._loads.value(x, at),
            lambda outer, column, total: self._finish((outer, column), leader.shape, total),
        )
        self._family.columns(self._builder, problem)

    def _matmul(self) -> None:
        leader, shape = self._leader, matmul_shape(self._leader)

        def store(batch: Index, row: Index, column: Index, total: Value) -> None:
            self._finish((*unflatten(batch, leader.shape[:-2]), row, column), leader.shape, total)

        a, b = leader.operands
        is_narrow = leader.attribute is not None
        left = as_factor(self._builder, self._sources, a, depth_axis=-1, is_narrow=is_narrow)
        right = as_factor(self._builder, self._sources, b, depth_axis=-2, is_narrow=is_narrow)
        if not is_narrow:
            self._family.matmul(self._builder, Matmul(shape, left, right, store))
        else:
            problem = Matmul(shape, left, right, store, leader.attribute.part_depth)
            tensor_core.schedule_matmul(self._builder, problem)

    def _attention(self) -> None:
        lower_attention(self._builder, self._roots, self._sources, self._targets)

    def _scatter(self) -> None:
        leader = self._leader
        (values, indices), result = leader.operands, self._targets[leader]
        parts, count, width = values.shape
        problem = Scatter(
            parts,
            count,
            leader.shape[1],
            width,
            target=lambda *at: self._loads.value(indices, at),
            load=lambda *at: self._loads.value(values, at),
            read=lambda *at: result.load(flatten(at, leader.shape)),
            write=lambda part, row, column, value: result.store(
                flatten((part, row, column), leader.shape), value
            ),
        )
        self._family.scatter(self._builder, problem)

    def _rows(self) -> None:
        rows, columns, _ = self._leader.operands[0].shape
        program = _RowProgram(self._builder, self._roots, self._sources, self._targets)
        self._family.rows(self._builder, Rows(rows, columns, program.run))


def _given(value: Value) -> Callable[[], Value]:
    return lambda: value


def _as_stored(targets: dict[Node, Memory], root: Node, value: Value) -> Value:
    return targets[root].as_stored(value) if root in targets else value


def _keeps_order(node: Node) -> bool:
    is_scalar = node.op is Op.BROADCAST and node.operands[0].size == 1
    return node.op in MAPS or node.op in ORDER_KEEPING_VIEWS or node.op is Op.RANDOM or is_scalar


class _RowProgram:
    """Roots have a value an element or one a row. Independent reductions share a pass."""

    def __init__(
        self,
        builder: Builder,
        roots: list[Node],
        sources: dict[Node, Memory],
        targets: dict[Node, Memory],
    ) -> None:
        self._builder, self._sources, self._targets = builder, sources, targets
        self._shape = next(filter(is_row_reduction, roots)).operands[0].shape[:2]
        self._per_row = [root for root in roots if root.size == self._shape[0]]
        self._per_element = [root for root in roots if root.size != self._shape[0]]
        self._row_values: dict[Node, Callable[[], Value]] = {}
        # How many passes must have ended before each node is known.
        self._passes: dict[Node, int] = {}
        for node in topological_order(roots):
            before = max((self._passes[operand] for operand in node.operands), default=0)
            self._passes[node] = before + is_row_reduction(node)

    def run(self, row: Row) -> None:
        for done in range(max(self._passes.values()) + 1):
            ready = [root for root in self._per_row if self._passes[root] == done]
            if reductions := list(filter(is_row_reduction, ready)):
                totals = row.reduce(
                    [reduction_of(self._builder, root) for root in reductions],
                    functools.partial(self._terms, row, reductions),
                )
                self._row_values.update(zip(reductions, map(_given, totals), strict=True))
            for root in ready:
                if root not in reductions:
                    evaluator = Evaluator(self._builder, self._sources, self._row_values)
                    value = evaluator.compute(root, unflatten(row.number, root.shape))
                    self._row_values[root] = _given(_as_stored(self._targets, root, value))
        if any(root in self._targets for root in self._per_element):
            row.each(functools.partial(self._element, row))
        if stored := [root for root in self._per_row if root in self._targets]:
            row.once(lambda: self._store({x: self._row_values[x]() for x in stored}, row.number))

    def _evaluator(self, row: Row, column: Index) -> Evaluator:
        known = dict(self._row_values)
        evaluator = Evaluator(self._builder, self._sources, known)

        def element_of(root: Node) -> Value:
            at = reshape((row.number, column), self._shape, root.shape)
            compute = functools.partial(evaluator.compute, root, at)
            value = self._builder.remember((root, at), lambda: row.keep(root, column, compute))
            return _as_stored(self._targets, root, value)

        known.update((root, functools.partial(element_of, root)) for root in self._per_element)
        return evaluator

    def _terms(self, row: Row, reductions: list[Node], column: Index) -> list[Value]:
        evaluator = self._evaluator(row, column)
        return [evaluator.value(x.operands[0], (row.number, column, ZERO)) for x in reductions]

    def _element(self, row: Row, column: Index) -> Callable[[], None]:
        evaluator = self._evaluator(row, column)
        values = {x: evaluator.value(x, ()) for x in self._per_element if x in self._targets}
        return lambda: self._store(values, flatten((row.number, column), self._shape))

    def _store(self, values: dict[Node, Value], position: Index) -> None:
        for root, value in values.items():
            self._targets[root].store(position, value)
