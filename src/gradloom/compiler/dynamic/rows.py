"""Rewrites an eager operation for another number of rows, if it treats each row by itself.

Most operations of a forward pass do. Their padding comes after all the real rows and never meets
them, so the rewrite needs neither masks nor a second trace, and takes microseconds.
"""

import math
from typing import NamedTuple

from gradloom.compiler.dynamic.factors import CannotPad
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Graph, Node, capture
from gradloom.graph.ops import (
    ATTENTIONS,
    CONVOLUTIONS,
    MAPS,
    ORDER_KEEPING_VIEWS,
    POOLINGS,
    REDUCTIONS,
    Op,
)

_MOST_NODES = 400  # the rewrite is recursive, and a larger graph is seldom one layer's
_BATCHED = REDUCTIONS | POOLINGS | ATTENTIONS | {Op.ARGSORT}


class RowGraph(NamedTuple):
    """Its inputs are those of the operation, and then perhaps a bool that marks each real row."""

    graph: Graph
    row_inputs: list[int]  # the numbers of the inputs that have rows. The one output has them too
    has_marks: bool
    counts_positions: bool  # a row's result depends on its number, as a random draw does


def row_counts(graph: Graph) -> list[int]:
    """What may be the number of rows: all the axes before the last, or only the first."""
    if len(graph.outputs) != 1 or len(graph.flat_nodes) > _MOST_NODES:
        return []
    shape = graph.flat_nodes[graph.outputs[0]].shape
    if not shape or any(0 in node.shape for node in graph.flat_nodes):
        return []
    counts = dict.fromkeys([math.prod(shape[:-1]) if len(shape) > 1 else shape[0], shape[0]])
    return [count for count in counts if count > 1]


class _Rewriter:
    def __init__(self, rows: int, new_rows: int) -> None:
        self._rows, self._new_rows = rows, new_rows
        self.new: dict[Node, Node] = {}
        self.marks: Node | None = None

    def _lead(self, shape: Shape) -> int:
        """How many of the first axes hold the rows. The rewrite merges them into one."""
        return next(n for n in range(1, len(shape) + 1) if math.prod(shape[:n]) % self._rows == 0)

    def by_rows(self, node: Node) -> Node:
        if node not in self.new:
            lead = self._lead(node.shape)
            first = math.prod(node.shape[:lead]) // self._rows * self._new_rows
            self.new[node] = self._rewritten(node, lead, (first, *node.shape[lead:]))
        return self.new[node]

    def _indices(self, node: Node) -> Node:
        """Zeros in the padding, which could otherwise hold an index that is out of range."""
        self.marks = self.marks or build.leaf((self._new_rows, 1), DType.BOOL)
        indices = self.by_rows(node)
        is_real = build.broadcast(self.marks, (self._new_rows, indices.size // self._new_rows))
        zeros = build.constant(0, indices.shape, indices.dtype)
        return build.apply(Op.WHERE, build.reshape(is_real, indices.shape), indices, zeros)

    def _rewritten(self, node: Node, lead: int, shape: Shape) -> Node:
        op, operands, attribute = node.op, node.operands, node.attribute

        def made(*new_operands: Node, attribute: object = attribute) -> Node:
            return Node(
                op, new_operands or tuple(map(self.by_rows, operands)), shape, node.dtype, attribute
            )

        if op is Op.CHECK_INDEX:
            return made(self._indices(operands[0]))
        if op is Op.RESHAPE:
            return build.reshape(self.by_rows(operands[0]), shape)
        if (
            not operands
            or op in MAPS
            or op in ORDER_KEEPING_VIEWS
            or (op in _BATCHED and lead == 1)
        ):
            return made()
        keeps_rows = operands[0].shape[:lead] == node.shape[:lead]
        match op:
            case Op.RANDOM:
                return made(*operands)
            case Op.BROADCAST if keeps_rows:
                return made()
            case Op.BROADCAST if math.prod(operands[0].shape[:lead]) == 1:
                return made(build.reshape(operands[0], (1, *operands[0].shape[lead:])))
            case Op.TRANSPOSE if attribute[:lead] == tuple(range(lead)):
                return made(attribute=(0, *(axis - lead + 1 for axis in attribute[lead:])))
            case Op.SLICE if keeps_rows and set(attribute[:lead]) == {(0, 1)}:
                return made(attribute=attribute[lead - 1 :])
            case Op.PAD if keeps_rows:
                return made(attribute=(attribute[0][lead - 1 :], attribute[1]))
            case Op.CONCATENATE if attribute >= lead:
                return made(attribute=attribute - lead + 1)
            case Op.MATMUL if lead <= len(node.shape) - 2:
                return made()
            case Op.MATMUL | Op.CONVOLUTION | Op.CONVOLUTION_INPUT_GRADIENT if lead == 1:
                return made(self.by_rows(operands[0]), operands[1])
            case Op.GATHER if lead == 1:
                return made(operands[0], self._indices(operands[1]))
        raise CannotPad("the rows meet")


def with_rows(graph: Graph, rows: int, new_rows: int) -> RowGraph:
    """It raises CannotPad."""
    nodes, rewriter = graph.nodes(), _Rewriter(rows, new_rows)
    output = rewriter.by_rows(nodes[graph.outputs[0]])
    old = [node for node in nodes if node.op is Op.INPUT]
    named = [rewriter.new.get(node, node) for node in old] + [rewriter.marks] * bool(rewriter.marks)
    # Naming the inputs first keeps them in their order.
    new, inputs = capture([*filter(None, named), output])
    if len(inputs) > len(named):
        raise CannotPad("an input is used both by rows and whole")
    return RowGraph(
        new._replace(outputs=new.outputs[-1:]),
        [number for number, node in enumerate(old) if node in rewriter.new],
        has_marks=rewriter.marks is not None,
        counts_positions=any(node.op in (Op.IOTA, Op.RANDOM) for node in rewriter.new),
    )


def flops_of_graph(graph: Graph) -> int:
    """Those of its products, or else one for each element."""
    nodes, total = graph.flat_nodes, 0
    for node in nodes:
        terms = 0
        if node.op is Op.MATMUL:
            terms = nodes[node.operands[0]].shape[-1]
        elif node.op in CONVOLUTIONS:
            terms = math.prod(nodes[node.operands[1]].shape[1:])
        elif node.op in ATTENTIONS:
            terms = 2 * nodes[node.operands[1]].shape[2]
        total += math.prod(node.shape) * (2 * terms + (node.op in MAPS))
    return total
