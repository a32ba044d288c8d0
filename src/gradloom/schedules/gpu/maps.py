"""Elementwise kernels on a GPU."""

import contextlib
import math

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import lane
from gradloom.schedules.problems import Map, ceiling_divide


def lanes_for(capabilities: Capabilities, extent: int) -> int:
    """Vectors are used only where they divide an axis evenly."""
    return math.gcd(capabilities.lanes, extent)


_ROWS_A_THREAD = 4
_FEWEST_WAVES = 2


def schedule_map(builder: Builder, problem: Map) -> None:
    """Each thread computes one vector, or in a large map the same columns of a few rows.

    One small load a thread is too little in flight to keep memory busy. The rows also share
    whatever depends only on the column, such as a norm's statistics.
    """
    threads = builder.capabilities.threads
    lanes = lanes_for(builder.capabilities, problem.columns)
    across, capabilities = problem.columns // lanes, builder.capabilities
    resident = capabilities.processors * 8 * threads
    is_large = problem.rows * across >= _FEWEST_WAVES * resident and not capabilities.is_emulated
    height = math.gcd(problem.rows, _ROWS_A_THREAD) if is_large and problem.work == 1 else 1
    # Short rows are interleaved, so that each load of a subgroup is still contiguous.
    apart = math.gcd(problem.rows // height, 32 // math.gcd(across, 32)) if height > 1 else 1
    vectors = problem.rows // height * across
    group, thread = builder.launch(ceiling_divide(vectors, threads), threads)
    own = group * threads + thread
    with builder.when(builder.holds(below(own, vectors))):
        rest, vector = divmod(builder.assuming(own, vectors), across)
        block, row = divmod(rest, apart)
        # A load cannot pass an earlier store, so the stores come last.
        with builder.holding_stores() if height > 1 else contextlib.nullcontext([]) as stores:
            for step in range(height):
                problem.element((block * height + step) * apart + row, vector * lanes + lane(lanes))
        builder.release_stores([([], stores)])
