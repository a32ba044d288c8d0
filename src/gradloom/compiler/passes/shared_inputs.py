"""Joins linear layers that share an input, as separate query, key and value layers do.

One wide product fills the matrix units better than three narrow ones, and reads the input once:

    forward             x [Wq; Wk; Wv]ᵀ + [bq, bk, bv], of which each layer gets a slice
    input's gradient    [dQ, dK, dV] [Wq; Wk; Wv], in place of a sum of three products
    weights' gradients  [dQ, dK, dV]ᵀ x, and the column sums of [dQ, dK, dV] for the biases

Mixed precision copies the weights anyway, so their concatenation costs nothing. A layer whose
result goes into a map is left alone, because a slice would keep that map out of its epilogue.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradloom.compiler.rewriting import Target, substitute
from gradloom.dtypes import OPERAND_TYPES, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import ATTENTIONS, Op

_FEWEST_ROWS = 256
_WIDTH_MULTIPLE = 8  # so that every slice starts on a whole chunk

Replacements = Iterator[tuple[Node, Node]]


class _Layer(NamedTuple):
    weight: Node  # [out, in]
    bias: Node | None
    result: Node  # with the bias added, in any shape


def _pieces(whole: Node, layers: Sequence[_Layer], axis: int) -> Iterator[Node]:
    """Each layer's slice of a matrix."""
    ends = itertools.accumulate((layer.weight.shape[0] for layer in layers), initial=0)
    for start, stop in itertools.pairwise(ends):
        ranges = [range(start, stop) if at == axis else range(whole.shape[at]) for at in range(2)]
        yield build.strided_slice(whole, ranges)


class _Search:
    def __init__(self, results: Sequence[Node]) -> None:
        self._order, self._results = topological_order(results), set(results)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._order:
            for operand in node.operands:
                self._users[operand].append(node)

    def _only_user(self, node: Node) -> Node | None:
        users = self._users[node]
        return users[0] if len(users) == 1 and node not in self._results else None

    def _readers(self, node: Node) -> Iterator[Node]:
        """The users of a node and of its reshapes."""
        for user in self._users[node]:
            yield from self._readers(user) if user.op is Op.RESHAPE else [user]

    def _with_bias(self, product: Node) -> tuple[Node | None, Node]:
        """The bias that is added to a product, if any, and the result of both."""
        user = self._only_user(product)
        user = self._only_user(user) if user is not None and user.op is Op.RESHAPE else user
        if user is not None and user.op is Op.ADD and user.operands[1].op is Op.BROADCAST:
            (row,) = user.operands[1].operands
            bias = behind_reshapes(row)
            is_marked = any(x.op is Op.BIAS for x in topological_order([row]))
            is_by_column = bias.size == row.shape[-1] == product.shape[1]
            if is_marked and is_by_column and bias.op is Op.INPUT:
                return bias, user
        return None, product

    def _as_layer(self, node: Node) -> _Layer | None:
        if (
            node.op is not Op.MATMUL
            or len(node.shape) > 2
            or node.operands[1].op is not Op.TRANSPOSE
        ):
            return None
        (weight,) = node.operands[1].operands
        if weight.op is not Op.INPUT or weight.dtype is not DType.FLOAT32:
            return None
        if node.shape[0] < _FEWEST_ROWS or node.shape[1] % _WIDTH_MULTIPLE:
            return None
        bias, result = self._with_bias(node)
        readers = {x.op for x in self._readers(result)}
        has_no_epilogue = readers and readers <= {Op.TRANSPOSE, Op.SLICE, *ATTENTIONS}
        return _Layer(weight, bias, result) if has_no_epilogue else None

    def families(self) -> dict[Node, list[_Layer]]:
        """For each input that several layers share, those layers."""
        found = defaultdict(list)
        for node in self._order:
            if layer := self._as_layer(node):
                found[node.operands[0]].append(layer)
        return {x: layers for x, layers in found.items() if len(layers) > 1}

    def _whole_sum(self, term: Node) -> Node:
        """The sum of which this is a term, and on which nothing else depends."""
        while (user := self._only_user(term)) is not None and user.op in (Op.ADD, Op.RESHAPE):
            term = user
        return term

    def backward(self, x: Node, layers: Sequence[_Layer], weights: Node) -> Replacements:
        """Each step is an identity by itself, whether or not these products are gradients."""
        products = [
            user
            for layer in layers
            for user in self._users[layer.weight]
            if user.op is Op.MATMUL and user.operands[1] is layer.weight and user.shape == x.shape
        ]
        is_one_each = [y.operands[1] for y in products] == [layer.weight for layer in layers]
        if not is_one_each or len(set(products)) < len(products):
            return
        if len({self._whole_sum(product) for product in products}) > 1:
            return
        gradients = [product.operands[0] for product in products]
        joined = build.concatenate(gradients, 1)
        yield products[0], build.matmul(joined, weights)
        yield from ((y, build.constant(0, y.shape, y.dtype)) for y in products[1:])

        of_weights = [
            user
            for gradient in gradients
            for transposed in self._users[gradient]
            for user in self._users[transposed]
            if transposed.op is Op.TRANSPOSE and user.op is Op.MATMUL
            if user.operands == (transposed, x)
        ]
        if [y.operands[0].operands[0] for y in of_weights] == gradients:
            whole = build.matmul(build.transpose_matrices(joined), x)
            yield from zip(of_weights, _pieces(whole, layers, 0), strict=True)
        sums = build.reshape(build.reduce(Op.SUM, joined, [0]), (1, joined.shape[1]))
        for gradient, piece in zip(gradients, _pieces(sums, layers, 1), strict=True):
            for user in self._readers(behind_reshapes(gradient)):
                if user.op is Op.SUM and user.operands[0].shape == (1, *gradient.shape):
                    yield user, piece


def _forward(x: Node, layers: Sequence[_Layer], weights: Node) -> Replacements:
    whole = build.matmul(x, build.transpose_matrices(weights))
    if any(layer.bias for layer in layers):
        shapes = [layer.weight.shape[:1] for layer in layers]
        biases = [
            build.reshape(layer.bias, shape)
            if layer.bias
            else build.constant(0, shape, whole.dtype)
            for layer, shape in zip(layers, shapes, strict=True)
        ]
        bias = build.bias(build.copy_of(build.concatenate(biases, 0)))
        whole = build.apply(Op.ADD, whole, build.broadcast(bias, whole.shape))
    for layer, piece in zip(layers, _pieces(whole, layers, 1), strict=True):
        yield layer.result, build.reshape(piece, layer.result.shape)


def join_shared_inputs(results: Sequence[Node], target: Target) -> list[Node]:
    half = OPERAND_TYPES[target.precision]
    if not any(shape.operands is half for shape in target.capabilities.matrices):
        return list(results)
    search, replacements = _Search(results), dict[Node, Node]()
    for x, layers in search.families().items():
        weights = build.concatenate([layer.weight for layer in layers], 0)
        replacements.update(_forward(x, layers, weights))
        replacements.update(search.backward(x, layers, weights))
    return substitute(results, replacements)
