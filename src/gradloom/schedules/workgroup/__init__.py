"""Schedules for GPUs: groups of threads with shared memory. WebGPU, OpenCL and CUDA use them."""

from gradloom.schedules.problems import Family
from gradloom.schedules.workgroup import maps, matmul, reductions, tiling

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
