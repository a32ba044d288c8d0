"""Which of a processor's instructions multiply bfloat16 faster than float32."""

import ctypes
import sys

from gradloom.backends.cpu.jit import Processor
from gradloom.dtypes import DType
from gradloom.kernel.capabilities import MatrixInterface, MatrixShape

AMX = MatrixShape(MatrixInterface.AMX, 16, 16, 32, DType.BFLOAT16)
DOT_PAIRS = MatrixShape(MatrixInterface.DOT_PAIRS, 1, 16, 2, DType.BFLOAT16)
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) on x86-64.
_TILE_REQUEST = (158, 0x1023, 18)


def _may_use_tiles() -> bool:
    """Linux saves the tile registers only for a process that asks, and may refuse."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _TILE_REQUEST)) == 0)


def matrix_units_of(processor: Processor) -> tuple[MatrixShape, ...]:
    if processor.has("amx-bf16") and processor.lanes == 16 and _may_use_tiles():
        return (AMX,)
    # On Intel's cores this instruction multiplies no more in a cycle than float32's does. Only
    # AMD's have SSE4a.
    return (DOT_PAIRS,) if processor.has("avx512bf16") and processor.has("sse4a") else ()
