"""Fourier transforms, and sampling at computed points.

ONNX keeps a signal's real and imaginary parts along a last axis, whose length is 1 if it is real.
"""

from typing import Literal

from gradloom import fft
from gradloom.frontends.onnx.operators.table import Call, Static, one, operator
from gradloom.frontends.onnx.operators.windows import channels_first, channels_last
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.shapes import stack
from gradloom.tensors.tensor import Tensor


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    signal = x[..., 0] if x.shape[-1] == 1 else fft.Complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        return fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    transform = fft.ifft if inverse else fft.rfft if onesided else fft.fft
    real, imaginary = transform(signal, length, axis)
    if x.shape[-1] == 1:  # A frequency that is its own conjugate is real, but for roundings.
        steps = arange(real.shape[axis]).reshape(-1, *[1] * (real.ndim - axis - 1))
        imaginary = where(2 * steps % (length or x.shape[axis]) == 0, 0, imaginary)
    return stack([real, imaginary], -1).astype(x.dtype)


@operator("DFT")
def dft(
    x: Tensor,
    length: Static = None,
    axis: Static = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> Tensor:
    usual = 1 if call.node.opset < 20 else -2
    along = (usual if axis is None else one(axis)) % x.ndim
    return _transform(x, None if length is None else one(length), along, inverse, onesided)


@operator("STFT")
def short_time_transform(
    x: Tensor,
    step: Static,
    window: Tensor | None = None,
    length: Static = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    size = one(length) if window is None else len(window)
    starts = arange(0, x.shape[1] - size + 1, one(step))
    frames = take(x, starts[:, None] + arange(size), 1)  # [batch, frames, size, parts]
    return _transform(frames if window is None else frames * window[:, None], None, 2, 0, onesided)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: int = 0,
) -> Tensor:
    named = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    sampled = F.grid_sample(channels_last(x), grid, named, padding_mode, bool(align_corners))
    return channels_first(sampled).astype(x.dtype)
