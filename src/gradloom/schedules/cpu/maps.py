"""Elementwise kernels and scatter-add on a CPU."""

from gradloom.kernel.builder import Builder
from gradloom.kernel.language import Type
from gradloom.schedules.problems import Map, Scatter, ceiling_divide, power_of_two_above

# A task has about ten microseconds of work, which hides the cost of claiming it.
TASK_ELEMENTS = 16384
CACHE_LINE = 16  # floats


def schedule_map(builder: Builder, problem: Map) -> None:
    rows, columns, element, work = problem
    # A map with scattered loads takes whole cache lines, since a line that it left half used would
    # be evicted before the next iteration.
    lanes = builder.capabilities.lanes if work == 1 else max(builder.capabilities.lanes, CACHE_LINE)
    # A small map, such as a recurrent layer's gates, gets smaller tasks so that all cores have
    # some.
    share = rows * columns * work // (2 * builder.capabilities.processors)
    elements = power_of_two_above(min(max(share, TASK_ELEMENTS // 4), TASK_ELEMENTS) // work)
    task_columns = min(columns, max(elements, lanes))
    task_rows = min(rows, ceiling_divide(elements, task_columns))
    across = ceiling_divide(columns, task_columns)
    task, _ = builder.launch(ceiling_divide(rows, task_rows) * across)
    row_block, column_block = divmod(task, across)
    for row in builder.loop(task_rows, row_block * task_rows, rows):
        for column in builder.vectors(task_columns, column_block * task_columns, columns, lanes):
            element(row, column)


def schedule_scatter(builder: Builder, problem: Scatter) -> None:
    """A task owns some rows of the result, and looks through all the items for hits on them."""
    rows, width = problem.rows, problem.width
    tasks = min(2 * builder.capabilities.processors, ceiling_divide(rows * width, TASK_ELEMENTS))
    task_rows = ceiling_divide(rows, tasks)
    down = ceiling_divide(rows, task_rows)
    task, _ = builder.launch(problem.parts * down)
    part, first = task // down, task % down * task_rows

    for row in builder.loop(task_rows, first, rows):
        for column in builder.vectors(width):
            problem.write(part, row, column, builder.constant(0, Type.FLOAT))
    start = builder.integer(first)
    for item in builder.loop(problem.items):
        target = problem.target(part, item)
        with builder.when((target >= start) & (target < start + task_rows)):
            row = builder.index(target, first.low, min(first.high + task_rows, rows) - 1)
            for column in builder.vectors(width):
                total = problem.read(part, row, column) + problem.load(part, item, column)
                problem.write(part, row, column, total)
