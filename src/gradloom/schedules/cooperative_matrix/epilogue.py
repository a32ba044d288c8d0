"""Takes accumulators through shared memory to whatever is fused after the product.

Each subgroup works by itself, one *strip* of its block at a time: it stores the strip's fragments
in its own part of shared memory, and its threads read them back along the rows. That tells them
each element's coordinates, and makes the epilogue's loads and stores contiguous.
"""

from collections.abc import Iterator

from gradloom.kernel.builder import Builder, below, within
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Statement
from gradloom.kernel.matrices import VECTOR_WORDS
from gradloom.kernel.values import Value
from gradloom.schedules.cooperative_matrix.accumulators import Accumulators
from gradloom.schedules.problems import ceiling_divide
from gradloom.schedules.tile_grid import Destination

_ROW_PADDING = 8  # words, so that the rows of a fragment start in different banks
_STRIP_WIDTHS = (64, 32, 16, 8)
_MOST_UNROLLED = 4  # vectors of a thread, whose loads can be under way together

LEAST_BUFFER_WORDS = 16 * (16 + _ROW_PADDING)  # for each subgroup


def run_epilogue(block: Accumulators, memory: Buffer, thread: Index, to: Destination) -> None:
    """`to` is where the subgroup's block goes. All of `memory` must be free."""
    builder, height = block.unit.builder, block.unit.shape.m
    size = builder.capabilities.subgroup
    subgroup, member = divmod(thread, size)
    room = memory.size // (subgroup.high + 1) // VECTOR_WORDS * VECTOR_WORDS
    width = next(
        x for x in _STRIP_WIDTHS if block.columns % x == 0 and height * (x + _ROW_PADDING) <= room
    )
    origin, stride, across = subgroup * room, width + _ROW_PADDING, width // VECTOR_WORDS
    iterations = ceiling_divide(height * across, size)
    is_compact = builder.capabilities.is_emulated or to.columns % VECTOR_WORDS
    unrolled = 1 if is_compact else min(iterations, _MOST_UNROLLED)

    for top, left in _buffered_strips(block, memory, origin, width):
        for round_ in builder.loop(iterations // unrolled):
            held = []
            for offset in range(unrolled):
                row, vector = divmod((round_ * unrolled + offset) * size + member, across)
                column = vector * VECTOR_WORDS
                word = origin + builder.clamp(row, height) * stride + column
                values = builder.load(memory, word + lane(VECTOR_WORDS))
                for inside, stores in _run_epilogue(builder, to, top + row, left + column, values):
                    held.append(([below(row, height), *inside], stores))
            builder.release_stores(held)


def _buffered_strips(
    block: Accumulators, memory: Buffer, origin: Index, width: int
) -> Iterator[tuple[Index, Index]]:
    """A loop that yields each strip's corner while the strip is in shared memory.

    Registers cannot be indexed, so a branch picks each strip's fragments. In return the epilogue,
    which may be long, is written only once.
    """
    builder, height = block.unit.builder, block.unit.shape.m
    across = block.columns // width
    count = block.rows // height * across
    for strip in builder.loop(count):
        for number in range(count):
            top, left = number // across * height, number % across * width
            with builder.when(builder.holds(*within(strip - number, 1))):
                part = range(top, top + height), range(left, left + width)
                block.store(memory, origin, width + _ROW_PADDING, part)
        builder.subgroup_barrier()
        yield strip // across * height, strip % across * width
        builder.subgroup_barrier()


def _run_epilogue(
    builder: Builder, to: Destination, row: Index, column: Index, values: Value
) -> Iterator[tuple[list[Index], list[Statement]]]:
    """Computes a vector's results, and yields the stores with their conditions, to be made later.

    Places past an edge compute as the last one does, so that only the stores need a branch.
    """
    lanes = next(n for n in (4, 2, 1) if to.columns % n == 0)
    row, count = to.first_row + row, to.columns // lanes
    for first in range(0, VECTOR_WORDS, lanes):
        vector = (to.first_column + column + first) // lanes
        columns = builder.clamp(vector, count) * lanes + lane(lanes)
        own = builder.pick([values], range(first, first + lanes))
        with builder.holding_stores() as stores:
            to.store(builder.clamp(row, to.rows), columns, own)
        yield [below(row, to.rows), below(vector, count)], stores
