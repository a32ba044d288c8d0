"""What every pass uses to walk and rewrite a graph. A graph is the list of its results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradloom.dtypes import Precision
from gradloom.graph.node import Node, Results, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities

Rule = Callable[[Node], Node]
_INPUT = Op.INPUT  # Python 3.11 is slow to look up a member of an enum


class Target(NamedTuple):
    """What a graph is compiled for."""

    capabilities: Capabilities
    precision: Precision = "f32"
    is_loop_body: bool = False  # some of its tensors are then one row of a sequence


def _rewritten(
    results: Sequence[Node], usual: Rule | None, own: Mapping[Node, Rule], *, merges: bool = False
) -> Results:
    """A node's rule gets a copy of it that has the new operands. All passes spend their time here.

    With `merges`, each new node is replaced by the first that computes the same.
    """
    changed: dict[Node, Node] = {}
    are_unchanged, latest = changed.keys().isdisjoint, changed.get
    first: dict[Hashable, Node] = {}
    for node in topological_order(results):
        new, operands = node, node.operands
        if not are_unchanged(operands):
            operands = tuple(map(latest, operands, operands))
            new = Node(node.op, operands, node.shape, node.dtype, node.attribute)
        if rule := usual or (own and own.get(node)):
            new = rule(new)
        if merges and new.op is not _INPUT:
            new = first.setdefault((new.op, new.operands, new.shape, new.dtype, new.attribute), new)
        if new is not node:
            changed[node] = new
    return Results(map(latest, results, results)) if changed else _unchanged(results)


def _unchanged(results: Sequence[Node]) -> Results:
    return results if type(results) is Results else Results(results)


def rewrite(results: Sequence[Node], rule: Rule) -> list[Node]:
    """Replace every node, operands first, with what `rule` makes of it."""
    return _rewritten(results, rule, {})


def rewrite_chosen(results: Sequence[Node], rules: Mapping[Node, Rule]) -> list[Node]:
    """Replace the nodes that an analysis of the whole graph has chosen, each by its own rule."""
    return _rewritten(results, None, rules) if rules else _unchanged(results)


def rewrite_and_merge(results: Sequence[Node], rule: Rule) -> list[Node]:
    """`rewrite` and common subexpression elimination in one walk.

    It merges only the nodes that `rule` returns, and not any new operands of theirs.
    """
    return _rewritten(results, rule, {}, merges=True)


def substitute(results: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Replace nodes with expressions over any of the graph's nodes, even over later ones.

    If a replacement would then depend on itself, the graph stays as it is.
    """
    if not replacements:
        return list(results)
    done: dict[Node, Node] = {}
    entered: set[Node] = set()
    stack = [(node, False) for node in results]
    while stack:
        node, is_leaving = stack.pop()
        needed = (replacements[node],) if node in replacements else node.operands
        if is_leaving:
            new = tuple(done[x] for x in needed)
            same = node if new == node.operands else node.with_operands(new)
            done[node] = new[0] if node in replacements else same
        elif node not in entered:
            entered.add(node)
            stack += [(node, True), *((x, False) for x in needed)]
        elif node not in done:
            return list(results)
    return [done[node] for node in results]


def expression_of(node: Node) -> Hashable:
    """What is equal for two nodes that compute the same thing from the same operands."""
    if node.op is Op.INPUT:
        return node
    return node.op, node.operands, node.shape, node.dtype, node.attribute


def eliminate_common_subexpressions(results: Sequence[Node]) -> list[Node]:
    """Compute equal nodes once. This is how a gradient rule shares the forward pass's values."""
    if type(results) is Results and results.when_distinct == results:
        return results
    distinct = _rewritten(results, None, {}, merges=True)
    distinct.when_distinct = [*distinct]
    return distinct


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
