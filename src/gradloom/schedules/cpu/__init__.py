"""Schedules for CPUs: a group is a task for one thread, which works on SIMD vectors.

The size of a task may follow the number of cores. The order of a sum never does, so results are
the same bit for bit whatever the thread count.
"""

from gradloom.schedules.cpu import attention, blocking, cached_attention, maps, matmul, reductions
from gradloom.schedules.problems import AttentionFamily, Family

FAMILY = Family(
    map=maps.schedule_map,
    rows=reductions.schedule_rows,
    columns=reductions.schedule_columns,
    matmul=matmul.schedule_matmul,
    scatter=maps.schedule_scatter,
    cached_attention=cached_attention.schedule_cached_attention,
    split_k_length=blocking.split_k_length,
    reduction_length=reductions.length_of_one_kernel,
    scatter_count=lambda capabilities, count, size: count,
    cache_parts=lambda capabilities, queries, rows: 1,
    column_sum_rows=reductions.column_sum_rows,
)
ATTENTION = AttentionFamily(attention.schedule_forward, attention.schedule_backward)
