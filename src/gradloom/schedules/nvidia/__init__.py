"""Schedules for NVIDIA's tensor cores: bfloat16 tiles in shared memory, float32 sums in registers.

`tiles` and `delivery` bring data in, `engines` multiplies it, and `epilogue` takes the sums out.
`matmul`, `crews` and `attention` combine them.
"""

from gradloom.schedules.nvidia.attention import can_attend, schedule_backward, schedule_forward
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
    attention=AttentionFamily(schedule_forward, schedule_backward),
    sums_columns=True,
)
