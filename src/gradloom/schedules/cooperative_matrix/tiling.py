"""Chooses the tile of a product on cooperative matrices, and the length of its split-K."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cooperative_matrix.epilogue import LEAST_BUFFER_WORDS
from gradloom.schedules.cooperative_matrix.tiles import tile_words
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up
from gradloom.schedules.tile_grid import split_shape

LONGEST_SIDE = 16  # of an instruction that the schedules can use
_THINNEST = 16
_SHORTEST_SPLIT = 64


class Tiling(NamedTuple):
    """A group computes [rows, columns] in steps of `k`, with `down` by `across` subgroups."""

    rows: int
    columns: int
    k: int
    down: int
    across: int
    loads_ahead: bool = False  # fragments are double-buffered in registers

    @property
    def subgroups(self) -> int:
        return self.down * self.across

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of one subgroup."""
        return self.rows // self.down, self.columns // self.across

    @property
    def words(self) -> int:
        """Enough for both tiles, whichever way they lie, and afterwards for the epilogue."""
        sides = (self.rows, self.columns)
        tiles = sum(max(tile_words(x, self.k), tile_words(self.k, x)) for x in sides)
        return max(tiles, self.subgroups * LEAST_BUFFER_WORDS)


TILINGS = (
    Tiling(128, 128, 64, 2, 2, loads_ahead=True),
    Tiling(128, 128, 32, 2, 2, loads_ahead=True),
    Tiling(128, 128, 32, 2, 4),  # the largest that RDNA3 has the registers for
    Tiling(128, 64, 64, 4, 2),
    Tiling(64, 128, 64, 2, 4),
    Tiling(128, 32, 64, 8, 1),
    Tiling(64, 64, 64, 2, 4),
    Tiling(32, 64, 128, 2, 4),
    Tiling(32, 32, 32, 2, 2),  # for the smallest devices
)

# A model of one multiprocessor, in cycles, fitted on an H200. It has no term for multiplying,
# because moving the operands takes longer in every one of these tilings.
_FRAGMENT_ELEMENT = 0.016  # from shared memory into a fragment
_COPIED_ELEMENT = 0.039  # from device memory into shared memory
_STORED_ELEMENT = 0.15
_STEP_LATENCY = 250
_GROUP_LATENCY = 2500
_SECOND_KERNEL = 4500
_PARTIAL_SUM = 0.4  # written, and read again
_REGISTER_FILE = 65536

_ADDRESS_REGISTERS = 16


def is_worthwhile(shape: MatmulShape) -> bool:
    """A thinner product would leave most of each instruction empty."""
    return min(shape.rows, shape.columns, shape.k) >= _THINNEST


def emulated_side(capabilities: Capabilities) -> int:
    """The side of an emulated GPU's blocks, which are as small as its instructions allow.

    Its compiler takes a tenth of a second for every multiplication in a kernel.
    """
    return min(LONGEST_SIDE, max(max(x.m, x.n, x.k) for x in capabilities.matrices))


def _registers(capabilities: Capabilities, tiling: Tiling) -> int:
    """An estimate for one thread. Half of the next operands are loaded beside those in use."""
    height, width = tiling.block
    operands = 3 * (height + width) * LONGEST_SIDE // 4 * capabilities.operand_copies
    fetched = (tiling.rows + tiling.columns) * tiling.k // 2 // tiling.subgroups
    return (height * width + operands + fetched) // capabilities.subgroup + _ADDRESS_REGISTERS


def _fits(capabilities: Capabilities, tiling: Tiling) -> bool:
    has_registers = _registers(capabilities, tiling) <= capabilities.thread_registers
    return tiling == TILINGS[-1] or (
        has_registers
        and tiling.subgroups * capabilities.subgroup <= capabilities.most_threads
        and 4 * tiling.words <= capabilities.group_memory
    )


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    """How long the busiest multiprocessor takes. The groups that it holds at once wait together."""
    rows, columns = tiling.rows, tiling.columns
    groups = shape.batch * ceiling_divide(shape.rows, rows) * ceiling_divide(shape.columns, columns)
    groups = ceiling_divide(groups, capabilities.processors)
    steps = ceiling_divide(shape.k, tiling.k)
    loaded = rows * tiling.across + columns * tiling.down
    step = tiling.k * (loaded * _FRAGMENT_ELEMENT + (rows + columns) * _COPIED_ELEMENT)
    working = steps * step + rows * columns * _STORED_ELEMENT
    waiting = steps * _STEP_LATENCY + _GROUP_LATENCY
    registers = _registers(capabilities, tiling) * tiling.subgroups * capabilities.subgroup
    resident = capabilities.resident_groups(_REGISTER_FILE // registers, 4 * tiling.words)
    return groups * working + ceiling_divide(groups, resident) * waiting


def ranked_tilings(
    capabilities: Capabilities, shape: MatmulShape, split_k: int | None = None
) -> list[Tiling]:
    """Those that the device has room for, the most promising first."""
    if capabilities.is_emulated:
        side = 2 * emulated_side(capabilities)
        return [Tiling(side, side, side, 2, 2)]
    usable = [x for x in TILINGS if _fits(capabilities, x)]
    if split_k is not None and split_k < shape.k:  # a step must not reach into the next split
        shape, usable = split_shape(shape, split_k), [x for x in usable if split_k % x.k == 0]
    return sorted(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


@functools.lru_cache(256)
def split_k_length(capabilities: Capabilities, shape: MatmulShape) -> int:
    def cycles(k: int) -> float:
        split = split_shape(shape, k)
        own = _cycles(capabilities, split, ranked_tilings(capabilities, shape, k)[0])
        sums = split.batch * split.rows * split.columns / capabilities.processors
        return own if k == shape.k else own + _SECOND_KERNEL + sums * _PARTIAL_SUM

    longest = capabilities.loop_turns // 2 // _SHORTEST_SPLIT * _SHORTEST_SPLIT
    longest = min(shape.k, longest)
    counts = [*range(2, 65), *(n * capabilities.processors for n in (1, 2, 4))]
    lengths = {round_up(ceiling_divide(shape.k, count), _SHORTEST_SPLIT) for count in counts}
    return min([longest, *sorted(k for k in lengths if k < longest)], key=cycles)
