"""Schedules for any GPU, without matrix units.

A *group* is a workgroup, or thread block: threads that have barriers and shared memory in common. A
*processor* is what NVIDIA calls an SM. A *team* is some threads of a group that work on one result
together.
"""

from gradloom.schedules.gpu import (
    attention,
    cached_attention,
    columns,
    convolution,
    maps,
    matmul,
    matvec,
    rows,
    scatter,
    sorting,
    tiling,
)
from gradloom.schedules.problems import AttentionFamily, DirectFamily, Family

FAMILY = Family(
    map=maps.schedule_map,
    rows=rows.schedule_rows,
    columns=columns.schedule_columns,
    moments=columns.schedule_moments,
    direct=DirectFamily(
        convolution.schedule_convolution,
        convolution.schedule_weight_gradient,
        convolution.gradient_parts,
        convolution.statistic_rows,
    ),
    matmul=matmul.schedule_matmul,
    matvec=matvec.schedule_matvec,
    scatter=scatter.schedule_scatter,
    sort_runs=sorting.schedule_sort_runs,
    cached_attention=cached_attention.schedule_cached_attention,
    split_k_length=tiling.split_k_length,
    reduction_length=columns.length_of_one_kernel,
    moment_rows=columns.moment_rows,
    scatter_count=scatter.count_of_one_scatter,
    cache_parts=cached_attention.cache_parts,
    sorted_run=sorting.LONGEST_RUN,
    column_sum_rows=rows.column_sum_rows,
)
ATTENTION = AttentionFamily(attention.schedule_forward, attention.schedule_backward)
