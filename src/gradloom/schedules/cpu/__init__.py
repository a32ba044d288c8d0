"""Schedules for CPUs: a group is a task for one thread, which works on SIMD vectors.

The size of a task may follow the number of cores. The order of a sum never does, so results are
the same bit for bit whatever the thread count.
"""

from gradloom.schedules.cpu import (
    attention,
    blocking,
    cached_attention,
    convolution,
    maps,
    matmul,
    matvec,
    reductions,
)
from gradloom.schedules.problems import AttentionFamily, DirectFamily, Family
from gradloom.schedules.rank_sort import rank_sort

FAMILY = Family(
    map=maps.schedule_map,
    rows=reductions.schedule_rows,
    columns=reductions.schedule_columns,
    moments=reductions.schedule_moments,
    direct=DirectFamily(
        convolution.schedule_convolution,
        convolution.schedule_weight_gradient,
        convolution.gradient_parts,
    ),
    matmul=matmul.schedule_matmul,
    matvec=matvec.schedule_matvec,
    scatter=maps.schedule_scatter,
    sort_runs=lambda builder, problem: maps.schedule_map(builder, rank_sort(builder, problem)),
    sorted_run=16,
    cached_attention=cached_attention.schedule_cached_attention,
    split_k_length=blocking.split_k_length,
    reduction_length=reductions.length_of_one_kernel,
    moment_rows=reductions.moment_rows,
    scatter_count=lambda capabilities, count, size: count,
    cache_parts=lambda capabilities, queries, rows: 1,
    column_sum_rows=reductions.column_sum_rows,
)
ATTENTION = AttentionFamily(attention.schedule_forward, attention.schedule_backward)
