"""What every pass uses to walk and rewrite a graph. A graph is the list of its results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradloom.dtypes import Precision
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities

Rule = Callable[[Node], Node]


class Target(NamedTuple):
    """What a graph is compiled for."""

    capabilities: Capabilities
    precision: Precision = "f32"
    is_loop_body: bool = False  # some of its tensors are then one row of a sequence


def _rewritten(results: Sequence[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """`rule` gets each node as it was, and a copy of it that has the new operands."""
    replacements: dict[Node, Node] = {}
    for node in topological_order(results):
        operands = tuple(map(replacements.__getitem__, node.operands))
        replacements[node] = rule(
            node, node if operands == node.operands else node.with_operands(operands)
        )
    return [replacements[node] for node in results]


def rewrite(results: Sequence[Node], rule: Rule) -> list[Node]:
    """Replace every node, operands first, with what `rule` makes of it."""
    return _rewritten(results, lambda _, node: rule(node))


def rewrite_chosen(results: Sequence[Node], rules: Mapping[Node, Rule]) -> list[Node]:
    """Replace the nodes that an analysis of the whole graph has chosen, each by its own rule."""
    if not rules:
        return list(results)
    return _rewritten(results, lambda old, new: rules[old](new) if old in rules else new)


def expression_of(node: Node) -> Hashable:
    """What is equal for two nodes that compute the same thing from the same operands."""
    if node.op is Op.INPUT:
        return node
    return node.op, node.operands, node.shape, node.dtype, node.attribute


def eliminate_common_subexpressions(results: Sequence[Node]) -> list[Node]:
    """Compute equal nodes once. This is how a gradient rule shares the forward pass's values."""
    first: dict[Hashable, Node] = {}
    return rewrite(results, lambda node: first.setdefault(expression_of(node), node))


class Connections:
    """An undirected graph whose edges are pairs of nodes."""

    def __init__(self, pairs: Iterable[tuple[Node, Node]]) -> None:
        self._neighbours: dict[Node, list[Node]] = defaultdict(list)
        for first, second in pairs:
            self._neighbours[first].append(second)
            self._neighbours[second].append(first)

    def reached_from(self, starts: Iterable[Node]) -> set[Node]:
        """The connected components that hold `starts`."""
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self._neighbours[node]
        return found
