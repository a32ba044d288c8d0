"""Fills attention's heads up to whole pieces, by giving the weights around it rows of zeros.

Tensor cores need each head to start at a multiple of 8. With a head size of 60, the queries, keys,
values, result and all their gradients would each be copied. Instead the products that make and take
them work on *spread* rows, in which zeros follow every head. The weights are copied anyway.
"""

from collections.abc import Sequence

from gradloom.compiler.attention import attention_shape
from gradloom.compiler.inline import copy_of, factor_positions
from gradloom.compiler.split import matmul_shape
from gradloom.compiler.widening import corner
from gradloom.dtypes import Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import ATTENTIONS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import attention_for, tensor_core
from gradloom.schedules.problems import round_up
from gradloom.schedules.tensor_core import PIECE


def spread_heads(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    order = topological_order(results)
    attentions = (attention_shape(x) for x in order if x.op in ATTENTIONS)
    on_tensor_cores = (
        x for x in attentions if attention_for(capabilities, x) is tensor_core.ATTENTION
    )
    for size in sorted({x.size for x in on_tensor_cores if x.size % PIECE}):
        results = _Spreading(results, size).rewritten()
    return list(results)


def _is_on_tensor_cores(node: Node) -> bool:
    return node.op is Op.MATMUL and tensor_core.is_worthwhile(matmul_shape(node))


def _with_axis(shape: Shape, axis: int, *extents: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *extents, *shape[axis + 1 :])


class _Spreading:
    """For the heads of one size."""

    def __init__(self, results: Sequence[Node], size: int) -> None:
        self._results, self._order = results, topological_order(results)
        self._size, self._wide_size = size, round_up(size, PIECE)
        self._same: dict[Node, Node] = {}  # with the old node's values
        self._spread: dict[Node, Node] = {}  # along the last axis

    def rewritten(self) -> list[Node]:
        chosen = self._around_attention()
        for node in self._order:
            if _is_on_tensor_cores(node):
                self._multiply(node, node in chosen)
            elif node in chosen:
                self._spread[node] = self._on_spread_rows(node)
                self._same[node] = self._gathered(self._spread[node], -1)
            else:
                self._same[node] = self._reading_spread_rows(node)
        return [self._same[node] for node in self._results]

    # Which nodes are spread.

    def _is_attention(self, node: Node) -> bool:
        return node.op in ATTENTIONS and attention_shape(node).size == self._size

    def _has_heads(self, x: Node) -> bool:
        return bool(x.shape) and x.shape[-1] % self._size == 0

    def _keeps_heads(self, node: Node) -> bool:
        """Whether it takes each head whole from its operands, and leaves zeros as they are."""
        if not node.operands or not all(map(self._has_heads, [node, *node.operands])):
            return False
        match node.op:
            case Op.TRANSPOSE:
                return bool(node.attribute[-1] == len(node.shape) - 1)
            case Op.SLICE:
                start, step = node.attribute[-1]
                return bool(start % self._size == 0 and step == 1)
            case Op.BROADCAST:
                return node.shape[-1] == node.operands[0].shape[-1]
            case Op.ADD:  # a bias, but not a residual stream
                return any(x.op is Op.BROADCAST for x in node.operands)
        return node.op in ORDER_KEEPING_VIEWS or node.op is Op.CONCATENATE

    def _around_attention(self) -> set[Node]:
        """From the products before each attention, to the operands of those after it."""
        chosen: set[Node] = set()
        wanted: set[Node] = set()
        for node in reversed(self._order):
            if self._is_attention(node):
                wanted.update(node.operands[at] for at in factor_positions(node))
                if node.op is not Op.ATTENTION_LOG_TOTALS:
                    chosen.add(node)
            elif node in wanted and self._keeps_heads(node):
                wanted.update(node.operands)
                chosen.add(node)
            elif node in wanted and _is_on_tensor_cores(node):
                chosen.add(node)
        for node in self._order:
            if self._keeps_heads(node) and chosen.issuperset(node.operands):
                chosen.add(node)
        return chosen

    # Between the two layouts.

    def _widened(self, extent: int) -> int:
        return extent // self._size * self._wide_size

    def _with_zeros(self, x: Node, axis: int) -> Node:
        extent = x.shape[axis]
        heads = build.reshape(x, _with_axis(x.shape, axis, extent // self._size, self._size))
        widths = [(0, 0)] * len(heads.shape)
        widths[axis] = (0, self._wide_size - self._size)
        return build.reshape(
            build.pad(heads, widths), _with_axis(x.shape, axis, self._widened(extent))
        )

    def _gathered(self, x: Node, axis: int) -> Node:
        count = x.shape[axis] // self._wide_size
        heads = build.reshape(x, _with_axis(x.shape, axis, count, self._wide_size))
        heads = corner(heads, _with_axis(x.shape, axis, count, self._size))
        return build.reshape(heads, _with_axis(x.shape, axis, count * self._size))

    def _spread_rows(self, x: Node) -> Node:
        return self._spread.get(x) or self._with_zeros(self._same[x], -1)

    # New nodes.

    def _on_spread_rows(self, node: Node) -> Node:
        shape, attribute = _with_axis(node.shape, -1, self._widened(node.shape[-1])), node.attribute
        if self._is_attention(node):
            return Node(node.op, self._attention_operands(node), shape, node.dtype, attribute)
        operands = tuple(map(self._spread_rows, node.operands))
        if node.op is Op.SLICE:
            attribute = (*attribute[:-1], (self._widened(attribute[-1][0]), 1))
        elif node.op is Op.BROADCAST and behind_reshapes(operands[0]).op is Op.PAD:
            operands = (copy_of(operands[0]),)  # or each load of a bias would test for a gap
        return Node(node.op, operands, shape, node.dtype, attribute)

    def _attention_operands(self, node: Node) -> tuple[Node, ...]:
        positions, operands = factor_positions(node), enumerate(node.operands)
        return tuple(
            self._spread_rows(x) if at in positions else self._same[x] for at, x in operands
        )

    def _reading_spread_rows(self, node: Node) -> Node:
        """A node that keeps its own shape."""
        if self._is_attention(node):
            return node.with_operands(self._attention_operands(node))
        if node.op is Op.SUM and (terms := self._spread.get(node.operands[0])):
            total = Node(Op.SUM, (terms,), (node.shape[0], terms.shape[-1]), node.dtype)
            return self._gathered(total, -1)
        return node.with_operands(self._same[x] for x in node.operands) if node.operands else node

    def _spread_axes(self, factor: Node) -> tuple[bool, bool]:
        """Whether each of its last two axes is spread already."""
        is_flipped = build.is_matrix_transpose(factor) and factor.operands[0] in self._spread
        return is_flipped, factor in self._spread

    def _factor(self, x: Node, down: bool, across: bool) -> Node:
        if build.is_matrix_transpose(x):
            # The same copy then serves a product and its gradients.
            return build.transpose_matrices(self._factor(x.operands[0], across, down))
        factor = self._spread_rows(x) if across else self._same[x]
        if not down:
            return factor
        factor = self._with_zeros(factor, -2)
        # `precision` copies ragged rows. Others it would leave a view, and that loads slowly.
        return factor if factor.shape[-1] % PIECE else build.apply(Op.NARROW, factor)

    def _multiply(self, node: Node, is_chosen: bool) -> None:
        a, b = node.operands
        (rows, left_depth), (right_depth, columns) = map(self._spread_axes, node.operands)
        depth, columns = left_depth or right_depth, columns or is_chosen
        product = build.matmul(self._factor(a, rows, depth), self._factor(b, depth, columns))
        if rows:
            product = self._gathered(product, -2)
        if is_chosen:
            self._spread[node] = product
        self._same[node] = self._gathered(product, -1) if columns else product
