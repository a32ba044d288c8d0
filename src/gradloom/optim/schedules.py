"""Learning rates that change by the step. They are tensor code, and run inside the step."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from gradloom.checks import checked_count, checked_number
from gradloom.errors import UsageError
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import cos
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor

# From the number of steps already taken, an int32 tensor with no axes, to the next step's rate.
Schedule: TypeAlias = Callable[[Tensor], TensorLike]


def warmup_cosine(
    peak: float, total_steps: int, warmup_steps: int = 0, final: float = 0.0
) -> Schedule:
    """Rise in a line to `peak`, fall along a cosine to `final` at `total_steps`, and stay there."""
    peak, final = checked_number("peak", peak), checked_number("final", final)
    total_steps = checked_count("total_steps", total_steps)
    warmup_steps = checked_count("warmup_steps", warmup_steps, lowest=0)
    if warmup_steps > total_steps:
        raise UsageError(
            f"total_steps includes the warm-up, but is {total_steps} with {warmup_steps} "
            "warmup_steps. Shorten the warm-up, or train for longer."
        )
    return functools.partial(_warmup_cosine, peak, total_steps, warmup_steps, final)


@fused
def _warmup_cosine(
    peak: float, total_steps: int, warmup_steps: int, final: float, steps_taken: TensorLike
) -> Tensor:
    step = as_tensor(steps_taken)
    rising = (step + 1) * (peak / max(warmup_steps, 1))
    progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
    falling = final + (peak - final) / 2 * (1 + cos(math.pi * progress.clip(0, 1)))
    return where(step < warmup_steps, rising, where(step < total_steps, falling, final))
