"""Chooses the tile of a matrix product on a GPU, and how far to split its depth."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up

LANES = 4
# Floats between the rows of a staged tile. Without them, a column would lie in one memory bank.
SKEW = 4


class Tiling(NamedTuple):
    """A group computes [rows, columns], taking `depth` at a time through shared memory.

    Each thread holds [thread_rows, thread_columns] in registers. A small tile has too few of those
    to go round, so its threads form `teams` that share out the depth and add up at the end.
    """

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    teams: int = 1
    residency: int = 2  # groups on one processor; more of them leave each thread fewer registers

    @property
    def team_size(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team_size * self.teams

    @property
    def stage_floats(self) -> int:
        return self.depth * (self.rows + self.columns + 2 * SKEW)

    @property
    def team_floats(self) -> int:
        return self.teams * self.rows * self.columns if self.teams > 1 else 0


TILINGS = (
    Tiling(128, 128, 16, 8, 8),
    Tiling(128, 128, 8, 8, 8),
    Tiling(128, 64, 16, 8, 4),
    Tiling(64, 128, 16, 4, 8),
    Tiling(64, 64, 16, 4, 4),
    Tiling(128, 32, 16, 4, 4),
    Tiling(32, 128, 16, 4, 4),
    Tiling(32, 32, 32, 4, 4, 4),
    Tiling(32, 32, 64, 4, 4, 4),
    Tiling(16, 32, 64, 4, 4, 8),
    Tiling(16, 16, 64, 4, 4, 16),
    # For devices that allow only small groups.
    Tiling(32, 32, 16, 4, 4),
)


def _fits(capabilities: Capabilities, tiling: Tiling) -> bool:
    floats = max(tiling.stage_floats, tiling.team_floats)
    return tiling.threads == capabilities.threads and 4 * floats <= capabilities.group_memory


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    groups = shape.batch * ceiling_divide(shape.rows, tiling.rows)
    groups *= ceiling_divide(shape.columns, tiling.columns)
    each = ceiling_divide(groups, capabilities.processors)
    turns = ceiling_divide(shape.depth, tiling.depth)
    products = tiling.rows * tiling.columns * tiling.depth / 128
    shared_loads = products * 4 * (1 / tiling.thread_rows + 1 / tiling.thread_columns) * 0.35
    staging = (tiling.rows + tiling.columns) * tiling.depth / 16
    busy = products + shared_loads + staging
    resident = 2 if tiling.thread_rows * tiling.thread_columns > 16 else 4
    waves = ceiling_divide(each, resident)
    return turns * max(each * busy, waves * 600 + busy) + each * tiling.rows * tiling.columns / 8


@functools.cache
def choose_tiling(capabilities: Capabilities, shape: MatmulShape) -> Tiling:
    usable = [tiling for tiling in TILINGS if _fits(capabilities, tiling)]
    return min(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


@functools.cache
def depth_of_one_kernel(capabilities: Capabilities, shape: MatmulShape) -> int:
    def cycles(depth: int) -> float:
        parts = ceiling_divide(shape.depth, depth)
        part = shape._replace(batch=shape.batch * parts, depth=depth)
        own = _cycles(capabilities, part, choose_tiling.__wrapped__(capabilities, part))
        if parts == 1:
            return own
        return own + 4000 + part.batch * part.rows * part.columns / capabilities.processors / 3

    counts = [*range(2, 33), 44, 64, 66, 88, 128, 132, 256, 264, 512, 1024, 4096]
    depths = {shape.depth, *(round_up(ceiling_divide(shape.depth, n), 64) for n in counts)}
    longest = min(shape.depth, 4 * capabilities.loop_turns)
    return min(sorted(depth for depth in {*depths, longest} if depth <= longest), key=cycles)
