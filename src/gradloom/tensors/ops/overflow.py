"""Makes an error of a sum or product of integers that does not fit its type.

Integer arithmetic wraps, so an int32 result is either right or off by a multiple of 2^32. The same
computation in float32 is only close, but it does not wrap, and so tells the two cases apart.
"""

from gradloom.graph import build
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.record import record
from gradloom.tensors.tensor import Tensor


def _reported(result: Tensor, overflows: Tensor, bits: int) -> Tensor:
    """A kernel reports an overflow as it does a bad index. The check's value is always 0."""
    check = build.check_index(where(overflows, bits, 0)._node, IndexCheck(IndexKind.OVERFLOW, 1))
    return result + record(check)


def checked_int32(wrapped: Tensor, estimate: Tensor) -> Tensor:
    """`wrapped`, or an error where it is far from `estimate`, the same result in float32."""
    return _reported(wrapped, abs(estimate - wrapped) > 2.0**30, 32)


def checked_uint8(total: Tensor) -> Tensor:
    """An int32 `total` of uint8 terms as uint8, or an error where it does not fit."""
    return _reported(total, total > 255, 8).astype("uint8")
