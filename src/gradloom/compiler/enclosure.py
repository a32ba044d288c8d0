"""Encloses a small graph in one node's attribute, so that the node's kernel computes all of it.

Fusion stores any value that would otherwise be computed twice. While a token is generated, a launch
costs far more than normalising or rotating one vector again. A pass that knows this encloses those
nodes, and fusion then sees only what they read.
"""

from collections.abc import Container, Sequence

from gradloom.graph.node import Graph, Node, behind_views, capture
from gradloom.graph.ops import Op


def enclosed(outputs: Sequence[Node], inside: Container[Node]) -> tuple[Graph, list[Node]]:
    """The graph of the nodes `inside`, and the operands that it takes from outside."""
    return capture(outputs, is_input=lambda node: node not in inside)


def opened(graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """The outputs of an enclosed graph, as nodes that read `operands`."""
    given, nodes = iter(operands), list[Node]()
    for op, places, shape, dtype, attribute in graph.flat_nodes:
        own = tuple(nodes[at] for at in places)
        nodes.append(next(given) if op is Op.INPUT else Node(op, own, shape, dtype, attribute))
    return [nodes[at] for at in graph.outputs]


def tensors_behind(operands: Sequence[Node]) -> int:
    """About how many buffers a kernel binds for these operands."""
    return len({x for x in map(behind_views, operands) if x.op not in (Op.CONSTANT, Op.IOTA)})
