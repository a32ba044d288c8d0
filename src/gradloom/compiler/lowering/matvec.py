"""Matvecs of one vector, posed as one problem for the schedules."""

import functools
from collections.abc import Callable, Iterable

from gradloom.compiler.enclosure import opened
from gradloom.compiler.lowering.evaluate import Evaluator, reduction_of
from gradloom.compiler.lowering.paging import Memory
from gradloom.compiler.lowering.row_program import given
from gradloom.compiler.queries import is_row_reduction, matvec_operands
from gradloom.dtypes import DType
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, unflatten
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Matvec, StreamedMatrix, VectorReducer


def matvec(
    builder: Builder,
    products: list[Node],
    sources: dict[Node, Memory],
    store: Callable[[Index, list[Value]], None],
) -> Matvec:
    (vector,) = opened(products[0].attribute, matvec_operands(products[0])[1])

    def prepare(reduce: VectorReducer) -> Callable[[Index], Value]:
        totals: dict[Node, Callable[[], Value]] = {}
        loads = Evaluator(builder, sources, totals)

        def term(reduction: Node, column: Index) -> Value:
            return loads.value(reduction.operands[0], (ZERO, column, ZERO))

        for node in filter(is_row_reduction, topological_order([vector])):
            totals[node] = given(reduce(reduction_of(builder, node), functools.partial(term, node)))
        return lambda column: loads.value(vector, unflatten(column, vector.shape))

    def fetch(size: int, nodes: Iterable[Node], at: Index) -> None:
        """A tensor of just this size is probably read in order."""
        for node in nodes:
            if node in sources and node.size == size:
                sources[node].load_once(at)

    for_vector = topological_order([vector])
    for_rows = [node for node in sources if node not in topological_order(products)]
    matrices = [_streamed(builder, sources, x, vector.size) for x in products]
    rows, k = products[0].size, vector.size
    fetches = functools.partial(fetch, k, for_vector), functools.partial(fetch, rows, for_rows)
    return Matvec(rows, k, matrices, prepare, store, *fetches)


def _streamed(
    builder: Builder, sources: dict[Node, Memory], product: Node, k: int
) -> StreamedMatrix:
    elements, *scales = matvec_operands(product)[0]
    memory, columns = sources[behind_reshapes(elements)], elements.shape[1]
    row_words = columns * elements.dtype.size // 4
    words = Memory(builder, memory.name, DType.INT32, product.size * row_words)
    groups = scales[0].shape[1] if scales else 0

    def scale(row: Index, group: Index) -> Value:
        return sources[behind_reshapes(scales[0])].load_once(row * groups + group)

    return StreamedMatrix(
        elements.dtype,
        k // groups if groups else None,
        load=lambda row, column: memory.load(row * columns + column),
        load_words=lambda row, word: words.load(row * row_words + word),
        scale=scale,
    )
