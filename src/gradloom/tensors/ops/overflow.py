"""Makes an error of a sum or product of integers that does not fit its type.

Integer arithmetic wraps, so an int32 result is either right or off by a multiple of 2^32. The same
computation in float32 is only close, but it does not wrap, and so tells the two cases apart.
"""

from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.record import record
from gradloom.tensors.tensor import Tensor


def _reported(result: Tensor, overflows: Tensor, bits: int) -> Tensor:
    """A kernel reports an overflow as it does a bad index. The check's value is always 0.

    `bits` are those of the type's largest value, by which the error names the type.
    """
    check = build.check_index(where(overflows, bits, 0)._node, IndexCheck(IndexKind.OVERFLOW, 1))
    return result + record(check)


def checked_int32(wrapped: Tensor, estimate: Tensor) -> Tensor:
    """`wrapped`, or an error where it is far from `estimate`, the same result in float32."""
    return _reported(wrapped, abs(estimate - wrapped) > 2.0**30, 31)


def checked_8_bits(total: Tensor, dtype: DType) -> Tensor:
    """An int32 `total` as int8 or uint8, or an error where it does not fit."""
    narrowed = total.astype(dtype.numpy)
    return _reported(total, narrowed != total, 7 if dtype is DType.INT8 else 8).astype(dtype.numpy)
