"""Layout propagation: keeps activations channels-last between an imported model's convolutions.

A graph from PyTorch or ONNX transposes to channels-first after each convolution, and back before
the next. This pass sinks each such transpose towards the results, through maps, views,
concatenations and reductions, until it meets its inverse and both vanish:

    relu(transpose(x) + y)  ->  transpose(relu(x + inverse_transpose(y)))

Gradients have the same transposes, and lose them in the same way.
"""

import itertools
import math
from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, eliminate_common_subexpressions, rewrite
from gradloom.dtypes import Shape
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, REDUCTIONS, VIEWS, Op

_ELEMENTWISE = MAPS | ORDER_KEEPING_VIEWS - {Op.RESHAPE}
_WITH_WEIGHTS = frozenset({Op.CONVOLUTION, Op.CONVOLUTION_INPUT_GRADIENT})
_BY_AXIS = frozenset({Op.BROADCAST, Op.SLICE, Op.PAD, Op.CONCATENATE})


def propagate_layouts(results: Sequence[Node], target: Target) -> list[Node]:
    sinker = _Sinker(target)
    rewritten = rewrite(results, sinker.rewritten)
    return rewritten if rewritten == list(results) else eliminate_common_subexpressions(rewritten)


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _transposed(x: Node, axes: Sequence[int]) -> Node:
    """A transpose that merges with one below it, and goes behind a broadcast."""
    shape = tuple(x.shape[axis] for axis in axes)
    if x.op is Op.TRANSPOSE:
        return build.transpose(x.operands[0], [x.attribute[axis] for axis in axes])
    if x.op is Op.BROADCAST:
        return build.broadcast(_transposed(x.operands[0], axes), shape)
    if x.op is Op.CONSTANT:
        return Node(Op.CONSTANT, (), shape, x.dtype, x.attribute)
    return build.transpose(x, axes)


class _Sinker:
    def __init__(self, target: Target) -> None:
        self._is_mixed = target.precision != "f32"
        self.sinking: set[Node] = set()  # the transposes that are on their way down
        # A weight's gradient must reach its update in the weight's own layout.
        self._weight_gradients: set[Node] = set()
        self._reshaped: dict[Node, Node] = {}  # from a reshape's value, to the sinking transpose

    def rewritten(self, node: Node) -> Node:
        op, operands = node.op, node.operands
        if op is Op.CONVOLUTION_WEIGHT_GRADIENT or (
            (op in MAPS or op in VIEWS or op is Op.CONCATENATE)
            and not self._weight_gradients.isdisjoint(operands)
        ):
            self._weight_gradients.add(node)
            return node
        if op in _WITH_WEIGHTS and operands[1].op is Op.TRANSPOSE:
            # Every tile loads the weights, so they are stored once in our layout. In mixed
            # precision their cast is that copy, if a barrier keeps it in front of the transpose.
            weights = build.barrier(operands[1]) if self._is_mixed else build.copy_of(operands[1])
            return node.with_operands([operands[0], weights])
        if op in REDUCTIONS:
            return self._reduction(node)
        if op is Op.RESHAPE:  # of a reshape, as after a reduction
            operands = (self._reshaped.get(operands[0], operands[0]),)
        source = next((x for x in operands if x in self.sinking), None)
        if source is None:
            rank = len(node.shape)
            if op is Op.TRANSPOSE and node.attribute == (0, rank - 1, *range(1, rank - 1)):
                self.sinking.add(node)
            return node
        if op is Op.TRANSPOSE:
            return self._sunk(source.operands[0], [source.attribute[a] for a in node.attribute])
        if op is Op.RESHAPE:
            reshaped = self._reshape(node, source)
            if reshaped.op in (Op.RESHAPE, Op.TRANSPOSE):
                self._reshaped[reshaped] = source
            return reshaped
        if op in _ELEMENTWISE or op in _BY_AXIS:
            return self._sunk(_in_layout(node, _inverse(source.attribute)), source.attribute)
        return node

    def _sunk(self, x: Node, axes: Sequence[int]) -> Node:
        result = build.transpose(x, axes)
        if result is not x and result.op is Op.TRANSPOSE:
            self.sinking.add(result)
        return result

    def _reshape(self, node: Node, source: Node) -> Node:
        """It reshapes the stored layout instead, if the axes that it joins lie together there."""
        (stored,), axes = source.operands, source.attribute
        places = {
            axis: at for at, axis in enumerate(a for a, n in enumerate(stored.shape) if n > 1)
        }
        groups = [
            ([axes[at] for at in old if source.shape[at] > 1], new)
            for old, new in _matching_axes(source.shape, node.shape)
        ]
        for old, _ in groups:
            if max(places[a] for a in old) - min(places[a] for a in old) >= len(old):
                return node
        groups.sort(key=lambda group: min(group[0]))
        ones = [axis for axis in range(len(axes)) if axis not in places]
        moved = build.transpose(stored, [*ones, *(axis for old, _ in groups for axis in old)])
        order = [axis for _, new in groups for axis in new]
        reshaped = build.reshape(moved, tuple(node.shape[axis] for axis in order))
        return self._sunk(reshaped, _inverse(order))

    def _reduction(self, node: Node) -> Node:
        """It reduces the same axes of the stored layout, and transposes the smaller result."""
        (operand,) = node.operands
        source = self._reshaped.get(operand, operand)
        if source not in self.sinking:
            return node
        outer, length, _ = operand.shape
        # The reduced run may begin or end inside an axis, which is then split there.
        ends = {math.prod(source.shape[:axis]) for axis in range(len(source.shape) + 1)}
        before = sorted({*ends, outer, outer * length})
        if any(b % a for a, b in itertools.pairwise(before)):
            return node
        refined = tuple(b // a for a, b in itertools.pairwise(before))
        source = self._reshape(build.reshape(source, refined), source)
        if source not in self.sinking:
            return node
        reduced = source.attribute[before.index(outer) : before.index(outer * length)]
        kept = [axis for axis in source.attribute if axis not in reduced]
        result = build.kept_as(build.reduce(node.op, source.operands[0], reduced), node.dtype)
        result = self._sunk(result, [sorted(kept).index(axis) for axis in kept])
        reshaped = build.reshape(result, node.shape)
        if result in self.sinking:
            self._reshaped[reshaped] = result
        return reshaped


def _in_layout(node: Node, axes: Sequence[int]) -> Node:
    """The transpose of `node` by `axes`, computed from the same transposes of its operands."""
    attribute = node.attribute
    if node.op is Op.SLICE:
        attribute = tuple(attribute[axis] for axis in axes)
    elif node.op is Op.PAD:
        attribute = tuple(attribute[0][axis] for axis in axes), attribute[1]
    elif node.op is Op.CONCATENATE:
        attribute = axes.index(attribute)
    operands = tuple(_transposed(x, axes) for x in node.operands)
    return Node(node.op, operands, tuple(node.shape[axis] for axis in axes), node.dtype, attribute)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements in both shapes, each more than one."""
    ends = [
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)} | {1: 0}
        for shape in (old, new)
    ]
    cuts = [(ends[0][size], ends[1][size]) for size in sorted(ends[0].keys() & ends[1].keys())]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]
