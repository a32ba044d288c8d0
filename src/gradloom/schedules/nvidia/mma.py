"""The MMA (matrix multiply-accumulate) instructions of tensor cores: mma.sync and wgmma.

Both keep a warp's accumulators in the same kind of *fragment*: 16 rows by some columns, spread over
the registers of its 32 threads. A thread's share is one vector. Lane 4j + 2h + e of that vector in
thread t holds row t / 4 + 8h and column 8j + 2 (t % 4) + e. So each thread has two rows (h is the
`half`), which it shares with the three other threads of its *quad*.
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

    def row_of(self, half: int, fragment: int = 0) -> Index:
        return self.rows[fragment] + self.thread % WARP // 4 + 8 * half

    def columns_of(self, block: int) -> Index:
        """The thread's two columns in a block of eight, which is j in the layout above."""
        return self.first_column + 8 * block + self.thread % 4 * 2 + lane(2)

    @abstractmethod
    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        """Start accumulators + a b over a length `k`, and return what `finish` takes.

        `a` is a tile in shared memory, or the accumulator fragment of an earlier product.
        """

    def finish(self, accumulators: list[Value], pending: int = 0) -> list[Value]:
        """Wait for the accumulators, while the last `pending` products may stay in flight."""
        return accumulators

    def as_operand_a(self, fragment: Value, k_block: int, dtype: DType) -> Value:
        """Sixteen columns of an accumulator, rounded, as the operand A of another product.

        The two fragment layouts agree, so no value has to move between threads.
        """
        first = k_block * MMA_K // 2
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
        row, column = at[::-1] if tile.is_transposed else at
        return ptx.ldmatrix(
            self.builder, tile.chunk(row + line, column), is_transposed=tile.is_transposed
        )

    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        builder = self.builder
        blocks = [
            [builder.pick([x], range(n, n + 4)) for n in range(0, x.lanes, 4)] for x in accumulators
        ]
        for k_block in range(k // MMA_K):
            if isinstance(a, Tile):
                lefts = [self._load(a, row, k_block * MMA_K, is_left=True) for row in self.rows]
            else:
                lefts = [self.as_operand_a(a, k_block, b.dtype)]
            for first in range(0, len(blocks[0]), 2):
                rights = self._load(
                    b, self.first_column + 8 * first, k_block * MMA_K, is_left=False
                )
                for left, own in zip(lefts, blocks, strict=True):
                    for half in range(2):
                        right = builder.pick([rights], [2 * half, 2 * half + 1])
                        own[first + half] = ptx.mma_sync(own[first + half], left, right, b.dtype)
        return [builder.pack([block[n] for block in own for n in range(4)]) for own in blocks]


class WarpgroupMma(Mma):
    """`wgmma`: four warps multiply 64 rows together, straight from shared memory."""

    def __init__(self, builder: Builder, thread: Index) -> None:
        super().__init__(builder, thread, [thread // WARP * WARP_ROWS], ZERO)

    def start(self, accumulators: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        def describe(tile: Tile, outer: Index, k_block: int) -> ptx.Descriptor:
            corner = tile.corner(outer, Index(k_block * MMA_K))
            return ptx.describe(
                self.builder, corner, 4 * tile.panel_words, is_transposed=tile.is_transposed
            )

        first_row = self.thread // WARPGROUP * WARPGROUP_ROWS
        terms = [
            (
                describe(a, first_row, k_block)
                if isinstance(a, Tile)
                else self.as_operand_a(a, k_block, b.dtype),
                describe(b, ZERO, k_block),
            )
            for k_block in range(k // MMA_K)
        ]
        return [ptx.wgmma(accumulators[0], terms, b.dtype)]

    def finish(self, accumulators: list[Value], pending: int = 0) -> list[Value]:
        return [ptx.wgmma_wait(accumulators[0], pending)]
