"""Matrix products on cooperative matrices. Convolutions are these too, as implicit GEMMs.

A group computes one tile of the result, and each of its subgroups one block of that tile. In each
step along K, the threads copy a tile of A and one of B into shared memory, from where the subgroups
load fragments and multiply them.
"""

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import MatrixShape
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.matrices import MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.cooperative_matrix.accumulators import Accumulators, from_tile
from gradloom.schedules.cooperative_matrix.epilogue import finish
from gradloom.schedules.cooperative_matrix.tiles import Copy, Tile, pipelined
from gradloom.schedules.cooperative_matrix.tiling import Tiling, ranked_tilings
from gradloom.schedules.problems import Matmul, ceiling_divide
from gradloom.schedules.tile_grid import Destination, Place, TileGrid


def schedule_matmul(instruction: MatrixShape, builder: Builder, problem: Matmul) -> None:
    unit, capabilities = MatrixUnit(builder, instruction), builder.capabilities
    tiling = builder.choose(ranked_tilings(capabilities, problem.shape, problem.split_k))
    grid = TileGrid(builder, problem, tiling.rows, tiling.columns, tiling.k)
    group, thread = builder.launch(grid.count, tiling.subgroups * capabilities.subgroup)
    memory, place = builder.array(tiling.words), grid.place(group)
    subgroup = thread // capabilities.subgroup
    block = Accumulators(unit, *tiling.block)
    top, left = subgroup // tiling.across * block.rows, subgroup % tiling.across * block.columns
    sums = ColumnSums(unit, grid, tiling, place, thread) if problem.store_column_sum else None

    def tiles(stage: Index) -> tuple[Tile, Tile]:
        origin = stage * tiling.stage_words
        a = Tile(unit, memory, origin, tiling.rows, tiling.k, problem.a.is_k_major)
        return a, Tile(unit, memory, a.end, tiling.columns, tiling.k, problem.b.is_k_major)

    def corners(step: Index) -> list[tuple[Index, Index]]:
        return [(x, grid.first_k(place, step)) for x in (place.first_row, place.first_column)]

    pairs = zip(tiles(ZERO), grid.sources(place), strict=True)
    copies = [Copy(tile, thread, source) for tile, source in pairs]
    steps = ZERO, Index(grid.steps)
    for _, (a, b) in pipelined(builder, steps, tiling.stages, copies, corners, tiles):
        operands = from_tile(a, Type.MATRIX_A, top), from_tile(b, Type.MATRIX_B, left)
        block.add_product(*operands, tiling.k)
        if sums is not None:
            sums.add(a)

    own = Place(place.result, place.first_row + top, place.first_column + left)
    finish(block, memory, thread, grid.destination(own))
    if sums is not None:
        sums.store(memory)


class ColumnSums:
    """Fused column sums: A summed over K, as its product with a matrix of ones.

    In a weight's gradient, dYᵀ X, those sums are the gradient of the bias. All the groups in a row
    of tiles have the same rows of A, so their subgroups share the fragments out among them.
    """

    def __init__(
        self, unit: MatrixUnit, grid: TileGrid, tiling: Tiling, place: Place, thread: Index
    ) -> None:
        self._unit, self._problem, self._place, self._thread = unit, grid.problem, place, thread
        builder, (m, n) = unit.builder, (unit.shape.m, unit.shape.n)
        subgroup = thread // builder.capabilities.subgroup
        sharer = subgroup * grid.across + place.first_column // tiling.columns
        sharers, fragments = tiling.subgroups * grid.across, tiling.rows // m
        numbers = [sharer + n * sharers for n in range(ceiling_divide(fragments, sharers))]
        # For each fragment: the condition that it exists, its first row, and its sums.
        self._shares = [
            (below(x, fragments), builder.clamp(x, fragments) * m, Accumulators(unit, m, n))
            for x in numbers
        ]

    def add(self, a: Tile) -> None:
        builder, ones = self._unit.builder, self._unit.filled(Type.MATRIX_B, 1)
        for is_own, top, sums in self._shares:
            with builder.when(builder.holds(is_own)):
                sums.add_product(from_tile(a, Type.MATRIX_A, top), lambda *_: ones, a.k)

    def store(self, memory: Buffer) -> None:
        """Every column of the product holds the sums, and the first is stored."""
        builder, problem, place = self._unit.builder, self._problem, self._place

        def store_sum(row: Index, _: Index, total: Value) -> None:
            assert problem.store_column_sum is not None
            problem.store_column_sum(place.result, row, total)

        for is_own, top, sums in self._shares:
            with builder.when(builder.holds(is_own)):
                to = Destination(place.first_row + top, ZERO, problem.shape.rows, 1, store_sum)
                finish(sums, memory, self._thread, to)
