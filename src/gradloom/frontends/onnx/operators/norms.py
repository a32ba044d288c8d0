"""Normalisation. ONNX has channels on axis 1, and our functions have them last."""

from typing import Literal

from gradloom.frontends.onnx.operators.table import Call, operator
from gradloom.frontends.onnx.operators.windows import channels_first, channels_last
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.promotion import in_float32, widened
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.tensor import Tensor

# Statistics are always taken in float32, so `stash_type` changes nothing.


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x * weight if bias is None else x * weight + bias


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    call: Call,
) -> tuple[Tensor, ...]:
    row = x.shape[axis:]
    if weight.shape == row and (bias is None or bias.shape == row):
        result = F.layer_norm(x, row, weight, bias, epsilon)
    else:
        result = _affine(F.layer_norm(x, row, eps=epsilon), weight, bias)
    if not any(call.node.outputs[1:]):
        return (result,)
    wide, axes = widened(x), range(-len(row), 0)
    return result, wide.mean(axes, keepdims=True), (wide.var(axes, keepdims=True) + epsilon) ** -0.5


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * weight


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Until opset 21, the channels of a group shared their weight and their bias.
    weight, bias = (repeat(part, x.shape[1] // len(part)) for part in (weight, bias))
    return channels_first(F.group_norm(channels_last(x), num_groups, weight, bias, epsilon))


@operator("InstanceNormalization")
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return channels_first(F.group_norm(channels_last(x), x.shape[1], weight, bias, epsilon))


@operator("BatchNormalization", most_outputs=3)
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    """The file says whose statistics count, whatever the model's mode. None are ever assigned."""
    x = channels_last(x)
    # Until opset 14, the further outputs were what asked for the batch's statistics.
    if not training_mode and (call.node.opset >= 14 or len(call.node.outputs) == 1):
        return (channels_first(F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)),)
    result = F.batch_norm(x, None, None, weight, bias, training=True, eps=epsilon)
    rows = x.reshape(-1, x.shape[-1])
    pairs = (mean, rows.mean(0)), (variance, rows.var(0))  # biased, where PyTorch's is not
    return channels_first(result), *(momentum * old + (1 - momentum) * new for old, new in pairs)


@operator("LpNormalization")
@in_float32("x")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = (abs(x) ** p).sum(axis, keepdims=True)
    return x / where(total == 0, 1, total) ** (1 / p)


@operator("LRN")
@in_float32("x")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    last = channels_last(x)
    squares = pad(
        (last * last).reshape(-1, x.shape[1], 1), [(0, 0), ((size - 1) // 2, size // 2), (0, 0)]
    )
    means = F.avg_pool1d(squares, size, 1).reshape(last.shape)
    return channels_first(last / (bias + alpha * means) ** beta)
