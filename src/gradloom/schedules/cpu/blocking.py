"""Cache blocking: cuts a product on a CPU into one block for each task, and K into K-blocks."""

from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cpu.tiles import TileShape, choose_tile, even_size
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up

_PANEL_FLOATS = 72 * 1024  # of packed B at a time, which is about half of a small L2 cache
_LONGEST_K_BLOCK = 384
_MOST_ROWS, _MOST_COLUMNS = 528, 512  # of a block
_WIDEST_COPY = 32  # floats that share one address calculation
# These costs are counted in vector multiplications: to pack an element, to read an element of A
# without packing it, and to start a task.
_COPY_COST, _IN_PLACE_COST, _TASK_COST = 1.5, 0.4, 8192
_IDLE_TASKS = 0.1  # cores never finish together, which costs this fraction of a task


class Blocking(NamedTuple):
    tile: TileShape
    rows: int
    columns: int
    k_block: int


def split_k_length(capabilities: Capabilities, shape: MatmulShape) -> int:
    """Split-K, for a product with a long K and a small result, such as a filter's gradient."""
    is_small = shape.batch * shape.rows * shape.columns <= 2**16
    if not is_small or shape.k < 4096:
        return shape.k
    return round_up(ceiling_divide(shape.k, min(32, shape.k // 512)), _WIDEST_COPY)


def _k_block(shape: MatmulShape, *, copies_a: bool) -> int:
    """A is copied once for each block across. Short K-blocks leave room for wider blocks."""
    is_wide = shape.columns * _LONGEST_K_BLOCK > _PANEL_FLOATS
    longest = _LONGEST_K_BLOCK // 2 if copies_a and is_wide else _LONGEST_K_BLOCK
    k_blocks = ceiling_divide(shape.k, longest)
    return min(even_size(shape.k, k_blocks, _WIDEST_COPY), shape.k)


def ranked_blockings(
    capabilities: Capabilities, shape: MatmulShape, *, copies_a: bool
) -> list[Blocking]:
    """The blockings in order of their estimated time. All add up each sum in the same order."""
    tile, k_block = (
        choose_tile(capabilities, shape.rows, shape.columns),
        _k_block(shape, copies_a=copies_a),
    )
    fewest_down = ceiling_divide(shape.rows, _MOST_ROWS)
    fewest_across = ceiling_divide(shape.columns, min(_MOST_COLUMNS, _PANEL_FLOATS // k_block))
    cuts = range(8 + 2 * capabilities.processors)
    heights = {even_size(shape.rows, fewest_down + more, tile.rows) for more in cuts}
    widths = {even_size(shape.columns, fewest_across + more, tile.columns) for more in cuts}

    def finishing_time(block: Blocking) -> float:
        """Each cut across the rows copies B once more, and each across the columns reads A."""
        tasks = shape.batch * ceiling_divide(shape.rows, block.rows)
        tasks *= ceiling_divide(shape.columns, block.columns)
        step = block.rows * block.columns / capabilities.lanes + _COPY_COST * block.columns
        step += (_COPY_COST if copies_a else _IN_PLACE_COST) * block.rows
        iterations = ceiling_divide(tasks, capabilities.processors) + _IDLE_TASKS
        return iterations * (step * shape.k + _TASK_COST)

    blocks = (Blocking(tile, rows, columns, k_block) for rows in heights for columns in widths)
    return sorted(sorted(blocks), key=finishing_time)
