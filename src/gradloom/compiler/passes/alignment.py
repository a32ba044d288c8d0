"""Alignment padding: computes on padded rows, so that products can load aligned vectors.

A kernel for matrix units fills its tiles in aligned chunks of 8 elements, and a convolution loads
vectors only if its channels divide into them. A width of 500 or a head size of 60 fits neither.
Copying each operand would cost a kernel, and the kernel that made it would have no aligned vectors
either.

So this pass pads the last axis of a whole *region*: an operand that needs it, and every node that
shares its columns, such as the maps that lead up to it. A region begins at products, whose weights
get columns of zeros, and those weights have to be copied anyway. Inside a region the padding may
hold any values. It is set to zero where a product reads it, and left out of reductions.
"""

import math
from collections.abc import Iterator, Sequence

from gradloom.compiler.passes.padded_axes import Padding
from gradloom.compiler.queries import is_row_reduction, matrix_family_of, matrix_positions
from gradloom.compiler.rewriting import Connections, Target
from gradloom.dtypes import INT32_MAX
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import (
    CONVOLUTIONS,
    FLASH_ATTENTIONS,
    MAPS,
    ORDER_KEEPING_VIEWS,
    POOLINGS,
    VIEWS,
    Op,
)
from gradloom.kernel.capabilities import Capabilities

_OF_EACH_QUERY = (Op.FLASH_LOGSUMEXP, Op.FLASH_DELTA)  # results that have no features to pad
# An index that lies in the padding must not be reported as wrong.
_COLUMN_BY_COLUMN = (MAPS - {Op.CHECK_INDEX}) | POOLINGS | ORDER_KEEPING_VIEWS | {Op.CONCATENATE}
_KEEPING_ZEROS = VIEWS | {Op.CAST, Op.ADD, Op.CONCATENATE}
_FEWEST_CHANNELS = 16  # with fewer, the padding would be too large a share of the work


def _is_ungrouped_convolution(node: Node) -> bool:
    """Whether it is a convolution without groups, or a gradient of one."""
    if node.op not in CONVOLUTIONS:
        return False
    first, second = node.operands
    return (first if node.op is Op.CONVOLUTION else node).shape[-1] == second.shape[-1]


def _untransposed(x: Node) -> Node:
    return x.operands[0] if build.is_matrix_transpose(x) else x


def _keeps_columns(node: Node, run: int) -> bool:
    """Whether each run of its columns is made from whole runs of its operands, and in order."""
    tensors = (node, *node.operands)
    if not node.operands or not all(x.shape and x.shape[-1] % run == 0 for x in tensors):
        return False
    match node.op:
        case Op.TRANSPOSE:
            return bool(node.attribute[-1] == len(node.shape) - 1)
        case Op.SLICE:
            start, step = node.attribute[-1]
            return bool(start % run == 0 and step == 1)
        case Op.BROADCAST:
            return node.shape[-1] == node.operands[0].shape[-1]
    return node.op in _COLUMN_BY_COLUMN


def _behind_column_views(x: Node, run: int) -> Node:
    while x.op in VIEWS and _keeps_columns(x, run):
        x = x.operands[0]
    return x


def _can_be_padded(node: Node, run: int) -> bool:
    """Whether the node can compute a result with padded runs of columns."""
    if node.op is Op.MATMUL:
        return node.shape[-1] % run == 0
    if node.op in FLASH_ATTENTIONS or _is_ungrouped_convolution(node):
        is_padded_inside = node.op in (*_OF_EACH_QUERY, Op.CONVOLUTION_WEIGHT_GRADIENT)
        return node.shape[-1] == run and not is_padded_inside
    # A broadcast ends a region, since a small tensor such as a mean may also feed running state.
    return node.op is not Op.BROADCAST and _keeps_columns(node, run)


def _needs(node: Node, capabilities: Capabilities) -> Iterator[tuple[Node, Padding]]:
    """The operands that the node wants aligned, each with the padding that would do it."""
    family = matrix_family_of(node, capabilities)
    multiple = family.alignment if family else capabilities.lanes
    if _is_ungrouped_convolution(node):
        pictures = node.operands[: 2 if node.op is Op.CONVOLUTION_WEIGHT_GRADIENT else 1]
        operands = [x for x in pictures if x.shape[-1] > _FEWEST_CHANNELS]
    elif family is None or node.op in CONVOLUTIONS:
        operands = []
    elif node.op is Op.MATMUL:
        operands = [*map(_untransposed, node.operands)]
    else:
        operands = [node.operands[at] for at in matrix_positions(node)]
        operands += [] if node.op in _OF_EACH_QUERY else [node]
    for x in operands:
        padding = Padding.to_multiple(x.shape[-1], multiple)
        if x.shape[-1] % multiple and math.prod(padding.padded_shape(x.shape)) <= INT32_MAX:
            yield x, padding


def _find_regions(
    order: Sequence[Node], needs: Sequence[tuple[Node, Padding]], results: Sequence[Node]
) -> dict[Node, Padding]:
    """The padding of each node that is in a region.

    Short runs go first: a row whose heads are all aligned is aligned as a whole too. A region that
    would reach a result is given up, because the caller needs that result without padding.
    """
    paddings: dict[Node, Padding] = {}
    for padding in sorted({padding for _, padding in needs}):
        free = {x for x in order if x not in paddings and _can_be_padded(x, padding.run)}
        inner = (x for x in free if _keeps_columns(x, padding.run))
        links = Connections((node, x) for node in inner for x in node.operands if x in free)
        seeds = {_behind_column_views(x, padding.run) for x, own in needs if own == padding}
        region = links.reached_from(seeds & free)
        region -= links.reached_from(map(behind_reshapes, results))
        paddings.update(dict.fromkeys(region, padding))
    return paddings


class _Padder:
    """Rebuilds a graph, operands first, with its regions padded."""

    def __init__(
        self, capabilities: Capabilities, paddings: dict[Node, Padding], multiplied: set[Node]
    ) -> None:
        """`multiplied` are the nodes of regions whose padding some product will read."""
        self._capabilities, self._paddings, self._multiplied = capabilities, paddings, multiplied
        self.unpadded: dict[Node, Node] = {}  # for every old node, a new one with the same values
        self._padded: dict[Node, Node] = {}  # for the old nodes that are in a region
        self._zeroed: set[Node] = set()  # new nodes whose padding is known to hold zeros

    def add(self, node: Node) -> None:
        padding = self._paddings.get(node)
        if node.op is Op.MATMUL:
            made = self._product(node, padding)
        elif node.op in FLASH_ATTENTIONS:
            made = self._attention(node, padding)
        elif _is_ungrouped_convolution(node):
            made = self._convolution(node, padding)
        elif padding is None:
            made = self._outside_regions(node)
        else:
            made = self._on_padded_operands(node, padding)
        if padding is None:
            self.unpadded[node] = made
            return
        if matrix_positions(node):  # whose weights or values had zeros for the padding
            self._zeroed.add(made)
        if node in self._multiplied and made not in self._zeroed:
            self._zeroed.add(made := _with_zeros(made, padding))
        self._padded[node], self.unpadded[node] = made, padding.removed(made)

    # Operands in the padded layout.

    def _padding_behind(self, x: Node) -> Padding | None:
        """The padding of the region that `x` is in, or that it shows whole runs of."""
        views = []
        while x not in self._paddings and x.op in VIEWS:
            views.append(x)
            x = x.operands[0]
        padding = self._paddings.get(x)
        return padding if padding and all(_keeps_columns(y, padding.run) for y in views) else None

    def _with_any_padding(self, x: Node, padding: Padding) -> Node:
        """`x` in the padded layout, with loads that test for the padding as little as they can."""
        shape = padding.padded_shape(x.shape)
        if self._paddings.get(x) == padding:
            return self._padded[x]
        if x.op is Op.CONSTANT or (x.op is Op.IOTA and x.size == padding.run):
            return Node(x.op, (), shape, x.dtype, x.attribute)
        if x.op is Op.BROADCAST and x.operands[0].shape[-1] == 1:
            return build.broadcast(self.unpadded[x.operands[0]], shape)
        if x.op in VIEWS and _keeps_columns(x, padding.run):
            source = _behind_column_views(x, padding.run)
            if x.op in (Op.BROADCAST, Op.RESHAPE) or source in self._paddings:
                return self._on_padded_operands(x, padding)
        self._zeroed.add(made := padding.inserted(self.unpadded[x]))
        return made

    def _with_zero_padding(self, x: Node, padding: Padding) -> Node:
        made = self._with_any_padding(x, padding)
        return made if made in self._zeroed else padding.inserted(self.unpadded[x])

    # New nodes.

    def _on_padded_operands(self, node: Node, padding: Padding) -> Node:
        operands = tuple(self._with_any_padding(x, padding) for x in node.operands)
        keeps_zeros = node.op in _KEEPING_ZEROS and self._zeroed.issuperset(operands)
        attribute = node.attribute
        if node.op is Op.SLICE:
            (start,) = padding.padded_shape(attribute[-1][:1])
            attribute = (*attribute[:-1], (start, 1))
        elif node.op is Op.BROADCAST and behind_reshapes(operands[0]).op is Op.PAD:
            operands = (build.copy_of(operands[0]),)  # or each load of a bias would be tested
        made = Node(node.op, operands, padding.padded_shape(node.shape), node.dtype, attribute)
        if keeps_zeros:
            self._zeroed.add(made)
        return made

    def _outside_regions(self, node: Node) -> Node:
        """A node that keeps its shape. A reduction may still read a region's padded rows."""
        terms = node.operands[0] if node.operands else node
        if is_row_reduction(node) and terms.op is Op.RESHAPE:
            (rows,) = terms.operands
            if rows in self._padded and rows.shape[-1] == terms.shape[1]:
                identity = build.identity_of(node.op, node.dtype)
                rows = self._paddings[rows].filled(self._padded[rows], identity)
                return node.with_operands([build.reshape(rows, (node.size, rows.shape[-1], 1))])
        # A sum down columns can read a slice of the rows at no cost, unless they have many runs.
        padding = self._paddings.get(terms)
        if node.op is Op.SUM and padding and padding.run < behind_reshapes(terms).shape[-1]:
            shape = padding.padded_shape(node.shape)
            return padding.removed(Node(Op.SUM, (self._padded[terms],), shape, node.dtype))
        return (
            node.with_operands(self.unpadded[x] for x in node.operands) if node.operands else node
        )

    def _attention(self, node: Node, result: Padding | None) -> Node:
        padding = next((own for _, own in _needs(node, self._capabilities)), None)
        positions = matrix_positions(node)
        operands = tuple(
            self._with_zero_padding(x, padding) if padding and at in positions else self.unpadded[x]
            for at, x in enumerate(node.operands)
        )
        if padding is None or node.op in _OF_EACH_QUERY:
            made = node.with_operands(operands)
        else:
            shape = padding.padded_shape(node.shape)
            made = Node(node.op, operands, shape, node.dtype, node.attribute)
            if result == padding:
                return made
            made = padding.removed(made)
        return result.inserted(made) if result else made

    def _convolution(self, node: Node, result: Padding | None) -> Node:
        """Weights are [out, *taps, in], and get zeros for the padded channels on either side."""
        needs = dict(_needs(node, self._capabilities))
        first, second = (
            self._with_zero_padding(x, needs[x])
            if x in needs and self._padding_behind(x) == needs[x]
            else self.unpadded[x]
            for x in node.operands
        )
        shape = result.padded_shape(node.shape) if result else node.shape
        if node.op is Op.CONVOLUTION_WEIGHT_GRADIENT:
            shape = (first.shape[-1], *shape[1:-1], second.shape[-1])
        else:
            made, taken, weights = shape[-1], first.shape[-1], self.unpadded[node.operands[1]]
            outputs, inputs = (made, taken) if node.op is Op.CONVOLUTION else (taken, made)
            second = build.padded_to(weights, (outputs, *weights.shape[1:-1], inputs))
            if inputs > weights.shape[-1]:
                second = build.copy_of(second)  # whose rows are aligned
        whole = Node(node.op, (first, second), shape, node.dtype, node.attribute)
        return whole if result else build.corner(whole, node.shape)

    def _product(self, node: Node, result: Padding | None) -> Node:
        """[m, k] [k, n]. Both operands must pad K alike, and padding in M or N is taken out again.

        Where M or N is one run, the product simply stops before its padding.
        """
        a, b = node.operands
        on_units = matrix_family_of(node, self._capabilities) is not None
        (m, k), (right_k, n) = (self._axes(x) if on_units else (None, None) for x in (a, b))
        m = m if m and m.run < node.shape[-2] else None
        n = result or (n if n and n.run < node.shape[-1] else None)
        k = k or right_k
        made = build.matmul(self._operand(a, m, k, on_units), self._operand(b, k, n, on_units))
        made = made.with_dtype(node.dtype)
        made = m.removed(made, -2) if m else made
        return n.removed(made) if n and not result else made

    def _axes(self, operand: Node) -> tuple[Padding | None, Padding | None]:
        """The padding that a matrix has along its rows' axis and along its columns' axis."""
        padding = self._padding_behind(_untransposed(operand))
        return (padding, None) if build.is_matrix_transpose(operand) else (None, padding)

    def _operand(
        self, x: Node, rows: Padding | None, columns: Padding | None, on_units: bool
    ) -> Node:
        # The matrix is padded as it is stored, so that one copy serves a product and its gradients.
        stored = _untransposed(x)
        down, across = (rows, columns) if stored is x else (columns, rows)
        own = across or (self._padding_behind(stored) if on_units else None)
        made = self._with_zero_padding(stored, own) if own else self.unpadded[stored]
        # Padding between the runs of an axis needs a copy, unless a region has it already.
        if down and down.run < stored.shape[-2]:
            made = build.copy_of(down.inserted(made, -2))
        elif own and own.run < stored.shape[-1] and own != self._padding_behind(stored):
            made = build.copy_of(made)
        if own and not across:
            made = own.removed(made)
        made = made if stored is x else build.transpose_matrices(made)
        # Zeros after the last row need no copy, since a tile has zeros past the edge anyway.
        shape = rows.padded_shape(x.shape, -2) if rows else x.shape
        return build.padded_to(made, columns.padded_shape(shape) if columns else shape)


def _with_zeros(x: Node, padding: Padding) -> Node:
    """A cast stays last, so that it and the rounding of its store are one instruction."""
    if x.op is Op.CAST:
        return x.with_operands([padding.filled(x.operands[0], 0)])
    return padding.filled(x, 0)


def pad_for_alignment(results: Sequence[Node], target: Target) -> list[Node]:
    capabilities, order = target.capabilities, topological_order(results)
    if not capabilities.has_workgroups:  # a CPU packs its operands, whatever their alignment
        return list(results)
    products = [node for node in order if matrix_positions(node)]
    needs = [need for node in products for need in _needs(node, capabilities)]
    if not needs:
        return list(results)
    paddings = _find_regions(order, needs, results)

    multiplied = {x for x, _ in needs}
    for node in (x for x in products if x.op is Op.MATMUL and matrix_family_of(x, capabilities)):
        multiplied.update(map(_untransposed, node.operands))
    for x in list(multiplied):
        while x.op in VIEWS:  # zeros go into what is stored, and its views show them
            multiplied.discard(x)
            x = x.operands[0]
        multiplied.add(x)

    padder = _Padder(capabilities, paddings, multiplied)
    for node in order:
        padder.add(node)
    return [padder.unpadded[node] for node in results]
