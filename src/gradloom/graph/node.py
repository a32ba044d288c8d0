"""Nodes, and graphs as plain hashable data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import DType, Shape
from gradloom.graph.ops import ORDER_KEEPING_VIEWS, VIEWS, Op


class Node:
    """One operation and its result's type. Nodes never change, and compare by identity."""

    __slots__ = ("attribute", "dtype", "op", "operands", "shape", "size")

    def __init__(
        self,
        op: Op,
        operands: tuple["Node", ...],
        shape: Shape,
        dtype: DType,
        attribute: Any = None,
    ) -> None:
        self.op = op
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.attribute = attribute
        self.size: int = math.prod(shape)

    def with_operands(self, operands: Iterable["Node"]) -> "Node":
        return Node(self.op, tuple(operands), self.shape, self.dtype, self.attribute)

    def with_dtype(self, dtype: DType) -> "Node":
        return Node(self.op, self.operands, self.shape, dtype, self.attribute)

    @property
    def is_copy(self) -> bool:
        """A cast to the operand's own type. It changes no value, but is always stored."""
        return self.op is Op.CAST and self.dtype is self.operands[0].dtype

    def __repr__(self) -> str:
        name = "copy" if self.is_copy else self.op.name.lower()
        return f"{name} {self.dtype}{list(self.shape)}"


def behind_reshapes(node: Node) -> Node:
    """The node that holds the same elements in the same order."""
    while node.op in ORDER_KEEPING_VIEWS:
        node = node.operands[0]
    return node


def behind_views(node: Node) -> Node:
    """The node whose elements a chain of views shows."""
    while node.op in VIEWS:
        node = node.operands[0]
    return node


class Results(list[Node]):
    """A graph's results, with what is known of the graph, for the passes that leave it alone.

    Each fact is kept with a copy of the list, so a change to the list voids it.
    """

    _ordered: tuple[list[Node], list[Node]] = ([], [])  # (the results, their topological order)
    when_distinct: list[Node] | None = None  # the results when no two nodes were found equal

    def order(self) -> list[Node]:
        if self._ordered[0] != self:
            self._ordered = ([*self], topological_order([*self]))
        return self._ordered[1].copy()


def topological_order(
    results: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None
) -> list[Node]:
    """Every node that `results` need, operands first. It does not look behind an `is_leaf`."""
    if type(results) is Results and is_leaf is None:
        return results.order()
    order: list[Node] = []
    seen: set[Node] = set()
    # An explicit stack: a deep model is deeper than Python's recursion limit.
    stack: list[tuple[Node, Iterator[Node]]] = []
    unvisited = iter(results)  # the operands of the node on top of the stack that are left
    while True:
        for node in unvisited:
            if node in seen:
                continue
            seen.add(node)
            if node.operands and (is_leaf is None or not is_leaf(node)):
                stack.append((node, unvisited))
                unvisited = iter(node.operands)
                break
            order.append(node)
        else:
            if not stack:
                return order
            node, unvisited = stack.pop()
            order.append(node)


def listing(results: Sequence[Node]) -> str:
    """The graph as text for a person to read, with a line for each node."""
    names = {node: f"%{number}" for number, node in enumerate(topological_order(results))}
    lines = []
    for node, name in names.items():
        attribute = node.attribute
        if node.op is Op.CONSTANT:
            attribute = np.frombuffer(attribute, node.dtype.numpy).item()
        note = "" if attribute is None or node.op is Op.SCAN else f" <{attribute}>"
        operands = "".join(f" {names[operand]}" for operand in node.operands)
        lines.append(f"  {name} = {node}{operands}{note}")
    return "\n".join([*lines, f"  return {' '.join(names[node] for node in results)}"])


class FlatNode(NamedTuple):
    """A node whose operands are positions in a list. A `Graph` is such a list."""

    op: Op
    operands: tuple[int, ...]
    shape: Shape
    dtype: DType
    attribute: Any


class Graph(NamedTuple):
    """A computation without its data. Equal computations are equal, so a graph is a cache key.

    Its inputs are its INPUT nodes, in order. A run returns the `outputs`, and then each
    (input number, position) in `updates` has replaced the contents of that input.
    """

    flat_nodes: tuple[FlatNode, ...]
    outputs: tuple[int, ...]
    updates: tuple[tuple[int, int], ...] = ()

    def nodes(self) -> list[Node]:
        """A fresh `Node` for each flat one."""
        nodes: list[Node] = []
        node_at = nodes.__getitem__
        for op, operands, shape, dtype, attribute in self.flat_nodes:
            nodes.append(Node(op, tuple(map(node_at, operands)), shape, dtype, attribute))
        return nodes


def capture(
    outputs: Sequence[Node],
    updates: Sequence[tuple[Node, Node]] = (),
    is_input: Callable[[Node], bool] | None = None,
) -> tuple[Graph, list[Node]]:
    """The graph of `outputs` and of (input, new value) `updates`, and the nodes it takes in.

    Those are the INPUT nodes, unless `is_input` names others.
    """
    results = [*outputs, *(node for update in updates for node in update)]
    positions: dict[Node, int] = {}
    input_numbers: dict[Node, int] = {}
    flat_nodes: list[FlatNode] = []
    fields: tuple[Any, ...]
    position_of = positions.__getitem__
    for node in topological_order(results, is_input):
        positions[node] = len(flat_nodes)
        if is_input(node) if is_input else node.op is Op.INPUT:
            input_numbers[node] = len(input_numbers)
            fields = Op.INPUT, (), node.shape, node.dtype, None
        else:
            operands = tuple(map(position_of, node.operands))
            fields = node.op, operands, node.shape, node.dtype, node.attribute
        flat_nodes.append(tuple.__new__(FlatNode, fields))  # which skips a call in Python
    graph = Graph(
        tuple(flat_nodes),
        tuple(positions[node] for node in outputs),
        tuple((input_numbers[target], positions[value]) for target, value in updates),
    )
    return graph, list(input_numbers)
