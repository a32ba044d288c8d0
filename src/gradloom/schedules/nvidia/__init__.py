"""Schedules for NVIDIA's tensor cores, in inline PTX.

Operands pass through shared memory as tiles of 16-bit floats, and accumulators stay in registers as
float32. Start with `matmul`. The kernels (`matmul`, `warp_specialised` and `attention`) are built
from these parts:

- `tiling` chooses the tile size, and `grid` says which tile each group computes.
- `tiles` lays a tile out in shared memory. Threads fill it, mostly by cp.async, or `tma` does.
- `mma` multiplies tiles, with mma.sync or wgmma.
- `epilogue` hands the accumulators to the operations that are fused after the product.
- `attention_loop` streams tiles through the kernels of `attention`.
- `ptx` has one function for each instruction.
"""

from gradloom.schedules.nvidia.attention import schedule_backward, schedule_forward
from gradloom.schedules.nvidia.attention_loop import can_attend
from gradloom.schedules.nvidia.epilogue import statistic_rows
from gradloom.schedules.nvidia.matmul import schedule_matmul
from gradloom.schedules.nvidia.tiles import CHUNK, PANEL
from gradloom.schedules.nvidia.tiling import is_worthwhile, split_k_length
from gradloom.schedules.problems import AttentionFamily, MatrixFamily

FAMILY = MatrixFamily(
    alignment=CHUNK,
    row_alignment=PANEL,
    is_worthwhile=is_worthwhile,
    matmul=schedule_matmul,
    split_k_length=split_k_length,
    can_attend=can_attend,
    attention=AttentionFamily(schedule_forward, schedule_backward, makes_delta=True),
    sums_columns=True,
    statistic_rows=statistic_rows,
)
