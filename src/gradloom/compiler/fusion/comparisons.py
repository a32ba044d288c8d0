"""Finds the values that must be computed only once, because they are compared with themselves.

`x == x.max()` reads each element of `x` twice, and relies on the two being equal to the last bit.
If `x` were inlined into both readers, a driver with fast maths could round the two copies
differently, and no element would equal the maximum. So such an `x` is stored, and both load it.
This serves argmax, the gradients of max and max pooling, and any such comparison in a user's model.
"""

from collections.abc import Callable, Iterable

from gradloom.dtypes import FLOATS
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import MAPS, VIEWS, Op

_COMPARISONS = frozenset({Op.EQUAL, Op.LESS, Op.LESS_EQUAL})
# Each element of their result is an element of an operand, give or take its sign. A sum counts,
# because a sum under a one-hot mask picks an element.
_SELECTIONS = VIEWS | {
    *(Op.SUM, Op.MAX, Op.MIN, Op.MAXIMUM, Op.MINIMUM, Op.WHERE),
    *(Op.GATHER, Op.CONCATENATE, Op.NEGATE, Op.ABS),
}


def _origins(node: Node, is_known: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The nodes whose elements may reach `node` unchanged, as far back as one that `is_known`."""

    def is_leaf(x: Node) -> bool:
        return x.op not in _SELECTIONS or x.dtype not in FLOATS or is_known(x)

    return set(topological_order([node], is_leaf))


def _is_rounded(node: Node) -> bool:
    is_arithmetic = node.op in MAPS - _SELECTIONS or node.op is Op.SUM
    return is_arithmetic and node.dtype in FLOATS


def compared_with_themselves(order: Iterable[Node]) -> set[Node]:
    """The latest computed nodes that reach both sides of some comparison."""
    found: set[Node] = set()
    for node in order:
        if node.op not in _COMPARISONS or any(x.op is Op.CONSTANT for x in node.operands):
            continue
        left, right = node.operands
        on_left = _origins(left)
        for shared in _origins(right, on_left.__contains__) & on_left:
            shared = behind_views(shared)  # a view may be larger than what it shows
            if shared.dtype in FLOATS and any(map(_is_rounded, _origins(shared))):
                found.add(shared)
    return found
