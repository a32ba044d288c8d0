"""TMA loads: Hopper's tensor memory accelerator copies whole tiles into shared memory.

A tensor map, which the CUDA back end encodes, tells the hardware how a matrix lies in device
memory. One thread issues a load, and the hardware counts the bytes that have arrived at an
mbarrier.
"""

from collections.abc import Sequence

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Address
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.grid import Grid, Load
from gradloom.schedules.nvidia.tiles import PANEL, tile_words

_MBARRIER_WORDS = 2


class Mbarriers:
    """An array of mbarriers in shared memory, such as one for each stage of a pipeline."""

    def __init__(self, builder: Builder, length: int) -> None:
        self._builder, self._length = builder, length
        self._memory = builder.array(length * _MBARRIER_WORDS)

    def at(self, number: Index) -> Address:
        return self._builder.address(self._memory, number * _MBARRIER_WORDS)

    def initialise(self, arrivals: int) -> None:
        for number in range(self._length):
            ptx.mbarrier_init(self._builder, self.at(Index(number)), arrivals)

    def arrive(self, number: Index) -> None:
        ptx.mbarrier_arrive(self._builder, self.at(number))

    def wait(self, number: Index, phase: Index) -> None:
        """Wait until an mbarrier has completed `phase`. Phase -1 is complete from the start."""
        ptx.mbarrier_wait(self.at(number), self._builder.integer(phase % 2))


def _tensor_map(load: Load) -> Address:
    assert load.source.operand.make_tensor_map is not None
    tensor_map = load.source.operand.make_tensor_map((PANEL, load.tile.stored_rows))
    return load.tile.builder.address(tensor_map, ZERO)


def acquire_tensor_maps(grid: Grid) -> None:
    for load in grid.loads(grid.place(ZERO), ZERO, ZERO):
        ptx.acquire_tensor_map(grid.builder, _tensor_map(load))


def start_tma_loads(loads: Sequence[Load], mbarrier: Address) -> None:
    """Load the tiles a panel at a time. The mbarrier's phase ends when all have arrived.

    Only one thread may run this.
    """
    builder = loads[0].tile.builder
    size = sum(4 * tile_words(x.tile.outer, x.tile.k) for x in loads)
    ptx.mbarrier_expect_bytes(builder, mbarrier, size)
    for load in loads:
        tile = load.tile
        row, column = (load.k, load.outer) if tile.is_mn_major else (load.outer, load.k)
        for panel in range(tile.stored_columns // PANEL):
            ptx.tma_load(
                builder.address(tile.memory, tile.origin + panel * tile.panel_words),
                _tensor_map(load),
                builder.integer(column + panel * PANEL),
                builder.integer(row),
                mbarrier,
            )
