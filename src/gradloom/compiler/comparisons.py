"""Finds the values that are compared with themselves, and so must be equal to the last bit.

`x == x.max()` reads each element of `x` twice. So do argmax, the gradients of max and max pooling,
and many a user's model. Two things could make the readers disagree, so that no element equals the
maximum. A driver with fast maths may round two inlined copies of `x` differently, so there fusion
stores `x`. And a 16-bit `x` has more digits in registers than its stored maximum has, so a pass
rounds it.
"""

from collections.abc import Callable, Iterable

from gradloom.dtypes import FLOATS
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import MAPS, VIEWS, Op

_COMPARISONS = frozenset({Op.EQUAL, Op.LESS, Op.LESS_EQUAL})
# Each element of their result is an element of an operand, give or take its sign and its type. A
# sum counts, because a sum under a one-hot mask picks an element.
SELECTIONS = VIEWS | {
    *(Op.SUM, Op.MAX, Op.MIN, Op.MAX_POOL, Op.MAXIMUM, Op.MINIMUM, Op.WHERE),
    *(Op.GATHER, Op.CONCATENATE, Op.NEGATE, Op.ABS, Op.CAST),
}


def _origins(node: Node, is_known: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The nodes whose elements may reach `node` unchanged, as far back as one that `is_known`."""

    def is_leaf(x: Node) -> bool:
        return x.op not in SELECTIONS or x.dtype not in FLOATS or is_known(x)

    return set(topological_order([node], is_leaf))


def comes_from_arithmetic(node: Node) -> bool:
    """Whether the node, or a value that it selects from, is computed by rounding maps or a sum."""
    floats = (x for x in _origins(node) if x.dtype in FLOATS)
    return any(x.op in MAPS - SELECTIONS or x.op is Op.SUM for x in floats)


def compared_with_themselves(order: Iterable[Node]) -> set[Node]:
    """The latest floats that reach both sides of some comparison."""
    found: set[Node] = set()
    for node in order:
        if node.op not in _COMPARISONS or any(x.op is Op.CONSTANT for x in node.operands):
            continue
        left, right = node.operands
        on_left = _origins(left)
        for shared in _origins(right, on_left.__contains__) & on_left:
            shared = behind_views(shared)  # a view may be larger than what it shows
            if shared.dtype in FLOATS:
                found.add(shared)
    return found


def must_repeat_exactly(order: Iterable[Node]) -> set[Node]:
    """The values that are compared with themselves, and those that they select from."""
    return {origin for node in compared_with_themselves(order) for origin in _origins(node)}
