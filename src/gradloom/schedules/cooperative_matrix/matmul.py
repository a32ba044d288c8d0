"""Matrix products on cooperative matrices. Convolutions are these too, as implicit GEMMs.

A group computes one tile of the result, and each of its subgroups one block of that tile. In each
step along K, the threads copy a tile of A and one of B into shared memory, from where the subgroups
load fragments and multiply them. Meanwhile the next step's tiles are on their way into registers.
"""

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import MatrixShape
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.matrices import MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.cooperative_matrix.accumulators import Accumulators, from_tile
from gradloom.schedules.cooperative_matrix.epilogue import run_epilogue
from gradloom.schedules.cooperative_matrix.tiles import Copy, Tile
from gradloom.schedules.cooperative_matrix.tiling import Tiling, ranked_tilings
from gradloom.schedules.problems import Matmul, ceiling_divide
from gradloom.schedules.tile_grid import Destination, Place, TileGrid


class _Group:
    def __init__(self, unit: MatrixUnit, problem: Matmul) -> None:
        builder, capabilities = unit.builder, unit.builder.capabilities
        tilings = ranked_tilings(capabilities, problem.shape, problem.split_k)
        # Every tiling takes K in order. Only the zeros after its end differ: they turn -0 into +0.
        k = problem.shape.k
        tiling = builder.choose(tilings, None if problem.has_other_sums else lambda x: k % x.k == 0)
        self.builder, self.tiling = builder, tiling
        self.grid = TileGrid(builder, problem, tiling.rows, tiling.columns, tiling.k)
        group, thread = builder.launch(self.grid.count, tiling.subgroups * capabilities.subgroup)
        self.thread, self.place = thread, self.grid.place(group)

        self.memory = builder.array(tiling.words)
        a = Tile(unit, self.memory, ZERO, tiling.rows, tiling.k, problem.a.is_k_major)
        b = Tile(unit, self.memory, a.end, tiling.columns, tiling.k, problem.b.is_k_major)
        self.tiles = (a, b)
        pairs = zip(self.tiles, self.grid.sources(self.place), strict=True)
        self.copies = [Copy(tile, thread, source) for tile, source in pairs]

        self.block = Accumulators(unit, *tiling.block)
        y, x = divmod(thread // capabilities.subgroup, tiling.across)
        self.top, self.left = y * self.block.rows, x * self.block.columns
        self.fragments = (
            from_tile(a, Type.MATRIX_A, self.top),
            from_tile(b, Type.MATRIX_B, self.left),
        )
        self.column_sums = None
        if problem.store_column_sum is not None:
            self.column_sums = ColumnSums(unit, self.grid, tiling, self.place, thread)

    def run(self) -> None:
        self._fetch(ZERO)
        if self.tiling.loads_ahead:
            self._multiply_loading_ahead()
        else:
            self._multiply()
        place = self.place
        own = Place(place.result, place.first_row + self.top, place.first_column + self.left)
        run_epilogue(self.block, self.memory, self.thread, self.grid.destination(own))
        if self.column_sums is not None:
            self.column_sums.store(self.memory)

    def _multiply(self) -> None:
        for step in self.builder.loop(self.grid.steps):
            self._advance_to(step)
            self.block.add_product(*self.fragments, self.tiling.k)
            self._add_column_sums()
            self.builder.barrier()

    def _multiply_loading_ahead(self) -> None:
        """The same, with fragments loaded one instruction's length of K before they are needed.

        A step's last fragments are multiplied after the next step's first have been requested, so
        the matrix units have work while the tiles change.
        """
        builder, block, length = self.builder, self.block, self.block.unit.shape.k

        def multiply_all_but_last() -> list[Value]:
            operands = [register.get() for register in firsts]
            for first_k in range(length, self.tiling.k, length):
                following = block.operands(*self.fragments, first_k)
                block.multiply(operands)
                operands = following
            self._add_column_sums()
            builder.barrier()
            return operands

        self._advance_to(ZERO)
        firsts = [builder.local(fragment) for fragment in block.operands(*self.fragments, 0)]
        for step in builder.loop(self.grid.steps - 1):
            lasts = multiply_all_but_last()
            self._advance_to(step + 1)
            for register, fragment in zip(firsts, block.operands(*self.fragments, 0), strict=True):
                register.set(fragment)
            block.multiply(lasts)
        block.multiply(multiply_all_but_last())

    def _fetch(self, step: Index) -> None:
        first_k = self.grid.first_k(self.place, step)
        for copy, outer in zip(
            self.copies, (self.place.first_row, self.place.first_column), strict=True
        ):
            copy.fetch(outer, first_k)

    def _advance_to(self, step: Index) -> None:
        """Put the step's tiles, which have been fetched, in shared memory, and fetch the next."""
        for copy, tile in zip(self.copies, self.tiles, strict=True):
            copy.publish(tile)
        self.builder.barrier()
        # Fetching the last tiles twice costs less than a branch, which loads could not leave.
        if step.low + 1 < self.grid.steps:
            self._fetch(self.builder.clamp(step + 1, self.grid.steps))

    def _add_column_sums(self) -> None:
        if self.column_sums is not None:
            self.column_sums.add(self.tiles[0])


def schedule_matmul(instruction: MatrixShape, builder: Builder, problem: Matmul) -> None:
    _Group(MatrixUnit(builder, instruction), problem).run()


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
        """A subgroup without a fragment repeats the last one, which keeps the loop branch-free."""
        ones = self._unit.filled(Type.MATRIX_B, 1)
        for _, top, sums in self._shares:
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
                run_epilogue(sums, memory, self._thread, to)
