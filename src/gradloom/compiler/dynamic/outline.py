"""A graph as one list of nodes, the bodies of its scans included, so that two can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op


class Body(NamedTuple):
    """The attribute of a SCAN in an outline. The node's shape is (steps,)."""

    places: range  # of the body's nodes
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    carries: int
    items: int
    is_reversed: bool


def outline(graph: Graph) -> Sequence[FlatNode]:
    """The graph's own nodes keep their places, and each body follows."""
    nodes = list(graph.flat_nodes)
    for place, node in enumerate(nodes):  # it goes on through the bodies that it appends
        if node.op is not Op.SCAN:
            continue
        scan, start = node.attribute, len(nodes)
        nodes += (
            own._replace(operands=tuple(start + at for at in own.operands))
            for own in scan.body.flat_nodes
        )
        places = range(start, len(nodes))
        inputs = tuple(at for at in places if nodes[at].op is Op.INPUT)
        outputs = tuple(start + at for at in scan.body.outputs)
        body = Body(places, inputs, outputs, scan.carries, scan.items, scan.is_reversed)
        nodes[place] = node._replace(shape=(scan.length,), attribute=body)
    return nodes
