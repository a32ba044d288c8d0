"""For each of PyTorch's OpInfo entries that gradloom has a counterpart of, how to call ours.

A counterpart takes PyTorch's arguments and layout, with gradloom's tensors in place of PyTorch's.
It only renames arguments and moves axes. A sample whose arguments do not fit its signature uses an
option that gradloom lacks.
"""

import operator

import numpy as np

import gradloom as gl
from gradloom.nn import functional as F

SAME_NAME = """abs add bitwise_and bitwise_or bitwise_xor broadcast_to ceil cos cosh erf exp
expm1 floor floor_divide isfinite isinf isnan log log10 log1p log2 logical_and logical_not
logical_or logical_xor matmul maximum minimum remainder reshape round sign sin sinh sqrt square tan
tanh tile""".split()  # noqa: SIM905
RENAMED = {
    **{f"a{name}": f"arc{name}" for name in ["cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh"]},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "bitwise_not": "invert", "neg": "negative", "pow": "power"},
    **{"sub": "subtract", "mul": "multiply", "div.no_rounding_mode": "divide", "clamp": "clip"},
    **{"mm": "matmul", "bmm": "matmul", "mv": "matmul", "dot": "matmul", "movedim": "moveaxis"},
    **{"transpose": "swapaxes", "unsqueeze": "expand_dims", "roll": "roll"},
    **{"tril": "tril", "triu": "triu", "take": "take", "permute": "transpose"},
}
REDUCTIONS = {"amax": "max", "amin": "min"} | {
    name: name for name in ["all", "any", "argmax", "argmin", "mean", "prod", "sum"]
}
SAME_IN_FUNCTIONAL = """binary_cross_entropy binary_cross_entropy_with_logits elu gelu
huber_loss l1_loss layer_norm leaky_relu linear mse_loss one_hot relu rms_norm silu""".split()  # noqa: SIM905
POOLS = [f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("avg", "max") for n in (1, 2)]


class NoCounterpart(Exception):
    """The sample uses an option that gradloom lacks."""


def require(condition):
    if not condition:
        raise NoCounterpart


def along(x, dim):
    """PyTorch gives a scalar the axes 0 and -1, and takes an empty list for all axes."""
    return None if x.ndim == 0 or dim in ((), []) else dim


def reduction(function):
    def call(x, dim=None, keepdim=False):
        return function(x, along(x, dim), keepdims=keepdim)

    return call


def deviation(function):
    def call(x, dim=None, unbiased=True, keepdim=False, *, correction=None):
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        ddof = int(unbiased) if correction is None else correction
        return function(x, along(x, dim), ddof=ddof, keepdims=keepdim)

    return call


def on_one_axis(function):
    return lambda x, dim: function(x.reshape(x.shape or (1,)), dim).reshape(x.shape)


def channels_last(function, rank=None):
    """With a `rank`, an input that has just so many spatial axes and its channels has no batch."""

    def call(x, *arguments, **keywords):
        if rank is not None and x.ndim == rank + 1:
            return call(x[None], *arguments, **keywords)[0]
        return gl.moveaxis(function(gl.moveaxis(x, 1, -1), *arguments, **keywords), -1, 1)

    return call


def pool(name):
    ours = channels_last(getattr(F, name), int(name[-2]))

    def call(x, *arguments, return_indices=False, **keywords):
        return ours(x, *(arguments[:1] if "adaptive" in name else arguments), **keywords)

    return call


def convolution(function, rank):
    def call(x, weight, *arguments, **keywords):
        return function(x, gl.moveaxis(weight, 1, -1), *arguments, **keywords)

    return channels_last(call, rank)


def transposed_convolution(x, weight, bias=None, groups=1, **keywords):
    inputs, outputs, *window = weight.shape  # `outputs` of each group
    by_group = weight.reshape(groups, inputs // groups, outputs, *window)
    ours = gl.moveaxis(by_group, 1, -1).reshape(groups * outputs, *window, inputs // groups)
    return F.conv_transpose2d(x, ours, bias, groups=groups, **keywords)


def batch_norm(x, mean, variance, *arguments, **keywords):
    running = [None if part is None else gl.nn.Buffer(part) for part in (mean, variance)]
    return F.batch_norm(x, *running, *arguments, **keywords)


def interpolate(x, size=None, scale_factor=None, recompute_scale_factor=None, **keywords):
    require(not recompute_scale_factor and not keywords.pop("antialias", False))
    require(x.dtype.kind == "f" or keywords["mode"] == "nearest")  # ours does not round to bytes
    return F.interpolate(x, size, scale_factor, **keywords)


def class_loss(function):
    def call(x, target, **keywords):
        if x.ndim > 2:
            target = gl.moveaxis(target, 1, -1) if target.ndim == x.ndim else target
            x = gl.moveaxis(x, 1, -1)
        return function(x, target, **keywords)

    return call


def attention(*arguments, dropout_p=0.0, **keywords):
    require(dropout_p == 0)  # the two libraries draw different masks
    return F.scaled_dot_product_attention(*arguments, **keywords)


def arange(start, end=None, step=1, dtype=None):
    return gl.arange(start, end, step, dtype)


def embedding(weight, ids, padding_idx=None):
    return F.embedding(ids, weight, padding_idx)


def pad(x, widths, mode="constant", value=0):
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return gl.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=value)


def split(x, indices_or_sections, dim=0):
    return gl.split(x, np.asarray(indices_or_sections).tolist(), dim)


def repeat(x, repeats, dim=None, output_size=None):
    return gl.repeat(x, np.asarray(repeats).tolist(), dim)


def take_along_axis(x, indices, dim=None):
    if dim is None:
        return gl.take_along_axis(x.flatten(), indices.flatten())
    return gl.take_along_axis(x, indices, dim)


COUNTERPARTS = {
    **{name: getattr(gl, name) for name in SAME_NAME},
    **{name: getattr(gl, ours) for name, ours in RENAMED.items()},
    **{name: reduction(getattr(gl, ours)) for name, ours in REDUCTIONS.items()},
    **{f"nn.functional.{name}": getattr(F, name) for name in SAME_IN_FUNCTIONAL},
    **{f"nn.functional.{name}": pool(name) for name in POOLS},
    **{
        f"nn.functional.interpolate.{mode}": channels_last(interpolate)
        for mode in ("nearest", "linear", "bilinear")
    },
    "nn.functional.conv1d": convolution(F.conv1d, 1),
    "nn.functional.conv2d": convolution(F.conv2d, 2),
    "nn.functional.conv_transpose2d": channels_last(transposed_convolution, 2),
    "nn.functional.batch_norm": channels_last(batch_norm),
    "nn.functional.group_norm": channels_last(F.group_norm),
    "nn.functional.cross_entropy": class_loss(F.cross_entropy),
    "nn.functional.nll_loss": class_loss(F.nll_loss),
    "nn.functional.scaled_dot_product_attention": attention,
    "nn.functional.pad.constant": pad,
    "nn.functional.embedding": embedding,
    "flip": lambda x, dims: gl.flip(x, dims),
    "sigmoid": F.sigmoid,
    "softmax": on_one_axis(F.softmax),
    "log_softmax": on_one_axis(F.log_softmax),
    "cumsum": on_one_axis(gl.cumsum),
    "cumprod": on_one_axis(gl.cumprod),
    "std": deviation(gl.std),
    "var": deviation(gl.var),
    "cat": lambda parts, dim=0: gl.concatenate(parts, dim),
    "stack": lambda parts, dim=0: gl.stack(parts, dim),
    "tensor_split": split,
    "repeat_interleave": repeat,
    "squeeze": lambda x, dim=None: gl.squeeze(x, along(x, dim)),
    "take_along_dim": take_along_axis,
    "index_select": lambda x, dim, indices: gl.take(x, indices, dim),
    "where": lambda x, condition, other: gl.where(condition, x, other),
    "__getitem__": operator.getitem,
    "float": lambda x: x.astype("float32"),
    "int": lambda x: x.astype("int32"),
    "bool": lambda x: x.astype("bool"),
    "arange": arange,
    "eye": lambda n, m=None, dtype="float32": gl.eye(n, m, dtype=dtype),
    **{name: getattr(gl, name) for name in ("zeros", "ones", "full")},
    **{name: getattr(gl, name) for name in ("zeros_like", "ones_like", "full_like")},
}
