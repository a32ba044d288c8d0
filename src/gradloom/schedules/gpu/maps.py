"""Elementwise kernels on a GPU."""

import math

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import lane
from gradloom.schedules.problems import Map, ceiling_divide


def lanes_for(capabilities: Capabilities, extent: int) -> int:
    """Vectors are used only where they divide an axis evenly."""
    return math.gcd(capabilities.lanes, extent)


def schedule_map(builder: Builder, problem: Map) -> None:
    """Each thread computes one vector."""
    capabilities = builder.capabilities
    threads, lanes = capabilities.threads, lanes_for(capabilities, problem.columns)
    if capabilities.has_few_registers and problem.work * lanes > capabilities.thread_registers:
        lanes = 1  # a Winograd transform holds a whole square for each lane
    vectors = problem.rows * problem.columns // lanes
    group, thread = builder.launch(ceiling_divide(vectors, threads), threads)
    own = group * threads + thread
    with builder.when(builder.holds(below(own, vectors))):
        row, vector = divmod(builder.assuming(own, vectors), problem.columns // lanes)
        problem.element(row, vector * lanes + lane(lanes))
