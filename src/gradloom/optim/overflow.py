"""Finds a step whose float16 gradients have overflowed, and undoes what its forward pass did."""

from collections.abc import Sequence

import numpy as np

from gradloom.tensors.context import context
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import as_float, isnan
from gradloom.tensors.record import fused
from gradloom.tensors.state import Buffer
from gradloom.tensors.tensor import Tensor

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@fused
def are_finite(gradients: Sequence[Tensor]) -> Tensor:
    """Whether the joint norm is finite. Clipping by that norm shares these sums."""
    total = sum(((x * x).sum() for x in gradients), as_float(0))
    return ~isnan(total) & (total <= _LARGEST_FLOAT)


def keep_buffers_unless(is_finite: Tensor, optimizer_type: type) -> None:
    """Modules' buffers, such as BatchNorm's statistics, keep their new values only if `is_finite`.

    Other state moves on, so that the next step has another batch and other random numbers.
    """
    trace, attributes = context.trace, context.attributes
    if trace is None or attributes is None:
        return
    # The log has what the function has read from modules and from optimizers.
    reads = [x for x in attributes.reads.values() if not isinstance(x.owner, optimizer_type)]
    for buffer in dict.fromkeys(x.value for x in reads if isinstance(x.value, Buffer)):
        if buffer in trace.assigned:
            before = trace.settled.get(buffer, trace.initial[buffer])
            buffer.assign(where(is_finite, buffer, Tensor._of(before)))
            trace.settled[buffer] = trace.assigned[buffer]
