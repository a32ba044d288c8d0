"""Loops in a graph: one body that runs once for each row of some sequences."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.graph.node import Graph, Node, capture, topological_order
from gradloom.graph.ops import Op

# Computing these again in every step costs less than storing them.
_FREE = (Op.CONSTANT, Op.IOTA, Op.BROADCAST)


class Scan(NamedTuple):
    """The body has one input for each operand: first the carries, then items, then fixed values.

    A carry starts as its operand. An item is the step's row of its operand. The body's outputs are
    the next carries, and then values that are stacked, each in the step's row.
    """

    body: Graph
    carries: int
    items: int
    length: int
    is_reversed: bool  # the steps take the rows from the last to the first


class Carry(NamedTuple):
    initial: Node
    current: Node  # what stands for it in the body
    following: Node


def varying_nodes(outputs: Iterable[Node], sources: Iterable[Node]) -> dict[Node, None]:
    """The `sources`, and whatever is made from them on the way to `outputs`, operands first."""
    varying = dict.fromkeys(sources)
    for node in topological_order(outputs, varying.__contains__):
        if any(operand in varying for operand in node.operands):
            varying[node] = None
    return varying


def make_scan(
    carries: Sequence[Carry],
    sequences: dict[Node, Node],
    stacked: Sequence[Node],
    length: int,
    is_reversed: bool,
) -> list[Node]:
    """The last value of each carry, and then every step's value of each of `stacked`.

    `sequences` gives the sequence for each node that stands for an item. What depends on neither
    carries nor items is computed once, before the loop (loop-invariant code motion).
    """
    sources = {carry.current: carry.initial for carry in carries} | sequences
    outputs = [*(carry.following for carry in carries), *stacked]
    varying = varying_nodes(outputs, sources)

    def is_input(node: Node) -> bool:
        return node in sources or not (node in varying or node.op in _FREE)

    # Naming the sources first puts them first among the inputs.
    graph, inputs = capture([*sources, *outputs], is_input=is_input)
    body = graph._replace(outputs=graph.outputs[len(sources) :])
    scan = Scan(body, len(carries), len(sequences), length, is_reversed)
    loop = Node(Op.SCAN, tuple(sources.get(x, x) for x in inputs), (), DType.FLOAT32, scan)
    return [result_of(loop, number) for number in range(len(outputs))]


def result_of(loop: Node, number: int) -> Node:
    scan: Scan = loop.attribute
    flat_node = scan.body.flat_nodes[scan.body.outputs[number]]
    shape = flat_node.shape if number < scan.carries else (scan.length, *flat_node.shape)
    return Node(Op.SCAN_RESULT, (loop,), shape, flat_node.dtype, number)


class Pruned(NamedTuple):
    scan: Scan
    operands: list[int]  # the old number of each operand that is left
    results: list[int]  # the old number of each result that is left


def prune(scan: Scan, wanted: Iterable[int]) -> Pruned:
    """The scan without the work and the operands that its `wanted` results do not need."""
    nodes = scan.body.nodes()
    inputs = [node for node in nodes if node.op is Op.INPUT]
    results: list[int] = []
    needed: set[Node] = set()
    kept = set(wanted)
    # A carry that a needed value reads is needed too, and may read others.
    while len(results) < len(kept):
        results = sorted(kept)
        needed = set(topological_order(nodes[scan.body.outputs[n]] for n in results))
        kept.update(n for n in range(scan.carries) if inputs[n] in needed)
    carries = [n for n in results if n < scan.carries]
    others = [n for n in range(scan.carries, len(inputs)) if inputs[n] in needed]
    operands = carries + others
    graph, _ = capture(
        [*(inputs[n] for n in operands), *(nodes[scan.body.outputs[n]] for n in results)]
    )
    smaller = scan._replace(
        body=graph._replace(outputs=graph.outputs[len(operands) :]),
        carries=len(carries),
        items=sum(n < scan.carries + scan.items for n in others),
    )
    return Pruned(smaller, operands, results)


def without_unused_results(results: Sequence[Node]) -> list[Node]:
    """The same values, from scans that are pruned. A scan offers all that a gradient may need."""
    order = topological_order(results)
    needed = set(results)
    wanted: dict[Node, set[int]] = {}
    pruned: dict[Node, Pruned] = {}
    for node in filter(needed.__contains__, reversed(order)):
        if node.op is Op.SCAN:
            pruned[node] = prune(node.attribute, wanted[node])
            needed.update(node.operands[n] for n in pruned[node].operands)
            continue
        if node.op is Op.SCAN_RESULT:
            wanted.setdefault(node.operands[0], set()).add(node.attribute)
        needed.update(node.operands)
    if not pruned:
        return list(results)

    copies: dict[Node, Node] = {}
    for node in filter(needed.__contains__, order):
        if node.op is Op.SCAN:
            operands = tuple(copies[node.operands[n]] for n in pruned[node].operands)
            copies[node] = Node(Op.SCAN, operands, (), node.dtype, pruned[node].scan)
        elif node.op is Op.SCAN_RESULT:
            (loop,) = node.operands
            copies[node] = result_of(copies[loop], pruned[loop].results.index(node.attribute))
        elif node.operands:
            copies[node] = node.with_operands(copies[x] for x in node.operands)
        else:
            copies[node] = node
    return [copies[node] for node in results]
