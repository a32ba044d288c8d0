"""Turns traces at a few sizes into one graph for every size.

A trace has only fixed numbers. Those that differ between traces are fitted by a formula in the
batch size and the length, and one more trace, at sizes that the fit has not seen, confirms each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gradloom.errors import UsageError
from gradloom.graph.build import decode
from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op


class Point(NamedTuple):
    """The sizes of one trace. The length is 0 unless it is free too."""

    batch: int
    length: int = 0


@dataclass(frozen=True)
class Formula:
    """A number that is known when the model runs: the sum of each factor times what it names."""

    one: int = 0
    batch: int = 0
    length: int = 0
    batch_times_length: int = 0

    def at(self, point: Point) -> int:
        per_row = self.batch + self.batch_times_length * point.length
        return self.one + per_row * point.batch + self.length * point.length


Size: TypeAlias = int | Formula
BATCH, LENGTH = Formula(batch=1), Formula(length=1)


def factors(size: Size) -> tuple[int, ...]:
    if isinstance(size, int):
        return (size, 0, 0, 0)
    return (size.one, size.batch, size.length, size.batch_times_length)


def weighted_sum(*terms: tuple[int, Size]) -> Size:
    columns = zip(*([weight * n for n in factors(size)] for weight, size in terms), strict=True)
    one, *others = map(sum, columns)
    return Formula(one, *others) if any(others) else one


def points_to_trace(length: int | None) -> list[Point]:
    """The last one confirms. A size of 1 would let a trace leave out views that others need."""
    if length is None:
        return [Point(2), Point(3), Point(17)]
    # Below the example's length, at which a slice of a table of positions would vanish.
    corners = [Point(batch, length - less) for less in (2, 1) for batch in (2, 3)]
    return [*corners, Point(17, length // 2)]


class SizeDependenceError(UsageError):
    """No one graph serves every size."""


def generalise(graphs: Sequence[Graph], points: Sequence[Point]) -> Graph:
    """One graph in which a Formula stands for each number that varies, also a constant's value."""
    if len({(len(graph.flat_nodes), graph.outputs) for graph in graphs}) > 1:
        raise SizeDependenceError("it runs different operations at different sizes")
    flat_nodes = zip(*(graph.flat_nodes for graph in graphs), strict=True)
    return graphs[0]._replace(
        flat_nodes=tuple(_merged_node(versions, points) for versions in flat_nodes)
    )


def _merged_node(versions: Sequence[FlatNode], points: Sequence[Point]) -> FlatNode:
    first = versions[0]
    if len({(node.op, node.operands, node.dtype) for node in versions}) > 1:
        raise SizeDependenceError("it runs different operations at different sizes")
    attributes = [node.attribute for node in versions]
    if first.op is Op.CONSTANT and len(set(attributes)) > 1:
        values = [decode(attribute, first.dtype) for attribute in attributes]
        attributes = [int(value) if value % 1 == 0 else value for value in values]
    shape = _merge([node.shape for node in versions], points, first.op)
    return first._replace(shape=shape, attribute=_merge(attributes, points, first.op))


def _merge(versions: Sequence[Any], points: Sequence[Point], op: Op) -> Any:
    first = versions[0]
    if all(version == first for version in versions[1:]):
        return first
    if isinstance(first, Graph):
        return generalise(versions, points)
    if all(isinstance(version, tuple) and len(version) == len(first) for version in versions):
        items = [_merge(parts, points, op) for parts in zip(*versions, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    if all(isinstance(version, int) and not isinstance(version, bool) for version in versions):
        formula = _fit(versions, points)
        if all(formula.at(point) == n for point, n in zip(points, versions, strict=True)):
            return formula
    name = "array" if op is Op.INPUT else op.name.lower().replace("_", " ")
    raise SizeDependenceError(
        f"one {name} in it changes with the sizes, and not in proportion to them"
    )


def _fit(values: Sequence[int], points: Sequence[Point]) -> Formula:
    """The points before the last are one apart, so differences are slopes."""
    batch, length = points[0]
    by_batch, by_length, by_both = values[1] - values[0], 0, 0
    if length:
        by_both = values[3] - values[2] - by_batch
        by_length = values[2] - values[0] - by_both * batch
        by_batch -= by_both * length
    slopes = Formula(0, by_batch, by_length, by_both)
    return Formula(values[0] - slopes.at(points[0]), by_batch, by_length, by_both)
