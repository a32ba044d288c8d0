"""Poses block statistics as a problem of their own, or as part of another kernel's epilogue."""

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.paging import Memory
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, flatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules import family_for
from gradloom.schedules.problems import Columns, Moments, Reduction
from gradloom.schedules.statistics import Statistics, Summary


def _store(memories: dict[Node, Memory], block: Index, column: Index, summary: Summary) -> None:
    """The blocks are numbered through all of `outer`, and each root takes its own values."""
    values = iter(summary)
    for root, memory in memories.items():
        outer, own = divmod(block, root.shape[-1])
        for number in range(root.shape[0]):
            memory.store(flatten((Index(number), outer, column, own), root.shape), next(values))


def fused_statistics(memories: dict[Node, Memory]) -> Statistics:
    """`memories` has the roots, in the order of their terms."""
    (rows,) = {root.attribute.rows for root in memories}
    has_spread = tuple(root.op is Op.BLOCK_MOMENTS for root in memories)
    return Statistics(rows, has_spread, lambda *given: _store(memories, *given))


def lower_block_statistics(
    builder: Builder, root: Node, loads: Evaluator, memories: dict[Node, Memory]
) -> None:
    (x,), rows, family = root.operands, root.attribute.rows, family_for(builder.capabilities)
    (outer, length, inner), blocks = x.shape, root.shape[-1]

    def load_term(block: Index, row: Index, column: Index) -> list[Value]:
        return [loads.value(x, (block // blocks, block % blocks * rows + row, column))]

    def store_moments(outer: Index, block: Index, column: Index, moments: list[Value]) -> None:
        centre, error, squares = moments
        values = moments if root.shape[0] == len(moments) else [centre + error, squares]
        _store(memories, outer * blocks + block, column, values)

    if root.op is Op.BLOCK_SUMS:  # they were meant for an epilogue, which could not take them
        adding = Reduction(builder.constant(0, Type.FLOAT), Value.__add__)
        sums = Columns(
            outer * blocks, rows, inner, [adding], load_term, lambda *at: _store(memories, *at)
        )
        family.columns(builder, sums)
    else:
        moments = Moments(outer, length, inner, rows, lambda *at: loads.value(x, at), store_moments)
        family.moments(builder, moments)
