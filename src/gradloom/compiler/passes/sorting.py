"""Turns an argsort into a merge sort: a kernel sorts short runs, and each later one merges pairs.

A run holds (key, position) pairs. Where only the first k positions are wanted, as in topk, every
run is cut to k pairs, so the kernels after the first few have almost nothing left to read.
"""

from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import INT32_MAX, DType
from gradloom.graph import build
from gradloom.graph.attributes import RunSorting
from gradloom.graph.node import Node, behind_views
from gradloom.graph.ops import Op
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide, power_of_two_above
from gradloom.schedules.rank_sort import LONGEST_RANK_SORT


def stored(x: Node) -> Node:
    """The same values, read from memory."""
    source = behind_views(x)
    return x if source.op is Op.INPUT or source.is_copy else build.copy_of(x)


def _merge_sort(node: Node, longest_run: int) -> Node:
    if node.op is not Op.ARGSORT:
        return node
    (x,) = node.operands
    (rows, length), wanted = x.shape, node.shape[1]
    x = stored(x)  # every comparison must see the same bits of an element
    run = length if length <= LONGEST_RANK_SORT else min(power_of_two_above(length), longest_run)
    shape = (rows, ceiling_divide(length, run), min(run, wanted), 2)
    runs = Node(Op.SORT_RUNS, (x,), shape, DType.INT32, RunSorting(run, node.attribute))
    while (count := runs.shape[1]) > 1:
        # A merge is stable, so a last run of the largest key stays behind every real element.
        runs = build.pad(runs, [(0, 0), (0, count % 2), (0, 0), (0, 0)], INT32_MAX)
        shape = (rows, ceiling_divide(count, 2), min(2 * runs.shape[2], wanted), 2)
        runs = Node(Op.MERGE_RUNS, (runs,), shape, DType.INT32)
    positions = build.strided_slice(runs, [range(rows), range(1), range(wanted), range(1, 2)])
    return build.reshape(positions, node.shape)


def expand_sorts(results: Sequence[Node], target: Target) -> list[Node]:
    longest_run = family_for(target.capabilities).sorted_run
    return rewrite(results, lambda node: _merge_sort(node, longest_run))
