"""The kinds of kernel, and which kind each node needs."""

import enum

from gradloom.compiler.queries import is_row_reduction
from gradloom.graph.node import Node
from gradloom.graph.ops import DIRECT_CONVOLUTIONS, FLASH_ATTENTIONS, REDUCTIONS, SCANS, Op

# A column reduction this short is unrolled, and then inlines like any map.
_LONGEST_INLINE_REDUCTION = 32


class Kind(enum.Enum):
    MAP = enum.auto()
    ROWS = enum.auto()
    COLUMNS = enum.auto()
    MOMENTS = enum.auto()
    MATMUL = enum.auto()
    MATVEC = enum.auto()
    DIRECT = enum.auto()
    TRANSFORM = enum.auto()
    WINOGRAD = enum.auto()
    SCATTER = enum.auto()
    SORT = enum.auto()
    SEGMENT = enum.auto()
    ATTENTION = enum.auto()
    WRITE = enum.auto()
    CACHED_ATTENTION = enum.auto()
    LOOP = enum.auto()


_KINDS = {
    Op.MATMUL: Kind.MATMUL,
    Op.MATVEC: Kind.MATVEC,
    Op.TRANSFORM: Kind.TRANSFORM,
    Op.WINOGRAD: Kind.WINOGRAD,
    Op.WINOGRAD_FILTER_GRADIENT: Kind.WINOGRAD,
    Op.SCATTER_ADD: Kind.SCATTER,
    Op.SORT_RUNS: Kind.SORT,
    Op.MERGE_RUNS: Kind.SORT,
    Op.SEGMENT_SCAN: Kind.SEGMENT,
    Op.SEGMENT_END: Kind.SEGMENT,
    Op.WRITE_ROWS: Kind.WRITE,
    Op.CACHED_ATTENTION: Kind.CACHED_ATTENTION,
    Op.PARTIAL_COLUMN_SUM: Kind.ROWS,
    Op.BLOCK_SUMS: Kind.MOMENTS,
    Op.BLOCK_MOMENTS: Kind.MOMENTS,
    **dict.fromkeys(DIRECT_CONVOLUTIONS, Kind.DIRECT),
    **dict.fromkeys(FLASH_ATTENTIONS, Kind.ATTENTION),
    **dict.fromkeys(SCANS, Kind.LOOP),
}
_MAKERS = (Kind.MATMUL, Kind.DIRECT)  # sums that have a schedule of their own may join these


def is_inline_reduction(node: Node) -> bool:
    if node.op not in REDUCTIONS:
        return False
    _, length, inner = node.operands[0].shape
    return inner > 1 and length <= _LONGEST_INLINE_REDUCTION


def needs_own_schedule(node: Node) -> bool:
    """Whether the node cannot be computed one element at a time inside another kernel."""
    return not is_inline_reduction(node) if node.op in REDUCTIONS else node.op in _KINDS


def is_in_rows(node: Node) -> bool:
    """Whether a row program computes the node, from an operand [rows, columns, 1]."""
    return is_row_reduction(node) or node.op is Op.PARTIAL_COLUMN_SUM


def kind_of(root: Node) -> Kind:
    if not needs_own_schedule(root):
        return Kind.MAP
    return Kind.ROWS if is_row_reduction(root) else _KINDS.get(root.op, Kind.COLUMNS)


def leader_of(roots: list[Node]) -> Node:
    """The root that decides a group's schedule. The other roots are computed around it."""
    scheduled = filter(needs_own_schedule, roots)
    return min(scheduled, key=lambda root: kind_of(root) not in _MAKERS, default=roots[0])
