"""Instance normalisation: group normalisation in which each channel is a group."""

import math

from gradloom.errors import ShapeError, UsageError
from gradloom.nn.functional.norms import batch_norm, group_norm
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.record import TensorLike
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor


@in_float32("input")
def instance_norm(
    input: TensorLike,
    running_mean: TensorLike = None,
    running_var: TensorLike = None,
    weight: TensorLike = None,
    bias: TensorLike = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each example of [batch, ..., channels].

    Running statistics, which are Buffers, move towards the mean of the examples' own. Without
    `use_input_stats` they are used instead.
    """
    x = as_float(input)
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    if math.prod(x.shape[1:-1]) < 2:
        raise ShapeError(
            f"Instance normalisation needs [batch, ..., channels] with two or more values in each "
            f"example's channel, but got shape {x.shape}. Channels come last."
        )
    if not all(isinstance(part, State | None) for part in (running_mean, running_var)):
        raise UsageError(
            "instance_norm assigns to running_mean and running_var. Make them with "
            "nn.Buffer(array), or pass None."
        )
    result, places = group_norm(x, x.shape[-1], weight, bias, eps), range(1, x.ndim - 1)
    if running_mean is not None:
        running_mean += momentum * (x.detach().mean(places).mean(0) - running_mean)
    if running_var is not None:
        running_var += momentum * (x.detach().var(places, ddof=1).mean(0) - running_var)
    return result
