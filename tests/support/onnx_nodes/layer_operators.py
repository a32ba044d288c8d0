"""ONNX's layers, losses and optimizers, written with `nn` and `optim`. ONNX has channels first."""

import functools
import math

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F
from onnx_nodes.interpreter import OPERATORS, LeftOut, Static, operator

OPERATORS.update(
    Celu=lambda x, alpha=1.0: gl.where(x > 0, x, alpha * gl.expm1(x / alpha)),
    Elu=lambda x, alpha=1.0: gl.where(x > 0, x, alpha * gl.expm1(x)),
    GeGLU=lambda gate, x, approximate="none": F.gelu(gate, approximate) * x,
    Gelu=F.gelu,
    HardSigmoid=lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    HardSwish=lambda x: x * (x / 6 + 0.5).clip(0, 1),
    LeakyRelu=lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    LogSoftmax=lambda x, axis=-1: F.log_softmax(x, axis),
    Mish=lambda x: x * gl.tanh(softplus(x)),
    PRelu=lambda x, slope: gl.where(x < 0, slope * x, x),
    Relu=F.relu,
    Selu=lambda x, alpha=1.6732632, gamma=1.050701: gamma * OPERATORS["Elu"](x, alpha),
    Shrink=lambda x, bias=0.0, lambd=0.5: gl.where(abs(x) > lambd, x - gl.sign(x) * bias, 0),
    Sigmoid=F.sigmoid,
    Softmax=lambda x, axis=-1: F.softmax(x, axis),
    Softsign=lambda x: x / (1 + abs(x)),
    SwiGLU=lambda gate, x, alpha=1.0: F.silu(alpha * gate) / alpha * x,
    Swish=lambda x, alpha=1.0: F.silu(alpha * x) / alpha,
    ThresholdedRelu=lambda x, alpha=1.0: gl.where(x > alpha, x, 0),
)


@operator("Softplus")
def softplus(x):
    return F.relu(x) + gl.log1p(gl.exp(-abs(x)))


@operator("Dropout")
def dropout(x, ratio: Static = 0.5, training_mode: Static = False, *, seed=None):
    if training_mode and ratio:
        raise LeftOut("the exact draws of NumPy's random generator")
    return F.dropout(x, ratio, training_mode), gl.ones(x.shape, bool)


def channels_last(x):
    return gl.moveaxis(x, 1, -1)


def channels_first(x):
    return gl.moveaxis(x, -1, 1)


# Normalisation.


@operator("LayerNormalization")
def layer_norm(x, weight, bias=None, *, axis=-1, epsilon=1e-5):
    axes = range(axis % x.ndim, x.ndim)
    result = F.layer_norm(x, x.shape[axis:], weight, bias, epsilon)
    return result, x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon) ** -0.5


@operator("RMSNormalization")
def rms_norm(x, weight, *, axis=-1, epsilon=1e-5):
    return F.rms_norm(x, x.shape[axis:], weight, epsilon)


@operator("GroupNormalization", "InstanceNormalization")
def group_norm(x, weight, bias, *, num_groups=None, epsilon=1e-5):
    groups = x.reshape(len(x), num_groups or x.shape[1], -1)
    result = F.layer_norm(groups, groups.shape[-1], eps=epsilon).reshape(x.shape)
    return channels_first(channels_last(result) * weight + bias)


@operator("BatchNormalization")
def batch_norm(x, weight, bias, mean, variance, *, epsilon=1e-5, momentum=0.9, training_mode=0):
    x = channels_last(x)
    if not training_mode:
        return channels_first(F.batch_norm(x, mean, variance, weight, bias, eps=epsilon))
    result = F.batch_norm(x, None, None, weight, bias, training=True, eps=epsilon)
    # ONNX's running variance is the biased one, and PyTorch's is not.
    rows = x.reshape(-1, x.shape[-1])
    pairs = (mean, rows.mean(0)), (variance, rows.var(0))
    return channels_first(result), *(momentum * old + (1 - momentum) * new for old, new in pairs)


@operator("LpNormalization")
def lp_norm(x, axis=-1, p=2):
    norm = (abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    return gl.where(norm == 0, 0, x / norm)


# Convolution and pooling.


def as_images(x):
    """[batch, channels, length] or [batch, channels, height, width], with channels last."""
    if x.ndim > 4:
        raise LeftOut("a window over three axes")
    return channels_last(x if x.ndim == 4 else x[:, :, None])


def from_images(images, like):
    return channels_first(images if like.ndim == 4 else images[:, 0])


def two(numbers, default=1):
    return [default] * (2 - len(numbers or ())) + list(numbers or ())


def padding_pairs(pads):
    count = len(pads or ()) // 2
    return two([(pads[at], pads[count + at]) for at in range(count)], (0, 0))


def halves(total, auto_pad):
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def window(images, kernel_shape, strides=None, dilations=None, pads=None, auto_pad="NOTSET"):
    """The keywords stride, dilation and padding."""
    size, stride, dilation = two(kernel_shape), two(strides), two(dilations)
    padding = padding_pairs(pads)
    if auto_pad.startswith("SAME"):
        padding = [
            halves(max((math.ceil(n / step) - 1) * step + (k - 1) * gap + 1 - n, 0), auto_pad)
            for n, k, step, gap in zip(images.shape[1:3], size, stride, dilation, strict=True)
        ]
    return {"stride": stride, "dilation": dilation, "padding": tuple(padding)}


@operator("Conv")
def convolution(x, weight, bias=None, *, group=1, kernel_shape=None, **layout):
    images = as_images(x)
    keywords = window(images, weight.shape[2:], **layout)
    return from_images(F.conv2d(images, as_images(weight), bias, groups=group, **keywords), x)


@operator("ConvTranspose")
def transposed_convolution(
    x,
    weight,
    bias=None,
    *,
    group=1,
    kernel_shape=None,
    strides=None,
    dilations=None,
    pads=None,
    auto_pad="NOTSET",
    output_padding=None,
    output_shape=None,
):
    images, weight = as_images(x), as_images(weight)  # [in, height, width, out / groups]
    size = weight.shape[1:3]
    weight = weight.reshape(group, -1, *weight.shape[1:]).swapaxes(1, -1)
    weight = weight.reshape(-1, *weight.shape[2:])  # [out, height, width, in / groups]
    stride, dilation, extra = two(strides), two(dilations), two(output_padding, 0)
    padding = "same" if auto_pad == "SAME_UPPER" else tuple(padding_pairs(pads))
    if output_shape:
        full = (np.array(images.shape[1:3]) - 1) * stride + (np.array(size) - 1) * dilation + 1
        extra = (two(output_shape) - full).tolist()
    result = F.conv_transpose2d(images, weight, bias, stride, padding, extra, group, dilation)
    return from_images(result, x)


def pooling_window(images, kernel_shape, ceil_mode, layout):
    keywords, size = window(images, kernel_shape, **layout), two(kernel_shape)
    if any(2 * min(sides) > n for sides, n in zip(keywords["padding"], size, strict=True)):
        raise LeftOut("pooling padded by more than half its window, an error as in PyTorch")
    return {"kernel_size": size, "ceil_mode": bool(ceil_mode), **keywords}


@operator("MaxPool")
def max_pool(x, *, outputs, kernel_shape, ceil_mode=0, storage_order=0, **layout):
    if outputs > 1:
        raise LeftOut("the positions of max pooling's maxima")
    images = as_images(x)
    pooled = F.max_pool2d(images, **pooling_window(images, kernel_shape, ceil_mode, layout))
    return from_images(pooled, x).astype(x.dtype)


@operator("AveragePool")
def average_pool(x, *, kernel_shape, ceil_mode=0, count_include_pad=0, **layout):
    images = as_images(x)
    keywords = pooling_window(images, kernel_shape, ceil_mode, layout)
    if keywords.pop("dilation") != [1, 1]:
        raise LeftOut("average pooling with dilation")
    pooled = F.avg_pool2d(images, **keywords, count_include_pad=bool(count_include_pad))
    return from_images(pooled, x)


@operator("LpPool")
def lp_pool(x, *, kernel_shape, p=2, **layout):
    mean = average_pool(abs(x) ** p, kernel_shape=kernel_shape, count_include_pad=1, **layout)
    return (mean * math.prod(kernel_shape)) ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x):
    return from_images(F.adaptive_avg_pool2d(as_images(x), 1), x)


@operator("GlobalMaxPool")
def global_max_pool(x):
    return from_images(F.adaptive_max_pool2d(as_images(x), 1), x)


# Recurrent layers.


@functools.cache
def recurrent_layer(kind, input_size, hidden_size, is_bidirectional):
    """Cached, so that the eager run builds it and a trace only assigns its parameters."""
    return kind(input_size, hidden_size, bidirectional=is_bidirectional)


def recurrent(kind, gate_order):
    def run(
        x,
        input_weights,
        hidden_weights,
        biases=None,
        lengths=None,
        *initial,
        hidden_size,
        direction="forward",
        layout=0,
    ):
        if len(initial) > 2:
            raise LeftOut("an LSTM with peepholes")
        assert lengths is None and not initial  # which no other case has
        layer = recurrent_layer(kind, x.shape[-1], hidden_size, direction == "bidirectional")
        if biases is None:
            biases = gl.zeros((len(input_weights), 2 * input_weights.shape[1]))
        given = input_weights, hidden_weights, *gl.split(biases, 2, axis=1)
        values = [tensor[way] for way in range(len(input_weights)) for tensor in given]
        for parameter, value in zip(layer.parameters(), values, strict=True):
            gates = gl.split(value, len(gate_order))
            parameter.assign(gl.concatenate([gates[place] for place in gate_order]))

        x, time_step = x if layout else x.swapaxes(0, 1), -1 if direction == "reverse" else 1
        output, state = layer(x[:, ::time_step])
        output = output[:, ::time_step].reshape(*x.shape[:2], -1, hidden_size)
        states = state if isinstance(state, tuple) else [state]
        if layout:
            return output, *(part.swapaxes(0, 1) for part in states)
        return output.transpose(1, 2, 0, 3), *states

    return run


# ONNX orders an LSTM's gates input, output, forget, cell.
OPERATORS.update(RNN=recurrent(nn.RNN, [0]), LSTM=recurrent(nn.LSTM, [0, 2, 3, 1]))


# Attention.


def split_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@operator("Attention")
def attention(
    query,
    key,
    value,
    mask=None,
    past_key=None,
    past_value=None,
    key_counts=None,
    *,
    outputs,
    is_causal=0,
    scale=None,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
    softcap=0.0,
    softmax_precision=None,
    qk_matmul_output_mode=0,
):
    if softcap or outputs > 3:
        raise LeftOut("attention that caps or returns its scores (the expanded graph does run)")
    has_joined_heads = query.ndim == 3
    query = split_heads(query, q_num_heads)
    key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    keys_before = 0  # the first query
    if past_key is not None:
        key, value = gl.concatenate([past_key, key], 2), gl.concatenate([past_value, value], 2)
        keys_before = past_key.shape[2]
    queries, keys = query.shape[2], gl.arange(key.shape[2])

    conditions = []
    if key_counts is not None:
        conditions.append(keys < key_counts.reshape(-1, 1, 1, 1))
        keys_before = key_counts.reshape(-1, 1, 1, 1) - queries
    ahead = keys - (gl.arange(queries)[:, None] + keys_before)
    is_plainly_causal = bool(is_causal) and past_key is None and key_counts is None
    if is_causal and not is_plainly_causal:
        conditions.append(ahead <= 0)
    if left_window_size >= 0:
        conditions.append(ahead >= -left_window_size)
    if right_window_size >= 0:
        conditions.append(ahead <= right_window_size)
    hidden = False if mask is None or mask.dtype == bool else -math.inf
    if mask is not None:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        mask = gl.pad(mask, widths, constant_values=hidden)
    for condition in conditions:
        mask = condition if mask is None else gl.where(condition, mask, hidden)

    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_plainly_causal, scale=scale, enable_gqa=True
    )
    if has_joined_heads:
        result = result.swapaxes(1, 2).reshape(len(result), queries, -1)
    return result, key, value


# Losses.


@operator("NegativeLogLikelihoodLoss")
def nll_loss(x, target, weight=None, **options):
    return F.nll_loss(channels_last(x), target, weight=weight, **options)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(x, target, weight=None, **options):
    return F.cross_entropy(channels_last(x), target, weight=weight, **options), F.log_softmax(x, 1)


# Optimizers. ONNX's Adam adds epsilon before the bias correction, so it is another rule.


def update_all(optimizer, name, lr, steps_taken, tensors):
    """`tensors` are the values, then their gradients, then their state of that name."""
    count, settings = len(tensors) // 3, optimizer.param_groups[0]
    states = [{"step": steps_taken + 1, name: kept} for kept in tensors[2 * count :]]
    triples = zip(tensors[:count], tensors[count : 2 * count], states, strict=True)
    values = [optimizer.update(*triple, lr, settings) for triple in triples]
    return [*values, *(state[name] for state in states)]


@operator("Adagrad")
def adagrad(lr, steps_taken, *tensors, decay_factor, epsilon, norm_coefficient):
    optimizer = optim.Adagrad(
        [nn.Parameter(0.0)], lr_decay=decay_factor, weight_decay=norm_coefficient, eps=epsilon
    )
    return update_all(optimizer, "sum", lr, steps_taken, tensors)


@operator("Momentum")
def momentum(lr, steps_taken, *tensors, alpha, beta, mode, norm_coefficient):
    is_nesterov = mode == "nesterov"
    optimizer = optim.SGD([nn.Parameter(0.0)], 0, alpha, 1 - beta, norm_coefficient, is_nesterov)
    return update_all(optimizer, "momentum_buffer", lr, steps_taken, tensors)
