"""Fused linear cross-entropy: runs a very wide product, and all that reads it, in chunks of rows.

A language model's logits are the largest tensor of its step, but no row of them needs another. So
each chunk goes through the product, the loss, the logits' gradient and the two gradient products
before the next one is made. Nothing is computed twice.

    for each chunk:  logits = x[chunk] Wᵀ;  losses[chunk], g = row program(logits)
                     dx[chunk] = g W;       dW += gᵀ x[chunk]

The pass knows no loss. Its *region* is the product and whatever is made from it row by row. What
leaves the region is either the chunks' results one after another, or their sum. The graph stays as
it is if anything else reads a whole wide tensor, or if the region needs a total over all its rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradloom.compiler.comparisons import compared_with_themselves
from gradloom.compiler.passes.frozen_matrices import is_converted_in_slabs
from gradloom.compiler.rewriting import Target, substitute
from gradloom.dtypes import HALVES, DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, REDUCTIONS, Op
from gradloom.schedules.problems import ceiling_divide, round_up

_SMALLEST_CHUNK = 2**25  # elements
_WIDENING = 8  # a product is wide if its result has so many times the columns of its left operand
# Each chunk reads the whole weight, and also reads and writes its gradient if it has one. It takes
# so many rows to hide that behind the arithmetic.
_FEWEST_ROWS = 1024
_FEWEST_ROWS_WITH_SUMS = 4096
_MOST_CHUNKS = 8  # each has kernels of its own
_TILE_ROWS = 128


def _independent_parts(node: Node) -> int:
    """The most equal parts that the node and its operands can be cut into, each from its own."""
    if node.op in MAPS or node.op in ORDER_KEEPING_VIEWS:
        return node.size
    if node.op in REDUCTIONS:
        return node.shape[0]
    if node.op is Op.TRANSPOSE:
        changed = [axis for axis, source in enumerate(node.attribute) if axis != source]
    elif node.op in (Op.BROADCAST, Op.SLICE, Op.PAD):
        extents = enumerate(zip(node.shape, node.operands[0].shape, strict=True))
        changed = [axis for axis, (new, old) in extents if new != old]
        if node.op is Op.SLICE:
            changed += [axis for axis, picked in enumerate(node.attribute) if picked != (0, 1)]
    else:
        return 1
    return math.prod(node.shape[: min(changed, default=len(node.shape))])


class _Region(NamedTuple):
    nodes: list[Node]  # operands first
    joined: list[Node]  # what leaves it as a concatenation: values of each row, or a product
    summed: list[Node]  # what leaves it as a sum: a product or a sum down the rows
    parts: int  # a chunk has a whole number of these equal parts of every tensor


def _is_wide(node: Node, product: Node) -> bool:
    return _WIDENING * node.size > product.size


def _row_by_row(product: Node, order: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes of the product's region, and those among them that are made from the product.

    The others are wide tensors that join in, such as one-hot labels, which might be stored whole.
    """

    def is_row_wise(x: Node) -> bool:
        return math.gcd(_independent_parts(x), product.shape[0]) > 1

    made, ends = {product}, [product]
    for node in order:
        if not made.isdisjoint(node.operands) and is_row_wise(node):
            made.add(node)
            # The region ends with the last wide tensors and their readers.
            if any(x in made and _is_wide(x, product) for x in (node, *node.operands)):
                ends.append(node)

    # What joins in is computed anew in each chunk, and may be rounded otherwise than its maximum
    # outside. So a value that is compared with itself stays one node, of which chunks take slices.
    compared = compared_with_themselves(order)

    def belongs(x: Node) -> bool:
        return x in made or (_is_wide(x, product) and is_row_wise(x) and x not in compared)

    nodes = [*filter(belongs, topological_order(ends, lambda x: x is product or not belongs(x)))]
    return nodes, made.intersection(nodes)


def _untransposed(x: Node) -> Node:
    return x.operands[0] if x.op is Op.TRANSPOSE and len(x.shape) == 2 else x


def _region_of(product: Node, results: Sequence[Node]) -> _Region | None:
    order = topological_order(results)
    nodes, made = _row_by_row(product, order)
    if not any(x.op in REDUCTIONS for x in made):
        return None  # a hidden layer, whose chunks would not lower the peak
    wide = {x for x in made if _is_wide(x, product)}
    turned = {x for x in order if x not in made and _untransposed(x) in wide}
    whole = wide | turned  # these must never exist
    if not whole.isdisjoint(results):
        return None

    outside = [x for x in order if x not in made and x not in turned]
    read = {*results, *(x for node in outside for x in node.operands)}
    joined = [x for x in nodes if x in made and x not in wide and x in read]
    summed: list[Node] = []
    needed = {x for node in nodes for x in node.operands}.difference(nodes)
    counts = [_independent_parts(x) for x in nodes if x is not product]
    for node in (x for x in outside if not whole.isdisjoint(x.operands)):
        first, last = node.operands[0], node.operands[-1]
        if node.op is Op.SUM and first.shape[0] == 1:
            summed.append(node)
            counts.append(first.shape[1])
        elif node.op is Op.MATMUL and len(node.shape) == 2 and last not in turned:
            (joined if first in wide else summed).append(node)
            needed.add(last if first in whole else first)
            counts.append(first.shape[0] if first in wide else last.shape[0])
        else:
            return None
    if not made.isdisjoint(topological_order(needed)):
        return None  # each chunk would need all the others
    return _Region(nodes, joined, summed, math.gcd(product.shape[0], *counts))


class _Chunk:
    """The region's nodes for some of its parts."""

    def __init__(self, region: _Region, own: range) -> None:
        self._own, self._parts = own, region.parts
        self._new: dict[Node, Node] = {}
        for node in region.nodes:
            self._new[node] = self._rebuilt(node)

    def _share(self, extent: int) -> range:
        length = extent // self._parts
        return range(self._own.start * length, self._own.stop * length)

    def _shape(self, shape: Shape) -> Shape:
        """The first few axes, which the parts divide, are merged into one and cut."""
        axes = next(n for n in range(len(shape) + 1) if math.prod(shape[:n]) % self._parts == 0)
        return (len(self._share(math.prod(shape[:axes]))), *shape[axes:])

    def _rows(self, x: Node) -> Node:
        if x in self._new:
            return self._new[x]
        shape = self._shape(x.shape)
        if x.op is Op.CONSTANT:
            return Node(x.op, (), shape, x.dtype, x.attribute)
        if x.op is Op.BROADCAST:
            (source,), merged = x.operands, len(x.shape) - len(shape) + 1
            if math.prod(source.shape[:merged]) == 1:  # it is the same for every row
                return build.broadcast(build.reshape(source, source.shape[merged:]), shape)
        whole = build.reshape(x, (x.size // math.prod(shape[1:]), *shape[1:]))
        return build.strided_slice(whole, [self._share(whole.shape[0]), *map(range, shape[1:])])

    def _columns(self, x: Node) -> Node:
        """The chunk's share of a left operand, along the axis that its product sums."""
        return build.transpose_matrices(self._rows(_transposed(x)))

    def _rebuilt(self, node: Node) -> Node:
        shape, attribute = self._shape(node.shape), node.attribute
        if node.op is Op.MATMUL:
            left, right = node.operands
            return Node(node.op, (self._rows(left), right), shape, node.dtype)
        operands = tuple(map(self._rows, node.operands))
        merged = len(node.shape) - len(shape)
        if node.op is Op.RESHAPE:
            return build.reshape(operands[0], shape)
        if node.op is Op.TRANSPOSE:
            attribute = tuple(axis - merged for axis in attribute[merged:])
        elif node.op is Op.SLICE:
            attribute = attribute[merged:]
        elif node.op is Op.PAD:
            attribute = attribute[0][merged:], attribute[1]
        return Node(node.op, operands, shape, node.dtype, attribute)

    def joined(self, node: Node) -> Node:
        own = self._new.get(node) or self._rebuilt(node)
        # Without a copy, a view of a few columns would keep the whole chunk in memory, and a
        # product would keep the partial sums of its split-K.
        is_copied = own.op is Op.MATMUL or behind_views(own).size > own.size
        return build.copy_of(own) if is_copied else own

    def summed(self, node: Node) -> Node:
        if node.op is Op.MATMUL:
            left, right = node.operands
            return node.with_operands([self._columns(left), self._rows(right)])
        (terms,) = node.operands
        rows = self._rows(terms)
        return node.with_operands([build.reshape(rows, (1, *rows.shape[:1], terms.shape[2]))])


def _transposed(x: Node) -> Node:
    return x.operands[0] if x.op is Op.TRANSPOSE else build.transpose_matrices(x)


def _total(terms: Sequence[Node]) -> Node:
    """Each total so far is stored in 32 bits, and a term's own kernel adds it there in place."""
    total, *others, last = terms
    if others:
        total = build.copy_of(build.cast(total, DType.FLOAT32) if total.dtype in HALVES else total)
    for term in others:
        total = build.copy_of(build.apply(Op.ADD, total, term))
    return build.apply(Op.ADD, total, last).with_dtype(last.dtype)


def _bytes(node: Node) -> int:
    return node.size * node.dtype.size


def _chunks_of(product: Node, region: _Region) -> list[range]:
    """The parts that each chunk has. There are no chunks if they would save little memory."""
    rows, columns = product.shape
    sums = [x for x in region.summed if x.op is Op.MATMUL]
    fewest = max(_FEWEST_ROWS_WITH_SUMS if sums else _FEWEST_ROWS, _SMALLEST_CHUNK // columns)
    count = min(rows // fewest, region.parts, _MOST_CHUNKS)
    if count < 2:
        return []
    whole_tiles = _TILE_ROWS // math.gcd(_TILE_ROWS, rows // region.parts)
    length = ceiling_divide(region.parts, count)
    length = round_up(length, whole_tiles) if length >= 4 * whole_tiles else length
    # The sums last through all chunks, and so do copies of a weight that were made for one product.
    products = [product, *(x for x in region.joined if x.op is Op.MATMUL)]
    weights = {behind_views(x.operands[1]) for x in products}
    held = sum(4 * x.size for x in sums) + sum(map(_bytes, filter(is_converted_in_slabs, weights)))
    if held + _bytes(product) * length / region.parts > 0.8 * _bytes(product):
        return []
    return [range(at, min(at + length, region.parts)) for at in range(0, region.parts, length)]


def _in_chunks(product: Node, results: Sequence[Node]) -> list[Node]:
    region = _region_of(product, results)
    if region is None or not (ranges := _chunks_of(product, region)):
        return list(results)
    chunks = [_Chunk(region, own) for own in ranges]
    replacements = {x: _total([chunk.summed(x) for chunk in chunks]) for x in region.summed}
    for node in region.joined:
        whole = build.concatenate([chunk.joined(node) for chunk in chunks], 0)
        replacements[node] = build.reshape(whole, node.shape)
    return substitute(results, replacements)


def _is_wide_product(node: Node) -> bool:
    if node.op is not Op.MATMUL or len(node.shape) != 2 or node.size < 2 * _SMALLEST_CHUNK:
        return False
    return node.size >= _WIDENING * node.operands[0].size


def chunk_wide_products(results: Sequence[Node], target: Target) -> list[Node]:
    # A rewrite replaces every node after its product, so the last product goes first.
    for product in reversed([*filter(_is_wide_product, topological_order(results))]):
        results = _in_chunks(product, results)
    return list(results)
