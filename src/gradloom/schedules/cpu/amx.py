"""Products of bfloat16 on Intel's Advanced Matrix Extensions (AMX).

A core has eight *tile registers* of 16 rows by 16 words. One instruction adds a tile of A times a
tile of B, both of pairs (see pairs.py), to a tile of float32 sums. The microkernel keeps 2 by 2
tiles of sums, and has two tiles of each operand beside them.

A task computes one block of the result. For each K-block it packs both operands so that every tile
is 1 KB of contiguous memory: A as [16 words of K, row, word], and B as [16 columns, word, column].
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradloom.kernel.builder import Builder, at_least
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane, unflatten
from gradloom.kernel.language import Address, Type
from gradloom.schedules.cpu.packing import Matrix, Panels
from gradloom.schedules.cpu.tiles import even_size
from gradloom.schedules.problems import Matmul, MatmulShape, ceiling_divide

_SIDE = 16  # of a tile, in rows and in words
_SQUARE = 2 * _SIDE  # the side of the microkernel's sums
_TILES = 8
_A, _B = 4, 6  # the first tile register of each operand. Those before them hold the sums.
# A block's operands and sums take at most 1.3 MB, of a core's 2 MB of L2 cache.
_LONGEST_K_BLOCK, _LONGEST_SIDE = 256, 384
# In cycles for each word of K: to multiply for one element of the result, and to pack one word.
_MULTIPLY_COST, _PACK_COST = 1 / 256, 1 / 2
_TASK_COST = 4000


class _Blocking(NamedTuple):
    rows: int
    columns: int


def is_worthwhile(shape: MatmulShape) -> bool:
    """For a product over words. A smaller one would mostly multiply padding."""
    return min(shape.rows, shape.columns, shape.k) >= _SIDE // 2


def _ranked_blockings(capabilities: Capabilities, shape: MatmulShape) -> list[_Blocking]:
    def sides(extent: int) -> set[int]:
        fewest = ceiling_divide(extent, _LONGEST_SIDE)
        cuts = range(fewest, fewest + 4 + 2 * capabilities.processors)
        return {even_size(extent, parts, _SQUARE) for parts in cuts}

    def finishing_time(block: _Blocking) -> float:
        tasks = shape.batch * ceiling_divide(shape.rows, block.rows)
        tasks *= ceiling_divide(shape.columns, block.columns)
        step = block.rows * block.columns * _MULTIPLY_COST + sum(block) * _PACK_COST
        return ceiling_divide(tasks, capabilities.processors) * (step * shape.k + _TASK_COST)

    blocks = itertools.starmap(_Blocking, itertools.product(*map(sides, shape[1:3])))
    return sorted(sorted(blocks), key=finishing_time)


class _Tiles(Panels):
    """Panels that are one tile wide, so that any 16 steps of one are a tile."""

    def _place(self, panel: Index, step: Index) -> Index:
        return panel * self._size + step * _SIDE

    def address(self, panel: Index, step: Index) -> Address:
        return self._builder.address(self._memory, self._place(panel, step))

    def clear(self, panel: Index, step: Index, first_column: int = 0) -> None:
        columns = lane(_SIDE - first_column) + first_column
        zero = self._builder.constant(0, Type.FLOAT)
        self._builder.store(self._memory, self._place(panel, step) + columns, zero)


class _Task:
    def __init__(self, builder: Builder, problem: Matmul) -> None:
        self._builder, self._problem, shape = builder, problem, problem.shape
        self._block = block = builder.choose(_ranked_blockings(builder.capabilities, shape))
        self._k_block = even_size(shape.k, ceiling_divide(shape.k, _LONGEST_K_BLOCK), _SIDE)
        self._k_blocks = ceiling_divide(shape.k, self._k_block)
        down, across = map(ceiling_divide, shape[1:3], block)
        task, _ = builder.launch(shape.batch * down * across)
        self._batch, y, x = unflatten(task, (shape.batch, down, across))
        self._first_row, self._first_column = y * block.rows, x * block.columns

        a = Matrix(problem.a, self._batch, shape.rows, shape.k).transpose()
        b = Matrix(problem.b, self._batch, shape.columns, shape.k)
        self._a = _Tiles(builder, a, _SIDE, self._k_block, block.rows)
        self._b = _Tiles(builder, b, _SIDE, block.columns, self._k_block)
        # The added cache line keeps the rows of a tile from falling into one cache set.
        self._stride = block.columns + _SIDE
        self._sums = builder.array((_SQUARE if self._k_blocks == 1 else block.rows) * self._stride)

    def _call(self, intrinsic: str, arguments: str = "", place: Address | None = None) -> None:
        text = f"call void @llvm.x86.{intrinsic}({arguments})"
        if place is None:
            self._builder.assembly(text)
        else:
            self._builder.assembly(text, place=place)

    def _configure(self) -> None:
        """Palette 1, and then the bytes in a row of each register, and the rows of each."""
        builder = self._builder
        row_bytes, rows = 4 * _SIDE * 0x10001, _SIDE * 0x1010101
        words = [1, 0, 0, 0, *[row_bytes] * (_TILES // 2), 0, 0, 0, 0, rows, rows, 0, 0]
        memory = builder.array(len(words))
        packed = builder.pack([builder.constant(word, Type.INT) for word in words])
        builder.store(memory, ZERO + lane(len(words)), packed.bitcast(Type.FLOAT))
        self._call("ldtilecfg", "ptr $place", place=builder.address(memory, ZERO))

    def run(self) -> None:
        builder, shape, block = self._builder, self._problem.shape, self._block
        self._configure()
        for k_block in builder.loop(self._k_blocks):
            start, is_last = k_block * self._k_block, at_least(k_block, self._k_blocks - 1)
            self._a.copy(start, self._first_row)
            self._b.copy(self._first_column, start)
            with builder.when(builder.holds(is_last)):
                self._clear_past_k()
            for row in self._squares(self._first_row, block.rows, shape.rows):
                held = ZERO if self._k_blocks == 1 else row * self._stride
                for column in self._squares(self._first_column, block.columns, shape.columns):
                    self._multiply(row, column, k_block, held + column)
                with builder.when(builder.holds(is_last)):
                    self._store_strip(row, held)
        self._call("tilerelease")

    def _squares(self, first: Index, side: int, extent: int) -> Iterator[Index]:
        """A loop over the places in the block where a square starts, up to the result's edge."""
        start, count = first // _SQUARE, ceiling_divide(extent, _SQUARE)
        for square in self._builder.loop(side // _SQUARE, start, count):
            yield (square - start) * _SQUARE

    def _clear_past_k(self) -> None:
        """Fill up the last tiles along K with zeros: in both operands, since 0 * NaN is NaN."""
        builder, block = self._builder, self._block
        words = self._problem.shape.k - (self._k_blocks - 1) * self._k_block
        if rest := words % _SIDE:
            for row in builder.loop(block.rows):
                self._a.clear(Index(words // _SIDE), row, rest)
            for panel in builder.loop(block.columns // _SIDE):
                for step in builder.loop(_SIDE - rest, Index(words)):
                    self._b.clear(panel, step)

    def _multiply(self, row: Index, column: Index, k_block: Index, held: Index) -> None:
        builder, corners = self._builder, list(enumerate(itertools.product(range(2), repeat=2)))

        def move_sums(intrinsic: str) -> None:
            for register, (y, x) in corners:
                place = builder.address(self._sums, held + (y * self._stride + x) * _SIDE)
                arguments = f"i8 {register}, ptr $place, i64 {4 * self._stride}"
                self._call(intrinsic, arguments, place=place)

        for register, _ in corners:
            self._call("tilezero", f"i8 {register}")
        if self._k_blocks > 1:
            with builder.when(builder.holds(at_least(k_block, 1))):
                move_sums("tileloadd64")
        steps, all_steps = self._k_block // _SIDE, ceiling_divide(self._problem.shape.k, _SIDE)
        for number in builder.loop(steps, k_block * steps, all_steps):
            step = number - k_block * steps
            for register, (y, x) in corners:
                if x == 0:
                    place = self._a.address(step, row + y * _SIDE)
                    self._call("tileloadd64", f"i8 {_A + y}, ptr $place, i64 64", place=place)
                if y == 0:
                    # This load's hint keeps B, which streams past, from evicting A's strip from L1.
                    place = self._b.address(column // _SIDE + x, step * _SIDE)
                    self._call("tileloaddt164", f"i8 {_B + x}, ptr $place, i64 64", place=place)
                self._call("tdpbf16ps", f"i8 {register}, i8 {_A + y}, i8 {_B + x}")
        move_sums("tilestored64")

    def _store_strip(self, top: Index, held: Index) -> None:
        builder, shape, first = self._builder, self._problem.shape, self._first_row + top
        columns = self._block.columns, self._first_column, shape.columns
        for row in builder.loop(_SQUARE, first, shape.rows):
            origin = held + (row - first) * self._stride - self._first_column
            for column in builder.vectors(*columns, _SQUARE):
                total = builder.load(self._sums, origin + column)
                self._problem.store(self._batch, row, column, total)


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    """`problem` is over words."""
    _Task(builder, problem).run()
