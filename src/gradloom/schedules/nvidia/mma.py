"""Multiplies tiles, with either of two kinds of tensor-core instruction.

Both leave a warp's sums in the same *fragment*: 16 rows by some columns, spread over its threads.
Lane 4j + 2h + e of thread t holds row t / 4 + 8h, column 8j + 2 (t % 4) + e. So the four threads of
a *quad* share two rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.tiles import Tile

WARP = 32
WARP_ROWS = 16
WARPGROUP = 4 * WARP
WARPGROUP_ROWS = 4 * WARP_ROWS  # the rows of a warpgroup
MMA_K = 16  # of the depth, in one instruction


class Mma(ABC):
    """One warp's share of a product: the fragments at `rows`, by `width` from `first_column`."""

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
        """The thread's two columns in block j."""
        return self.first_column + 8 * block + self.thread % 4 * 2 + lane(2)

    @abstractmethod
    def start(self, sums: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        """Start sums + a b over the first `depth`. `a` is a tile, or a fragment of sums."""

    def finish(self, sums: list[Value], products_left: int = 0) -> list[Value]:
        """The sums can be read, once no more than so many later products are left."""
        return sums

    def as_operand(self, fragment: Value, step: int) -> Value:
        """Sixteen columns of sums are laid out just as an instruction wants its left factor."""
        first = step * MMA_K // 2
        pairs = [ptx.pair(fragment[n], fragment[n + 1]) for n in range(first, first + 8, 2)]
        return self.builder.pack(pairs)


class WarpMma(Mma):
    """`mma.sync`: a warp loads its factors into registers, and multiplies them there."""

    def _load(self, tile: Tile, outer: Index, k: int, *, is_left: bool) -> Value:
        """16 by 16 as four matrices: a left factor's go down first, a right factor's deep first."""
        matrix, line = divmod(self.thread % WARP, 8)
        later, sooner = divmod(matrix, 2)
        outer_half, k_half = (sooner, later) if is_left else (later, sooner)
        at = (outer + outer_half * 8, k_half * 8 + k)
        row, column = at[::-1] if tile.is_transposed else at
        return ptx.ldmatrix(
            self.builder, tile.chunk(row + line, column), is_transposed=tile.is_transposed
        )

    def start(self, sums: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        builder = self.builder
        blocks = [[builder.pick([x], range(n, n + 4)) for n in range(0, x.lanes, 4)] for x in sums]
        for step in range(k // MMA_K):
            if isinstance(a, Tile):
                lefts = [self._load(a, row, step * MMA_K, is_left=True) for row in self.rows]
            else:
                lefts = [self.as_operand(a, step)]
            for first in range(0, len(blocks[0]), 2):
                rights = self._load(b, self.first_column + 8 * first, step * MMA_K, is_left=False)
                for left, own in zip(lefts, blocks, strict=True):
                    for half in range(2):
                        right = builder.pick([rights], [2 * half, 2 * half + 1])
                        own[first + half] = ptx.mma_sync(own[first + half], left, right)
        return [builder.pack([block[n] for block in own for n in range(4)]) for own in blocks]


class WarpgroupMma(Mma):
    """`wgmma`: four warps multiply 64 rows together, straight from shared memory."""

    def __init__(self, builder: Builder, thread: Index) -> None:
        super().__init__(builder, thread, [thread // WARP * WARP_ROWS], ZERO)

    def start(self, sums: list[Value], a: Tile | Value, b: Tile, k: int) -> list[Value]:
        def describe(tile: Tile, outer: Index, step: int) -> ptx.Descriptor:
            corner = tile.corner(outer, Index(step * MMA_K))
            return ptx.describe(
                self.builder, corner, 4 * tile.panel_words, is_transposed=tile.is_transposed
            )

        first_row = self.thread // WARPGROUP * WARPGROUP_ROWS
        terms = [
            (
                describe(a, first_row, step) if isinstance(a, Tile) else self.as_operand(a, step),
                describe(b, ZERO, step),
            )
            for step in range(k // MMA_K)
        ]
        return [ptx.wgmma(sums[0], terms)]

    def finish(self, sums: list[Value], products_left: int = 0) -> list[Value]:
        return [ptx.wgmma_wait(sums[0], products_left)]
