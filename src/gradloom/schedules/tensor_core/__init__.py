"""Schedules for NVIDIA's tensor cores: bfloat16 tiles in shared memory, float32 sums in registers.

`tiles` and `delivery` bring data in, `engines` multiplies it, and `epilogue` takes the sums out.
`matmul`, `crews` and `attention` combine them.
"""

from gradloom.schedules.problems import AttentionFamily
from gradloom.schedules.tensor_core.attention import can_attend, schedule_backward, schedule_forward
from gradloom.schedules.tensor_core.matmul import schedule_matmul
from gradloom.schedules.tensor_core.tiles import PANEL, PIECE
from gradloom.schedules.tensor_core.tiling import depth_of_one_kernel, is_worthwhile

ATTENTION = AttentionFamily(schedule_forward, schedule_backward)

__all__ = [
    "ATTENTION",
    "PANEL",
    "PIECE",
    "can_attend",
    "depth_of_one_kernel",
    "is_worthwhile",
    "schedule_matmul",
]
