"""The MMA (matrix multiply-accumulate) instructions of tensor cores: mma.sync and wgmma.

Both keep a warp's accumulators in the same kind of *fragment*: 16 rows by some columns, spread over
the registers of its 32 threads. A thread's share is one vector. Lane 4j + 2h + e of that vector in
thread t holds row t / 4 + 8h and column 8j + 2 (t % 4) + e. So each thread has two rows (h is the
`row_half`), which it shares with the three other threads of its *quad*. j numbers the *octets*:
the runs of eight columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.tiles import Tile

WARP = 32
WARP_ROWS = 16
WARPGROUP = 4 * WARP
WARPGROUP_ROWS = 4 * WARP_ROWS
MMA_K = 16  # the length of K that one instruction multiplies


def with_uniform_warp(builder: Builder, thread: Index) -> Index:
    """The same number, in a form that shows the assembler that a warp's threads share their warp.

    What depends only on the warp, as wgmma's descriptors do, then stays in uniform registers.
    """
    warp = thread // WARP
    return builder.index(ptx.uniform(builder.integer(warp)), 0, warp.high) * WARP + thread % WARP


class Mma(ABC):
    """One warp's share of a product: a fragment at each of `rows`, from `first_column` on."""

    def __init__(
        self,
        builder: Builder,
        thread: Index,
        rows: Sequence[Index],
        first_column: Index,
    ) -> None:
        self.builder, self.thread = builder, thread
        self.rows, self.first_column = rows, first_column

    def zeros(self, width: int) -> list[Value]:
        return [self.builder.constant(0, Type.FLOAT, width // 2) for _ in self.rows]

    def row_of(self, row_half: int, fragment: int = 0) -> Index:
        return self.rows[fragment] + self.thread % WARP // 4 + 8 * row_half

    def columns_of(self, octet: int) -> Index:
        """The thread's two columns in one octet."""
        return self.first_column + 8 * octet + self.thread % 4 * 2 + lane(2)

    @abstractmethod
    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        """Start accumulators + a b over a length `k`, and return what `wait` takes.

        `a` is a tile in shared memory, or the accumulator fragment of an earlier product.
        """

    def wait(self, accumulators: list[Value], pending: int = 0) -> list[Value]:
        """Wait until at most the last `pending` products are in flight.

        The accumulators of a product that is still in flight may go to `start`, but not be read.
        """
        return accumulators

    def as_operand_a(self, fragment: Value, k_slice: int, dtype: DType) -> Value:
        """Sixteen columns of an accumulator, rounded, as the operand A of another product.

        The two fragment layouts agree, so no value has to move between threads.
        """
        first = k_slice * MMA_K // 2
        pairs = [ptx.pair(fragment[n], fragment[n + 1], dtype) for n in range(first, first + 8, 2)]
        return self.builder.pack(pairs)


class WarpMma(Mma):
    """`mma.sync`: a warp loads its operands into registers, and multiplies them there."""

    def _load(self, tile: Tile, outer: Index, k: int, *, is_left: bool) -> Value:
        """Load 16 by 16 elements of a tile with ldmatrix, as four matrices of 8 by 8.

        The instruction wants A's matrices in order down the rows first, and B's along K first.
        """
        matrix, line = divmod(self.thread % WARP, 8)
        later, sooner = divmod(matrix, 2)
        outer_half, k_half = (sooner, later) if is_left else (later, sooner)
        at = (outer + outer_half * 8, k_half * 8 + k)
        row, column = at[::-1] if tile.is_mn_major else at
        return ptx.ldmatrix(
            self.builder, tile.chunk(row + line, column), is_transposed=tile.is_mn_major
        )

    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        builder = self.builder
        octets = [
            [builder.pick([x], range(n, n + 4)) for n in range(0, x.lanes, 4)] for x in accumulators
        ]
        for k_slice in range(k // MMA_K):
            if isinstance(a, Tile):
                lefts = [self._load(a, row, k_slice * MMA_K, is_left=True) for row in self.rows]
            else:
                lefts = [self.as_operand_a(a, k_slice, b.dtype)]
            for first in range(0, len(octets[0]), 2):
                rights = self._load(
                    b, self.first_column + 8 * first, k_slice * MMA_K, is_left=False
                )
                for left, own in zip(lefts, octets, strict=True):
                    for n in range(2):
                        right = builder.pick([rights], [2 * n, 2 * n + 1])
                        own[first + n] = ptx.mma_sync(own[first + n], left, right, b.dtype)
        return [builder.pack([octet[n] for octet in own for n in range(4)]) for own in octets]


class WarpgroupMma(Mma):
    """`wgmma`: four warps multiply 64 rows together, straight from shared memory."""

    def __init__(self, builder: Builder, thread: Index) -> None:
        super().__init__(builder, thread, [thread // WARP * WARP_ROWS], ZERO)

    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        def describe(tile: Tile, outer: Index) -> list[ptx.Descriptor]:
            """One for each slice of K. Each after the first costs only an addition."""
            first = ptx.describe(
                self.builder,
                self.builder.address(tile.memory, tile.corner(outer, ZERO)),
                4 * tile.panel_words,
                is_mn_major=tile.is_mn_major,
            )
            places = (tile.corner(ZERO, Index(n)) - tile.origin for n in range(0, k, MMA_K))
            return [first.moved(4 * place.constant) for place in places]

        lefts: Sequence[ptx.Descriptor | Value] = (
            describe(a, self.thread // WARPGROUP * WARPGROUP_ROWS)
            if isinstance(a, Tile)
            else [self.as_operand_a(a, k_slice, b.dtype) for k_slice in range(k // MMA_K)]
        )
        terms = [*zip(lefts, describe(b, ZERO), strict=True)]
        return [ptx.wgmma(accumulators[0], terms, b.dtype)]

    def wait(self, accumulators: list[Value], pending: int = 0) -> list[Value]:
        return [ptx.wgmma_wait(accumulators[0], pending)]
