"""Computes with rows that are filled up to whole vectors, where products want them so.

Tensor cores need an operand's rows to be a multiple of 8 long, and a convolution loads vectors only
if its channels divide into them. A copy would cost a kernel, and whatever made the operand would
have no aligned vectors either. Here the maps and poolings that lead up to such an operand, and the
products before them, work on the *wide* rows instead. The extra columns hold any values, and are
masked where a row is reduced or multiplied.
"""

from collections.abc import Iterable, Sequence

from gradloom.compiler import convolution, pooling
from gradloom.compiler.connected import Connections
from gradloom.compiler.inline import copy_of, is_row_reduction
from gradloom.dtypes import DType, Scalar, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import round_up
from gradloom.schedules.tensor_core import PIECE

# An index from an extra column must not be reported, and a NARROW is laid out for its readers.
_BY_COLUMN = (MAPS - {Op.CHECK_INDEX, Op.NARROW}) | pooling.EXPANSIONS.keys()
_FEWEST_CHANNELS = 16  # with fewer, the extra ones would be too large a share of the work


def widen_channels(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    """For a graph that still has its convolutions."""
    if not capabilities.has_workgroups:
        return list(results)
    order = topological_order(results)
    pictures = [x for node in filter(_is_convolution, order) for x in _pictures_of(node)]
    factors = [x for x in pictures if x.shape[-1] > _FEWEST_CHANNELS]
    if capabilities.has_tensor_cores:
        return _Widening(PIECE, order, factors, results).rewritten()
    return _Widening(capabilities.lanes, order, factors, results, copies_weights=True).rewritten()


def widen_rows(results: Sequence[Node]) -> list[Node]:
    """For a graph whose products have their aligned bfloat16 copies."""
    order = topological_order(results)
    return _Widening(PIECE, order, filter(None, map(_copied, order)), results).rewritten()


def corner(x: Node, shape: Shape) -> Node:
    """The first elements along each axis."""
    return build.strided_slice(x, [*map(range, shape)])


def is_real_part(x: Node) -> bool:
    """Whether `x` leaves out no more of its operand than widening adds."""
    if x.op is not Op.SLICE or set(x.attribute) != {(0, 1)}:
        return False
    extents = zip(x.shape, x.operands[0].shape, strict=True)
    return all(wide - own < min(own, PIECE) for own, wide in extents)


def whole_rows(terms: Node) -> Node:
    """The wide rows, for a reduction's operand that is only their real columns. Else `terms`."""
    x = behind_reshapes(terms)
    if not is_real_part(x) or x.shape != (*x.operands[0].shape[:-1], terms.shape[-1]):
        return terms
    (wide,) = x.operands
    return build.reshape(wide, (*terms.shape[:-1], wide.shape[-1]))


def _padded(x: Node, shape: Shape) -> Node:
    return build.pad(x, [(0, wide - own) for wide, own in zip(shape, x.shape, strict=True)])


def _masked(x: Node, columns: int, fill: Scalar) -> Node:
    row = x.shape[-1:]
    is_real = build.apply(Op.LESS, build.iota(row), build.constant(columns, row, DType.INT32))
    otherwise = build.constant(fill, x.shape, x.dtype)
    return build.apply(Op.WHERE, build.broadcast(is_real, x.shape), x, otherwise)


def _is_regrouping(x: Node) -> bool:
    """Whether `x` is its operand's rows in their order."""
    return x.op in ORDER_KEEPING_VIEWS and x.shape[-1:] == x.operands[0].shape[-1:]


def _is_convolution(node: Node) -> bool:
    """Whether it is one without groups, or a gradient of one."""
    if node.op not in convolution.EXPANSIONS:
        return False
    first, second = node.operands
    return (first if node.op is Op.CONVOLUTION else node).shape[-1] == second.shape[-1]


def _pictures_of(node: Node) -> tuple[Node, ...]:
    """A convolution's operands, but for its weights."""
    return node.operands if node.op is Op.CONVOLUTION_WEIGHT_GRADIENT else node.operands[:1]


def _copied(node: Node) -> Node | None:
    """The node of whose rows this is an aligned bfloat16 copy, if it is one."""
    if node.op is not Op.NARROW or (padded := node.operands[0]).op is not Op.PAD:
        return None
    (x,), (starts, fill) = padded.operands, padded.attribute
    if any(starts) or any(fill) or padded.shape != (*x.shape[:-1], round_up(x.shape[-1], PIECE)):
        return None
    while _is_regrouping(x):
        x = x.operands[0]
    return x


class _Widening:
    """`factors` are the operands of products that should be wide, with zeros in the extra part."""

    def __init__(
        self,
        multiple: int,
        order: list[Node],
        factors: Iterable[Node],
        results: Sequence[Node],
        copies_weights: bool = False,
    ) -> None:
        self._multiple, self._copies_weights = multiple, copies_weights
        self._order, self._results = order, results
        self._factors = set(filter(self._can_widen, factors))
        self._same: dict[Node, Node] = {}  # with the old node's values
        self._wide: dict[Node, Node] = {}

    def rewritten(self) -> list[Node]:
        if not self._factors:
            return list(self._results)
        widened = self._connected_to_factors()
        for node in self._order:
            if node in widened:
                wide = self._widened(node)
                self._wide[node] = (
                    _masked(wide, node.shape[-1], 0) if node in self._factors else wide
                )
                self._same[node] = corner(self._wide[node], node.shape)
            else:
                self._same[node] = self._reading_wide_rows(node)
        return [self._same[node] for node in self._results]

    def _wide_shape(self, x: Node) -> Shape:
        return (*x.shape[:-1], round_up(x.shape[-1], self._multiple))

    def _keeps_columns(self, x: Node) -> bool:
        """Whether each of its columns comes from the same column of its operands."""
        return x.op in _BY_COLUMN or _is_regrouping(x)

    def _can_widen(self, x: Node) -> bool:
        if not x.shape or not x.size or x.shape[-1] % self._multiple == 0:
            return False
        makes_pictures = _is_convolution(x) and x.op is not Op.CONVOLUTION_WEIGHT_GRADIENT
        return self._keeps_columns(x) or x.op is Op.MATMUL or makes_pictures

    def _connected_to_factors(self) -> set[Node]:
        """All that shares its columns with a factor, but not with a result, which is dense."""
        maps = filter(self._can_widen, filter(self._keeps_columns, self._order))
        links = Connections((node, x) for node in maps for x in node.operands if self._can_widen(x))
        dense = links.reached_from(map(behind_reshapes, self._results))
        return links.reached_from(self._factors) - dense

    def _widened(self, node: Node) -> Node:
        shape = self._wide_shape(node)
        if _is_convolution(node):
            return self._convolution(node, shape)
        if node.op is Op.MATMUL:
            left, right = (self._same[x] for x in node.operands)
            operands = [left, self._wide_view(right)]
        else:
            operands = [self._wide.get(x) or self._filled_up(self._same[x]) for x in node.operands]
        return Node(node.op, tuple(operands), shape, node.dtype, node.attribute)

    def _reading_wide_rows(self, node: Node) -> Node:
        """A node that keeps its own shape."""
        if (copied := _copied(node)) in self._wide:
            return build.reshape(build.apply(Op.NARROW, self._wide[copied]), node.shape)
        if _is_convolution(node):
            return corner(self._convolution(node, node.shape), node.shape)
        if is_row_reduction(node) and (terms := node.operands[0]).op is Op.RESHAPE:
            (rows,), columns = terms.operands, terms.shape[1]
            if rows in self._wide and rows.shape[-1] == columns:
                rows = _masked(self._wide[rows], columns, build.identity_of(node.op, node.dtype))
                return node.with_operands([build.reshape(rows, (node.size, rows.shape[-1], 1))])
        return node.with_operands(self._same[x] for x in node.operands) if node.operands else node

    def _convolution(self, node: Node, shape: Shape) -> Node:
        """Weights are [out, *taps, in], and get zeros for the extra channels on either side."""
        first, second = (
            self._wide[x] if x in self._factors and x in self._wide else self._same[x]
            for x in node.operands
        )
        if node.op is Op.CONVOLUTION_WEIGHT_GRADIENT:
            shape = (first.shape[-1], *shape[1:-1], second.shape[-1])
        else:
            made, taken, weights = shape[-1], first.shape[-1], self._same[node.operands[1]]
            outputs, inputs = (made, taken) if node.op is Op.CONVOLUTION else (taken, made)
            second = _padded(weights, (outputs, *weights.shape[1:-1], inputs))
            if self._copies_weights and inputs > weights.shape[-1]:
                second = copy_of(second)  # whose rows are aligned
        return Node(node.op, (first, second), shape, node.dtype, node.attribute)

    def _wide_view(self, x: Node) -> Node:
        shape = self._wide_shape(x)
        is_narrowed = is_real_part(x) and x.operands[0].shape == shape
        return x.operands[0] if is_narrowed else _padded(x, shape)

    def _filled_up(self, x: Node) -> Node:
        """A map's operand with wide rows, whose loads test for the edge as little as they can."""
        shape = self._wide_shape(x)
        if x.op is Op.CONSTANT or (x.op is Op.IOTA and x.size == x.shape[-1]):
            return Node(x.op, (), shape, x.dtype, x.attribute)
        if _is_regrouping(x) and x.op is Op.RESHAPE:
            return build.reshape(self._filled_up(x.operands[0]), shape)
        if x.op is not Op.BROADCAST:
            return self._wide_view(x)
        (source,) = x.operands
        if source.shape[-1] > 1:
            source = self._filled_up(source)
            if behind_reshapes(source).op is Op.PAD:
                source = copy_of(source)  # such as a bias, which is loaded many times
        return build.broadcast(source, shape)
