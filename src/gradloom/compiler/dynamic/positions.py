"""Index arithmetic on padded axes, written as graph nodes that read the true sizes from a table.

An element has a *position*, which it would have without padding, and a *place* in the padded axis.
For the axis (2, length) with a length of 3 and a bound of 4:

    place      0 1 2 3 4 5 6 7
    position   0 1 2 . 3 4 5 .

Padding may hold anything, NaN included. Whoever could let it reach a real element masks it first.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradloom.compiler.dynamic.factors import Factors, Variable, is_prefix, is_varying, joined
from gradloom.compiler.dynamic.template import Number, Template, Values, extent_of
from gradloom.dtypes import Array, DType, Scalar, Shape
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op


def _table_entries(template: Template) -> dict[DType, list[Variable | Number]]:
    """What the table of integers holds, and what that of floats does if there is one."""
    entries: dict[DType, list[Variable | Number]] = {DType.INT32: [*template.variables]}
    for number in template.varying_numbers:
        entries.setdefault(DType.FLOAT32 if number.is_float else DType.INT32, []).append(number)
    return entries


def tables_of(template: Template, values: Values) -> list[Array]:
    """The last inputs of a padded graph, for one call."""
    return [
        np.array(
            [values.extents[x] if isinstance(x, Variable) else values.numbers[x] for x in own],
            dtype.numpy,
        )
        for dtype, own in _table_entries(template).items()
    ]


def compute(op: Op, *operands: Node | int) -> Node:
    """A map of integers and booleans. Operands without axes are broadcast."""
    shape = max((x.shape for x in operands if isinstance(x, Node)), key=len, default=())
    return build.apply(
        op,
        *(
            build.broadcast(x, shape)
            if isinstance(x, Node)
            else build.constant(x, shape, DType.INT32)
            for x in operands
        ),
    )


def along(x: Node, axis: int, shape: Shape) -> Node:
    """`x`, which has one axis, as that axis of `shape`."""
    return build.broadcast(build.reshape(x, (x.size, *(1 for _ in shape[axis + 1 :]))), shape)


def select(condition: Node, x: Node, other: Node | Scalar) -> Node:
    other = other if isinstance(other, Node) else build.constant(other, x.shape, x.dtype)
    return build.cast(build.apply(Op.WHERE, condition, x, other), x.dtype)


def shifted(x: Node, axis: int, start: int, step: int, extent: int) -> Node:
    """A slice along one axis with a positive step, which has zeros where it reaches outside `x`."""
    before, after = max(-start, 0), max(start + (extent - 1) * step + 1 - x.shape[axis], 0)
    x = build.pad(x, [(before, after) if at == axis else (0, 0) for at in range(len(x.shape))])
    picked = range(start + before, start + before + extent * step, step)
    return build.strided_slice(
        x, [picked if at == axis else range(n) for at, n in enumerate(x.shape)]
    )


def fitted(x: Node, shape: Shape) -> Node:
    """`x` with the padding of each axis cut or extended to `shape`."""
    for axis, extent in enumerate(shape):
        x = shifted(x, axis, 0, 1, extent)
    return x


def take(x: Node, axis: int, places: Node) -> Node:
    order = [axis, *(at for at in range(len(x.shape)) if at != axis)]
    moved = build.transpose(x, order)
    rows = build.gather(build.reshape(moved, (x.shape[axis], x.size // x.shape[axis])), places)
    back = [order.index(at) for at in range(len(order))]
    return build.transpose(build.reshape(rows, (places.size, *moved.shape[1:])), back)


class Positions:
    def __init__(self, template: Template, bounds: Mapping[Variable, int]) -> None:
        self._bounds = bounds
        self.tables: list[Node] = []
        self._entries: dict[Variable | Number, Node] = {}
        for dtype, entries in _table_entries(template).items():
            self.tables.append(table := build.leaf((len(entries),), dtype))
            for at, entry in enumerate(entries):
                self._entries[entry] = build.reshape(shifted(table, 0, at, 1, 1), ())

    def value(self, x: int | Variable | Number) -> Node | int:
        return x if isinstance(x, int) else self._entries[x]

    def bound(self, factors: Factors) -> int:
        return extent_of(factors, self._bounds)

    def shape(self, axes: Sequence[Factors]) -> Shape:
        return tuple(map(self.bound, axes))

    def extent(self, factors: Factors) -> Node | int:
        """The true length of an axis."""
        if not is_varying(factors):
            return self.bound(factors)
        return functools.reduce(functools.partial(compute, Op.MULTIPLY), map(self.value, factors))

    def _digits(self, factors: Factors) -> list[Node]:
        """For each place, its index along each of the factors."""
        shape = tuple(self.bound((factor,)) for factor in factors) or (1,)
        indices = (along(build.iota((n,)), axis, shape) for axis, n in enumerate(shape))
        return [build.reshape(index, (math.prod(shape),)) for index in indices]

    def is_real(self, factors: Factors) -> Node:
        """For each place of an axis that varies, whether it is no padding."""
        tests = (
            compute(Op.LESS, digit, self.value(factor))
            for digit, factor in zip(self._digits(factors), factors, strict=True)
            if isinstance(factor, Variable)
        )
        return functools.reduce(functools.partial(compute, Op.AND), tests)

    def positions(self, factors: Factors) -> Node:
        """For each place, its position. That of padding is at most its place."""
        if is_prefix(factors):
            return build.iota((self.bound(factors),))
        position, *digits = self._digits(factors)
        for digit, factor in zip(digits, factors[1:], strict=True):
            position = compute(Op.ADD, compute(Op.MULTIPLY, position, self.value(factor)), digit)
        return position

    def places(self, factors: Factors, positions: Node) -> Node:
        """The place of each position. One that is out of range gets some place that exists."""
        rest = compute(Op.MAXIMUM, positions, 0)
        terms, stride = [], 1
        for factor in () if is_prefix(factors) else reversed(factors[1:]):
            terms.append(
                compute(Op.MULTIPLY, compute(Op.REMAINDER, rest, self.value(factor)), stride)
            )
            rest = compute(Op.FLOOR_DIVIDE, rest, self.value(factor))
            stride *= self.bound((factor,))
        first = compute(Op.MINIMUM, rest, self.bound(factors) // stride - 1)
        add = functools.partial(compute, Op.ADD)
        return functools.reduce(add, terms, compute(Op.MULTIPLY, first, stride))

    def masked(self, x: Node, axes: Mapping[int, Factors], fill: Scalar) -> Node:
        """`x` with `fill` in the padding of these axes."""
        tests = [
            along(self.is_real(own), at, x.shape) for at, own in axes.items() if is_varying(own)
        ]
        if not tests:
            return x
        return select(functools.reduce(functools.partial(compute, Op.AND), tests), x, fill)

    def moved(
        self, x: Node, axis: int, old: Factors, new: Factors, start: Node | int, step: int = 1
    ) -> Node:
        """The elements at the positions start, start + step and so on, in an axis `new`."""
        if isinstance(start, int) and step > 0 and is_prefix(old) and is_prefix(new):
            return shifted(x, axis, start, step, self.bound(new))
        positions = compute(Op.ADD, compute(Op.MULTIPLY, self.positions(new), step), start)
        return take(x, axis, self.places(old, positions))

    def drawn(self, random: Node, axes: Sequence[Factors]) -> Node:
        """The draws that the real elements would get without padding."""
        if is_prefix(factors := joined(axes)):
            return random
        # The rows' starts are stored, which keeps a draw cheap enough to inline into attention.
        starts = compute(Op.MULTIPLY, self.positions(factors[:-1]), self.value(factors[-1]))
        operands, shape = (
            (*random.operands, build.copy_of(starts)),
            (starts.size, random.size // starts.size),
        )
        return build.reshape(Node(Op.RANDOM, operands, shape, random.dtype), random.shape)

    def _as_rows(self, x: Node, factors: Factors) -> tuple[Node, Factors]:
        """Rows that have no padding within them, so that a gather can move whole vectors."""
        width = factors[-1] if isinstance(factors[-1], int) else 1
        return build.reshape(x, (x.size // width, width)), factors[:-1] if width > 1 else factors

    def spread(self, x: Node, axes: Sequence[Factors]) -> Node:
        """`x` starts with the real elements, in row-major order. This puts them in their places."""
        if is_prefix(factors := joined(axes)):
            return x
        rows, factors = self._as_rows(x, factors)
        return build.reshape(build.gather(rows, self.positions(factors)), x.shape)

    def packed(self, x: Node, axes: Sequence[Factors]) -> Node:
        """The inverse of `spread`."""
        if is_prefix(factors := joined(axes)):
            return x
        rows, factors = self._as_rows(x, factors)
        places = self.places(factors, build.iota(rows.shape[:1]))
        return build.reshape(build.gather(rows, places), x.shape)
