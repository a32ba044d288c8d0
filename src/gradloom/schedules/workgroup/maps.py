"""Maps and scatters on a GPU."""

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import lane
from gradloom.kernel.language import Type
from gradloom.schedules.problems import Map, Scatter, ceiling_divide

_SHORTEST_SCATTER = 64
_MOST_PARTIAL_SUMS = 2**22


def lanes_for(capabilities: Capabilities, extent: int) -> int:
    """Vectors are used only where they divide an axis evenly."""
    return capabilities.lanes if extent % capabilities.lanes == 0 else 1


def schedule_map(builder: Builder, problem: Map) -> None:
    """One vector for each thread."""
    threads = builder.capabilities.threads
    lanes = lanes_for(builder.capabilities, problem.columns)
    vectors = problem.rows * problem.columns // lanes
    group, thread = builder.launch(ceiling_divide(vectors, threads), threads)
    own = group * threads + thread
    with builder.when(builder.holds(below(own, vectors))):
        row, vector = divmod(builder.assuming(own, vectors), problem.columns // lanes)
        problem.element(row, vector * lanes + lane(lanes))


def count_of_one_scatter(capabilities: Capabilities, count: int, size: int) -> int:
    """A thread adds its items one after another, so a small result is made many times over."""
    parts = max(1, min(count // _SHORTEST_SCATTER, _MOST_PARTIAL_SUMS // size))
    return min(ceiling_divide(count, parts), capabilities.loop_turns // 4)


def schedule_scatter(builder: Builder, problem: Scatter) -> None:
    """A thread owns one vector in some rows, and looks through all the items for hits on them.

    No two threads write one element, so there are no atomics and the order of each sum is fixed.
    """
    capabilities, rows = builder.capabilities, problem.rows
    threads, lanes = capabilities.threads, lanes_for(capabilities, problem.width)
    across = problem.width // lanes
    wanted = ceiling_divide(4 * capabilities.processors * threads, problem.parts * across)
    own_rows = min(ceiling_divide(rows, wanted), capabilities.loop_turns // 4)
    down = ceiling_divide(rows, own_rows)
    owners = problem.parts * down * across
    group, thread = builder.launch(ceiling_divide(owners, threads), threads)
    own = group * threads + thread
    with builder.when(builder.holds(below(own, owners))):
        place, vector = divmod(builder.assuming(own, owners), across)
        part, first = place // down, place % down * own_rows
        column = vector * lanes + lane(lanes)
        for row in builder.loop(own_rows, first, rows):
            problem.write(part, row, column, builder.constant(0, Type.FLOAT))
        start = builder.integer(first)
        for item in builder.loop(problem.items):
            target = problem.target(part, item)
            with builder.when((target >= start) & (target < start + own_rows)):
                row = builder.index(target, first.low, min(first.high + own_rows, rows) - 1)
                total = problem.read(part, row, column) + problem.load(part, item, column)
                problem.write(part, row, column, total)
