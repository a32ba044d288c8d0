"""Schedules for GPUs: groups of threads with shared memory. WebGPU, OpenCL and CUDA use them."""

from gradloom.schedules.problems import AttentionFamily, Family
from gradloom.schedules.workgroup import attention, maps, matmul, reductions, tiling

FAMILY = Family(
    map=maps.schedule_map,
    rows=reductions.schedule_rows,
    columns=reductions.schedule_columns,
    matmul=matmul.schedule_matmul,
    scatter=maps.schedule_scatter,
    matmul_depth=tiling.depth_of_one_kernel,
    reduction_length=reductions.length_of_one_kernel,
    scatter_count=maps.count_of_one_scatter,
)
ATTENTION = AttentionFamily(attention.schedule_forward, attention.schedule_backward)
