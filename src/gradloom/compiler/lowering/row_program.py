"""Row programs: reductions along rows and the maps around them as one kernel, as in a softmax."""

import functools
import math
from collections.abc import Callable

from gradloom.compiler.fusion.kinds import is_in_rows
from gradloom.compiler.lowering.evaluate import Evaluator, reduction_of
from gradloom.compiler.lowering.paging import Memory
from gradloom.compiler.queries import is_row_reduction
from gradloom.dtypes import HALVES
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, flatten, reshape, unflatten
from gradloom.kernel.values import Value
from gradloom.schedules.problems import ColumnSums, Row, Rows


def given(value: Value) -> Callable[[], Value]:
    return lambda: value


def as_stored(root_memories: dict[Node, Memory], root: Node, value: Value) -> Value:
    return root_memories[root].as_stored(value) if root in root_memories else value


class RowProgram:
    """Orders a group's roots into passes over one row. Independent reductions share a pass.

    A root has one value for each element, or one for each row, or is a partial column sum.
    """

    def __init__(
        self,
        builder: Builder,
        roots: list[Node],
        sources: dict[Node, Memory],
        root_memories: dict[Node, Memory],
    ) -> None:
        self._builder, self._sources, self._root_memories = builder, sources, root_memories
        self._shape = next(filter(is_in_rows, roots)).operands[0].shape[:2]
        self._column_sums = [root for root in roots if root.op is Op.PARTIAL_COLUMN_SUM]
        others = [root for root in roots if root.op is not Op.PARTIAL_COLUMN_SUM]
        self._per_row = [root for root in others if root.size == self._shape[0]]
        self._per_element = [root for root in others if root.size != self._shape[0]]
        self._row_values: dict[Node, Callable[[], Value]] = {}
        # How many passes must have ended before each node is known.
        self._passes: dict[Node, int] = {}
        for node in topological_order(roots):
            before = max((self._passes[operand] for operand in node.operands), default=0)
            self._passes[node] = before + is_row_reduction(node)

    def problem(self) -> Rows:
        rows, columns = self._shape
        if not self._column_sums:
            large = [x.dtype in HALVES for x in self._sources if x.size >= rows * columns]
            return Rows(rows, columns, self._run, reads_one_half=large == [True])

        def store(root: Node, block: Index, column: Index, total: Value) -> None:
            self._root_memories[root].store(block * columns + column, total)

        column_sums = ColumnSums(
            self._column_sums[0].attribute, [functools.partial(store, x) for x in self._column_sums]
        )
        return Rows(rows, columns, self._run, column_sums)

    def _run(self, row: Row) -> None:
        row.fetch(functools.partial(self._fetch, row))
        for done in range(max(self._passes.values()) + 1):
            ready = [root for root in self._per_row if self._passes[root] == done]
            if reductions := list(filter(is_row_reduction, ready)):
                totals = row.reduce(
                    [reduction_of(self._builder, root) for root in reductions],
                    functools.partial(self._terms, row, reductions),
                )
                self._row_values.update(zip(reductions, map(given, totals), strict=True))
            for root in ready:
                if root not in reductions:
                    evaluator = Evaluator(self._builder, self._sources, self._row_values)
                    value = evaluator.compute(root, unflatten(row.number, root.shape))
                    self._row_values[root] = given(as_stored(self._root_memories, root, value))
        if self._column_sums:
            row.add_to_column_sums(functools.partial(self._terms, row, self._column_sums))
        if any(root in self._root_memories for root in self._per_element):
            row.each(functools.partial(self._element, row))
        if stored := [root for root in self._per_row if root in self._root_memories]:
            row.once(lambda: self._store({x: self._row_values[x]() for x in stored}, row.number))

    def _fetch(self, row: Row, column: Index) -> None:
        """Start loading each input as large as the matrix, which is probably read in row order."""
        for source in self._sources:
            if source.size == math.prod(self._shape):
                at = reshape((row.number, column), self._shape, source.shape)
                Evaluator(self._builder, self._sources).value(source, at)

    def _evaluator(self, row: Row, column: Index) -> Evaluator:
        known = dict(self._row_values)
        evaluator = Evaluator(self._builder, self._sources, known)

        def element_of(root: Node) -> Value:
            at = reshape((row.number, column), self._shape, root.shape)
            compute = functools.partial(evaluator.compute, root, at)
            value = self._builder.remember((root, at), lambda: row.keep(root, column, compute))
            return as_stored(self._root_memories, root, value)

        known.update((root, functools.partial(element_of, root)) for root in self._per_element)
        return evaluator

    def _terms(self, row: Row, reductions: list[Node], column: Index) -> list[Value]:
        evaluator = self._evaluator(row, column)
        return [evaluator.value(x.operands[0], (row.number, column, ZERO)) for x in reductions]

    def _element(self, row: Row, column: Index) -> Callable[[], None]:
        evaluator = self._evaluator(row, column)
        values = {x: evaluator.value(x, ()) for x in self._per_element if x in self._root_memories}
        return lambda: self._store(values, flatten((row.number, column), self._shape))

    def _store(self, values: dict[Node, Value], position: Index) -> None:
        for root, value in values.items():
            self._root_memories[root].store(position, value)
