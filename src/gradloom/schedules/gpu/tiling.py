"""Chooses the tile size and the split-K of a product on any GPU, from a cost model."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up

LANES = 4
# Floats after each row of a tile in shared memory. Without them a column lies in one bank.
ROW_PADDING = 4
_OTHER_REGISTERS = 32  # for indices, and for what the compiler loads early for the epilogue


class Tiling(NamedTuple):
    """A group computes [rows, columns], and takes `k` of the K axis in each step.

    Each thread holds [thread_rows, thread_columns] of accumulators. A small tile has too few of
    those for all threads, so they form `teams` that divide each step of K and add up at the end
    (sliced-K).
    """

    rows: int
    columns: int
    k: int
    thread_rows: int
    thread_columns: int
    teams: int = 1
    blocks_per_sm: int = 2  # more of them leave each thread fewer registers

    @property
    def team_size(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team_size * self.teams

    @property
    def stage_floats(self) -> int:
        return self.k * (self.rows + self.columns + 2 * ROW_PADDING)

    @property
    def team_floats(self) -> int:
        return self.teams * self.rows * self.columns if self.teams > 1 else 0

    @property
    def registers(self) -> int:
        """An estimate for one thread, which was checked against Intel's compiler.

        Each element that is on its way to shared memory may have a 64-bit address of its own.
        """
        operands = self.thread_rows + self.thread_columns
        fetched = self.k * (self.rows + self.columns) // self.threads
        return self.thread_rows * self.thread_columns + operands + 3 * fetched + _OTHER_REGISTERS

    def stages(self, capabilities: Capabilities, k: int) -> int:
        """With two stages, threads can fill one while slower ones still read the other."""
        has_room = 2 * 4 * self.stage_floats <= capabilities.group_memory
        return 2 if has_room and k > self.k else 1

    def floats(self, capabilities: Capabilities, k: int) -> int:
        """A group's shared memory."""
        return max(self.stages(capabilities, k) * self.stage_floats, self.team_floats)

    def order_of_sums(self, k: int) -> tuple[int, int]:
        """(teams, those that end with zeros from past the end of K). A zero turns -0 into +0.

        Team t adds terms t, t + teams, and so on, one after another. So the tile's sides and the
        length of a step change no bit.
        """
        padded = round_up(k, self.k if k > self.k else self.teams)
        return self.teams, min(padded - k, self.teams)


TILINGS = (
    Tiling(128, 128, 16, 8, 8),
    Tiling(128, 128, 8, 8, 8),
    Tiling(128, 64, 16, 8, 4),
    Tiling(64, 64, 32, 8, 4, teams=2),
    Tiling(64, 64, 16, 4, 4, blocks_per_sm=4),
    Tiling(128, 32, 16, 4, 4, blocks_per_sm=3),
    Tiling(64, 32, 32, 4, 4, teams=2, blocks_per_sm=3),
    Tiling(32, 64, 32, 4, 4, teams=2, blocks_per_sm=3),
    Tiling(32, 32, 32, 4, 4, teams=4, blocks_per_sm=3),
    Tiling(32, 32, 64, 4, 4, teams=4),
    Tiling(16, 32, 64, 4, 4, teams=8),
    Tiling(32, 16, 64, 4, 4, teams=8),
    Tiling(16, 16, 64, 4, 4, teams=16),
    Tiling(32, 32, 16, 4, 4),  # for devices that allow only 64 threads in a group
)

# The cost model of one processor, in cycles. It was fitted to 19 shapes in up to 15 tilings each on
# an H200, and its choice came within 5% of the fastest for every one of them.
_PRODUCTS_A_CYCLE = 128
_SHARED_LOAD = 0.3  # relative to a product
_STAGED_ELEMENT = 0.077
_STORED_ELEMENT = 0.09
_STEP_LATENCY = 300
_GROUP_LATENCY = 190
_SECOND_KERNEL = 3500
_PARTIAL_SUM = 0.3  # one element of a split-K part, written and read again

_SHORTEST_PART = 64


def _fits(capabilities: Capabilities, tiling: Tiling) -> bool:
    floats = max(tiling.stage_floats, tiling.team_floats)
    return (
        tiling.threads == capabilities.threads
        and 4 * floats <= capabilities.group_memory
        and tiling.registers <= capabilities.thread_registers
    )


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    """How long the busiest processor takes. The groups that it holds at once wait together."""
    rows, columns, k = tiling.rows, tiling.columns, tiling.k
    groups = shape.batch * ceiling_divide(shape.rows, rows) * ceiling_divide(shape.columns, columns)
    groups = ceiling_divide(groups, capabilities.processors)
    steps = ceiling_divide(shape.k, k)
    loads = _SHARED_LOAD * (1 / tiling.thread_rows + 1 / tiling.thread_columns)
    step = rows * columns * k * (1 + loads) / _PRODUCTS_A_CYCLE
    step += (rows + columns) * k * _STAGED_ELEMENT
    working = steps * step + rows * columns * tiling.teams * _STORED_ELEMENT
    waiting = steps * _STEP_LATENCY + _GROUP_LATENCY
    floats = tiling.floats(capabilities, shape.k)
    resident = capabilities.resident_groups(tiling.blocks_per_sm, 4 * floats)
    return groups * working + ceiling_divide(groups, resident) * waiting


def ranked_tilings(capabilities: Capabilities, shape: MatmulShape) -> list[Tiling]:
    """The tilings that fit the device, in order of their estimated time."""
    usable = [tiling for tiling in TILINGS if _fits(capabilities, tiling)]
    return sorted(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


@functools.lru_cache(256)
def split_k_length(capabilities: Capabilities, shape: MatmulShape) -> int:
    """The length of K that each group should sum: the whole of K, unless split-K is faster."""

    def cycles(k: int) -> float:
        parts = ceiling_divide(shape.k, k)
        split = shape._replace(batch=shape.batch * parts, k=k)
        own = _cycles(capabilities, split, ranked_tilings(capabilities, split)[0])
        sums = split.batch * split.rows * split.columns / capabilities.processors
        return own if parts == 1 else own + _SECOND_KERNEL + sums * _PARTIAL_SUM

    longest = min(shape.k, capabilities.loop_turns // 2)
    # Any small number of parts, or enough to fill each processor once, twice or four times.
    counts = [*range(2, 65), *(n * capabilities.processors for n in (1, 2, 4))]
    lengths = {round_up(ceiling_divide(shape.k, count), _SHORTEST_PART) for count in counts}
    longest = longest if longest == shape.k else longest // _SHORTEST_PART * _SHORTEST_PART
    return min([longest, *sorted(k for k in lengths if k < longest)], key=cycles)
