"""Finds the nodes that elementwise work ties together."""

from collections import defaultdict
from collections.abc import Iterable

from gradloom.graph.node import Node


class Connections:
    """An undirected graph, made of pairs of nodes."""

    def __init__(self, pairs: Iterable[tuple[Node, Node]]) -> None:
        self._neighbours: dict[Node, list[Node]] = defaultdict(list)
        for first, second in pairs:
            self._neighbours[first].append(second)
            self._neighbours[second].append(first)

    def reached_from(self, starts: Iterable[Node]) -> set[Node]:
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self._neighbours[node]
        return found
