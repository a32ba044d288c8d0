"""One subgroup's share of a product: a block of float32 accumulators, in fragments."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.matrices import MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.cooperative_matrix.tiles import Tile

# Gives the fragment of an operand at (outer, k), counted from the corner of the block.
Fragments: TypeAlias = Callable[[int, int], Value]


def from_tile(tile: Tile, type: Type, first: Index = ZERO) -> Fragments:
    return lambda outer, k: tile.fragment(type, first + outer, k)


class Accumulators:
    """[rows, columns], which start as zeros."""

    def __init__(self, unit: MatrixUnit, rows: int, columns: int) -> None:
        self.unit, self.rows, self.columns = unit, rows, columns
        self._tops, self._lefts = range(0, rows, unit.shape.m), range(0, columns, unit.shape.n)
        zeros = unit.filled(Type.ACCUMULATOR, 0)
        self._fragments = {
            (top, left): unit.builder.local(zeros) for top in self._tops for left in self._lefts
        }

    def operands(self, a: Fragments, b: Fragments, first_k: int) -> list[Value]:
        """For one instruction's length of K: a column of A's fragments, then a row of B's."""
        return [a(top, first_k) for top in self._tops] + [b(left, first_k) for left in self._lefts]

    def multiply(self, operands: Sequence[Value]) -> None:
        """Add the product of `operands`, each of which serves a row or a column of the block."""
        count = len(self._tops)
        for left, b in zip(self._lefts, operands[count:], strict=True):
            for top, a in zip(self._tops, operands[:count], strict=True):
                own = self._fragments[top, left]
                own.set(self.unit.multiply_add(a, b, own.get()))

    def add_product(self, a: Fragments, b: Fragments, k: int) -> None:
        for first_k in range(0, k, self.unit.shape.k):
            self.multiply(self.operands(a, b, first_k))

    def scale_rows(self, memory: Buffer, origin: Index, stride: int) -> None:
        """By a [rows, n] matrix in shared memory, in which each row repeats its factor."""
        unit = self.unit
        for top in self._tops:
            address = unit.address(memory, origin + top * stride, stride)
            factors = unit.load(Type.ACCUMULATOR, address)
            for own in (self._fragments[top, left] for left in self._lefts):
                own.set(unit.scaled(own.get(), factors))

    def store(
        self,
        memory: Buffer,
        origin: Index,
        stride: int,
        part: Sequence[range] | None = None,
        *,
        is_transposed: bool = False,
    ) -> None:
        """Write the block to shared memory, or the `part` of it with those rows and columns."""
        rows, columns = part or (range(self.rows), range(self.columns))
        for (top, left), own in self._fragments.items():
            if top in rows and left in columns:
                y, x = top - rows.start, left - columns.start
                first = origin + (x * stride + y if is_transposed else y * stride + x)
                address = self.unit.address(memory, first, stride, is_column_major=is_transposed)
                self.unit.store(address, own.get())
