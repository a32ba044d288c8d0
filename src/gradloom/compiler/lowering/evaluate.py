"""Writes the code for one element of a node, with everything that is inlined into it."""

import functools
from collections.abc import Callable, Sequence

from gradloom.compiler.lowering.paging import ERROR_MEMORY, Memory
from gradloom.compiler.views import PLAIN_VIEWS, behind_plain_views, choices_of, locate, viewed
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.attributes import NIBBLE_ZERO, NIBBLES, IndexCheck
from gradloom.graph.node import Node
from gradloom.graph.ops import COMBINERS, REDUCTIONS, Op
from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.elementwise import apply_map
from gradloom.kernel.index import Coordinates, Index, flatten
from gradloom.kernel.language import REGISTER_TYPES, Type
from gradloom.kernel.plan import ERROR_WORDS
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Reduction


def reduction_of(builder: Builder, node: Node) -> Reduction:
    identity = builder.constant(build.identity_of(node.op, node.dtype), REGISTER_TYPES[node.dtype])
    return Reduction(
        identity, functools.partial(apply_map, builder, COMBINERS[node.op], node.dtype)
    )


def _lanes(indices: Sequence[Index]) -> int:
    return max((index.lanes for index in indices), default=1)


class Evaluator:
    """Evaluates nodes for one element of a kernel's work.

    `known` gives the kernel's own roots. Fusion has made sure that they are read only at the
    element in hand, so they need no coordinates.
    """

    def __init__(
        self,
        builder: Builder,
        memories: dict[Node, Memory],
        known: dict[Node, Callable[[], Value]] | None = None,
    ) -> None:
        self._builder, self._memories = builder, memories
        self._known = {} if known is None else known

    def value(self, node: Node, at: Coordinates) -> Value:
        if node in self._known:
            return self._known[node]()
        if node.op is Op.INPUT:
            return self._memories[node].load_once(flatten(at, node.shape))
        return self._builder.remember((node, at), lambda: self.compute(node, at))

    def compute(self, node: Node, at: Coordinates) -> Value:
        """The node's own operation, on the values of its operands."""
        builder, op = self._builder, node.op
        if op is Op.CONSTANT:
            return self._constant(node.attribute, node.dtype)
        if op is Op.IOTA:
            return builder.integer(flatten(at, node.shape))
        x = node.operands[0]
        if op in PLAIN_VIEWS:
            return self.value(x, viewed(node, at))
        if op in REDUCTIONS:
            terms = (self.value(x, (at[0], Index(n), at[1])) for n in range(x.shape[1]))
            return functools.reduce(reduction_of(builder, node).combine, terms)
        match op:
            case Op.PAD | Op.REINDEX | Op.CONCATENATE:
                return self._choose(node, at)
            case Op.GATHER:
                return self._gather(node, at)
            case Op.DEQUANTISE:
                return self._dequantise(node, at)
            case Op.RANDOM:
                seed, counter = (self.value(x, (Index(n),)) for n in range(2))
                if len(node.operands) == 1:
                    return maths.uniform(seed, counter, builder.integer(flatten(at, node.shape)))
                start = self.value(node.operands[1], at[:1])
                return maths.uniform(seed, counter, start + builder.integer(at[1]))
            case Op.CHECK_INDEX:
                return self._check(self.value(x, at), node.attribute)
            case Op.LESS | Op.EQUAL if (answer := self._compare_position(node, at)) is not None:
                return answer
        operands = [self.value(operand, at) for operand in node.operands]
        # A driver with fast maths could contract two fused maps into an FMA, or regroup them, and
        # so change their float32 result. The fence forbids that. On other devices, such as cuda, it
        # writes no code. WHERE does no arithmetic, and needs no fence.
        operands = [x if op is Op.WHERE else x.fenced() for x in operands]
        return apply_map(builder, op, node.dtype, *operands)

    def _compare_position(self, node: Node, at: Coordinates) -> Value | None:
        """A cheaper comparison with a position, as in masks and one-hot rows. None if it is none.

        Without it, such comparisons take much of a softmax's time.
        """
        builder, (left, right) = self._builder, node.operands
        if behind_plain_views(left).op is not Op.IOTA or (located := locate(left, at)) is None:
            return None
        position = located[1]
        if node.op is Op.EQUAL and position.is_contiguous:
            first = position.at_lane(0)
            return builder.integer(position - first).equals(
                self.value(right, at) - builder.integer(first)
            )
        is_limit = node.op is Op.LESS and right.op is Op.CONSTANT
        if is_limit and position.high < build.decode(right.attribute, right.dtype):
            return builder.constant(True, Type.BOOL)
        return None

    def _constant(self, data: bytes, dtype: DType, lanes: int = 1) -> Value:
        return self._builder.constant(build.decode(data, dtype), REGISTER_TYPES[dtype], lanes)

    def _by_lane(self, node: Node, at: Coordinates) -> Value:
        lanes = [tuple(index.at_lane(n) for index in at) for n in range(_lanes(at))]
        return self._builder.pack([self.compute(node, one) for one in lanes])

    def _choose(self, node: Node, at: Coordinates) -> Value:
        """An element of a padding, a window or a concatenation, whose source depends on `at`."""
        choices, fill = choices_of(node, at)
        lanes = _lanes(at)
        # A condition that differs between lanes may still be the same for a whole aligned vector.
        choices = [
            (operand, source, [c // lanes if c.lanes > 1 else c for c in conditions if c.low < 0])
            for operand, source, conditions in choices
            if all(condition.high >= 0 for condition in conditions)
        ]
        if any(_lanes(conditions) > 1 for _, _, conditions in choices):
            return self._by_lane(node, at)
        result = self._constant(fill, node.dtype, lanes)
        for operand, source, conditions in choices:
            load = functools.partial(self.value, operand, source)
            result = self._builder.guarded(conditions, load, result)
        return result

    def _gather(self, node: Node, at: Coordinates) -> Value:
        table, indices = node.operands
        if at[0].lanes > 1:
            return self._by_lane(node, at)
        row = self._builder.index(self.value(indices, at[:1]), 0, table.shape[0] - 1)
        return self.value(table, (row, at[1]))

    def _dequantise(self, node: Node, at: Coordinates) -> Value:
        (elements, scales), (row, column) = node.operands, at
        if elements.dtype is DType.INT32:
            word, place = divmod(column, NIBBLES)
            shifted = self.value(elements, (row, word)) >> self._builder.integer(place) * 4
            level = (shifted & 15) - NIBBLE_ZERO
        else:
            level = self.value(elements, at)
        group = column // (node.shape[1] // scales.shape[1])
        return level.convert(Type.FLOAT) * self.value(scales, (row, group))

    def _check(self, indices: Value, check: IndexCheck) -> Value:
        """Report an index that is out of range to the error word, and go on with index 0."""
        builder = self._builder
        is_wrong = (indices < check.lowest) | (indices >= check.limit)
        errors = Memory(builder, ERROR_MEMORY, DType.INT32, ERROR_WORDS)
        for n in range(indices.lanes):
            with builder.when(is_wrong[n]):
                kind, limit = (builder.constant(number, Type.INT) for number in check)
                for word, value in enumerate([kind, indices[n], limit]):
                    errors.store(Index(word), value)
        return is_wrong.select(0, (indices < 0).select(indices + check.limit, indices))
