"""Schedules for the matrix units of any GPU, through the kernel language's matrix instructions.

`tiles` brings 16-bit operands into shared memory, `accumulators` multiplies them, and `epilogue`
takes the float32 results out. `matmul` and `attention` combine those, in the sizes that `tiling`
and `attention_layouts` choose. The instruction's shape and the subgroup's size are parameters.

Unlike NVIDIA's own instructions, these do not say which thread holds which element of a result. So
whatever needs an element's coordinates, as a softmax or an epilogue does, gets it from shared
memory.
"""

import functools

from gradloom.dtypes import DType
from gradloom.kernel.capabilities import Capabilities, MatrixInterface, MatrixShape
from gradloom.schedules.cooperative_matrix import attention, attention_layouts, matmul, tiling
from gradloom.schedules.cooperative_matrix.tiles import CHUNK
from gradloom.schedules.problems import AttentionFamily, MatrixFamily

_SIDES = {8, 16}  # of the instructions that divide every tile
_SUBGROUPS = (8, 16, 32, 64)
_CACHE_LINE = 64  # 16-bit elements


def family_for(capabilities: Capabilities, operands: DType) -> MatrixFamily | None:
    """The schedules for the largest of the device's instructions that they can use."""
    shapes = capabilities.matrix_shapes(MatrixInterface.COOPERATIVE, operands)
    shapes = [x for x in shapes if {x.m, x.n, x.k} <= _SIDES]
    if not shapes or capabilities.subgroup not in _SUBGROUPS:
        return None
    return _family(max(shapes, key=lambda x: x.m * x.n * x.k))


@functools.cache
def _family(instruction: MatrixShape) -> MatrixFamily:
    return MatrixFamily(
        alignment=CHUNK,
        row_alignment=_CACHE_LINE,
        is_worthwhile=tiling.is_worthwhile,
        matmul=functools.partial(matmul.schedule_matmul, instruction),
        split_k_length=tiling.split_k_length,
        can_attend=attention_layouts.can_attend,
        attention=AttentionFamily(
            functools.partial(attention.schedule_forward, instruction),
            functools.partial(attention.schedule_backward, instruction),
        ),
        sums_columns=True,
    )
