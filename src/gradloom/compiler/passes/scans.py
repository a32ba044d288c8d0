"""Prepares scans to run as loops of launches."""

from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.graph.scan import Scan, without_unused_results


def prune_scans(results: Sequence[Node], target: Target) -> list[Node]:
    """Dead code elimination inside scans, which are traced with all that a gradient may need."""
    return without_unused_results(results)


def add_loop_counters(results: Sequence[Node], target: Target) -> list[Node]:
    """Give each scan its counter's first value, and operands that lie in memory as they are."""

    def rule(node: Node) -> Node:
        if node.op is not Op.SCAN:
            return node
        scan: Scan = node.attribute
        first_row = build.constant(scan.length - 1 if scan.is_reversed else 0, (), DType.INT32)
        sources = map(behind_reshapes, [*node.operands, first_row])
        return node.with_operands(
            build.copy_of(x) if x.size and x.op in (Op.CONSTANT, Op.IOTA) else x for x in sources
        )

    return rewrite(results, rule)
