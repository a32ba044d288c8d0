"""Finds the fake results of an operator.

PyTorch finds most shapes by taking the operator apart, which is slow with symbolic lengths, and
adds guards that only its own kernels need. The commonest operators have short rules here instead.
A rule returns None for arguments that it does not know, and PyTorch then decides.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import _config as symbolic_settings

from gradloom.frontends.torch.tracing.values import Unsupported

aten = torch.ops.aten


def run(operator: Any, arguments: Any, keywords: Any) -> Any:
    with enable_python_dispatcher():
        made = operator(*arguments, **keywords)
        if isinstance(made, torch.Tensor) and any(map(_is_unknown, made.shape)):
            # PyTorch 2.11 gives up on a slice that may be clamped, unless it may add a guard.
            with symbolic_settings.patch(backed_size_oblivious=False):
                made = operator(*arguments, **keywords)
        return made


def _is_unknown(length: Any) -> bool:
    return isinstance(length, torch.SymInt) and length.node.hint is None


def fake_results(operator: Any, name: str, arguments: Any, keywords: Any) -> Any:
    made = _RULES[name](*arguments, **keywords) if name in _RULES else None
    return run(operator, arguments, keywords) if made is None else made


def _example(length: Any) -> int:
    """The length in the call that is being traced. Asking adds no guard."""
    return length if isinstance(length, int) else int(length.node.hint)


def like(x: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor | None:
    """Its axes lie in memory as `x`'s do, which decides whether a later reshape is a view."""
    if not x.is_floating_point():
        return None
    strides = [_example(stride) for stride in x.stride()] if len(shape) == x.ndim else []
    order = range(len(shape))
    if strides and all(strides):
        order = sorted(order, key=lambda axis: -strides[axis])  # type: ignore[assignment]
    steps, step = [1] * len(shape), 1
    for axis in reversed(order):
        steps[axis] = step
        step = step * shape[axis] if axis != order[0] else step
    return torch.empty_strided(shape, steps, dtype=x.dtype)


def _same(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor | None:
    return like(x, x.shape)


def _softmax(x: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor | None:
    return torch.empty(x.shape, dtype=dtype or x.dtype)


def _spelling(length: Any) -> Any:
    return length if isinstance(length, int) else length.node.expr


def _arithmetic(a: Any, b: Any, *_: Any, **__: Any) -> torch.Tensor | None:
    if not isinstance(a, torch.Tensor):
        return None
    if not isinstance(b, torch.Tensor):
        return like(a, a.shape) if isinstance(b, int | float) else None
    rank = max(a.ndim, b.ndim)
    shape = []
    for first, second in zip(*([1] * (rank - x.ndim) + list(x.shape) for x in (a, b)), strict=True):
        if _spelling(first) != _spelling(second) and 1 not in (_spelling(first), _spelling(second)):
            return None
        shape.append(second if _spelling(first) == 1 else first)
    return like(a if a.ndim == rank else b, shape) if a.dtype == b.dtype else None


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor | None:
    fits = weight.ndim == 2 and x.ndim and x.shape[-1] == weight.shape[1]
    return torch.empty((*x.shape[:-1], weight.shape[0]), dtype=x.dtype) if fits else None


def _windows(
    x: torch.Tensor, channels: Any, size: Any, stride: Any, padding: Any, dilation: Any
) -> Any:
    rank = x.ndim - 2
    options = (list(x) * rank if len(x) == 1 else x for x in (size, stride, padding, dilation))
    lengths = [
        (length + (2 * side - spread * (window - 1) - 1)) // step + 1
        for length, window, step, side, spread in zip(x.shape[2:], *options, strict=True)
    ]
    return like(x, [x.shape[0], channels, *lengths]) if min(map(_example, lengths)) > 0 else None


def _convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
) -> Any:
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[1] * groups:
        return None
    return _windows(x, weight.shape[0], weight.shape[2:], stride, padding, dilation)


def _max_pool(
    x: torch.Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    if ceil_mode or x.ndim != 4:
        return None
    return _windows(x, x.shape[1], size, stride or size, padding, dilation)


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> torch.Tensor | None:
    batches = {_spelling(x.shape[0]) for x in (query, key, value)}
    if (
        len(batches) > 1
        or {x.ndim for x in (query, key, value)} != {4}
        or query.shape[1] < key.shape[1]
    ):
        return None
    return like(query, (*query.shape[:-1], value.shape[-1]))


def _recurrent(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch's own rule takes every step, which would fix the sequence's length."""
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    *_, is_bidirectional, _batch_first = options
    output = (*x.shape[:2], states[0].shape[-1] * (1 + is_bidirectional))
    return tuple(
        torch.empty(shape, dtype=x.dtype) for shape in (output, *(s.shape for s in states))
    )


def _squeezed(x: torch.Tensor, axes: Any = None) -> Any:
    """Asks of each length whether it is 1, so that a guard keeps the number of axes right."""
    asked = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return run(aten.squeeze.dims, (x, [a for a in asked if x.ndim and bool(x.shape[a] == 1)]), {})


def _stated_length(length: Any, dtype: torch.dtype, argument: str) -> torch.Tensor:
    """For an operator whose length would depend on the data, if its argument did not state it."""
    if length is None or not _example(length):
        raise Unsupported("the length of a result depends on the data", f"Pass {argument}=.")
    return torch.empty(length, dtype=dtype)


def _bincount(x: torch.Tensor, weights: Any = None, minlength: Any = 0) -> torch.Tensor:
    return _stated_length(minlength, torch.int64 if weights is None else torch.float32, "minlength")


def _quantile(x: torch.Tensor, q: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    """PyTorch's own rule reads the values of `q`."""
    reduced = run(aten.sum.dim_IntList, (x, None if dim is None else [dim], keepdim), {})
    return torch.empty((*getattr(q, "shape", ()), *reduced.shape), dtype=x.dtype)


def _ctc_loss(logs: torch.Tensor, *others: Any, **keywords: Any) -> torch.Tensor:
    """PyTorch's own rule reads the lengths."""
    reduction = others[4] if len(others) > 4 else keywords.get("reduction", 1)
    return torch.empty(logs.shape[1:-1] if reduction == 0 else (), dtype=logs.dtype)


_RULES: dict[str, Any] = {
    name: rule
    for names, rule in {
        "batch_norm group_norm instance_norm layer_norm rms_norm": _same,
        "relu gelu silu sigmoid tanh hardtanh hardswish hardsigmoid leaky_relu mish": _same,
        "neg exp log sqrt rsqrt sin cos": _same,
        "softmax.int log_softmax.int": _softmax,
        "add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar": _arithmetic,
        "dropout": lambda x, p, training: _same(x) if training and p else x,
        "copy": lambda x, *_, **__: torch.empty_like(x),
        "linear": _linear,
        "lstm.input gru.input rnn_tanh.input rnn_relu.input": _recurrent,
        "ctc_loss.IntList ctc_loss.Tensor": _ctc_loss,
        "bincount": _bincount,
        "repeat_interleave.Tensor": lambda counts, output_size=None: _stated_length(
            output_size, counts.dtype, "output_size"
        ),
        "quantile quantile.scalar nanquantile nanquantile.scalar": _quantile,
        "conv1d conv2d conv3d": _convolution,
        "max_pool2d": _max_pool,
        "avg_pool2d": lambda x, size, stride=(), padding=(0,), ceil_mode=False, *_, **__: _max_pool(
            x, size, stride, padding, (1,), ceil_mode
        ),
        "adaptive_avg_pool2d": lambda x, size: like(x, (*x.shape[:-2], *size)),
        "scaled_dot_product_attention": _attention,
        "squeeze squeeze.dim squeeze.dims": _squeezed,
        # Our layouts differ from PyTorch's kernels', so a view need not fit the strides.
        "view": lambda x, shape: run(aten.reshape.default, (x, shape), {}),
    }.items()
    for name in names.split()
}
