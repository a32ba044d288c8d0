"""The short-time Fourier transform and its inverse, with PyTorch's arguments and layout."""

from typing import Any

from gradloom.checks import checked_choice, checked_count
from gradloom.errors import ShapeError
from gradloom.tensors.fourier.complex import Complex, as_complex
from gradloom.tensors.fourier.transforms import fft, ifft, irfft, rfft
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import ones
from gradloom.tensors.ops.frames import frames, overlap_add
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import broadcast_to, pad
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

_PADDINGS = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}


def _hop_and_window(
    n_fft: int, hop_length: int | None, win_length: int | None, window: TensorLike
) -> tuple[int, Tensor]:
    """The window stands in the middle of `n_fft` places."""
    checked_count("n_fft", n_fft)
    hop = checked_count("hop_length", n_fft // 4 if hop_length is None else hop_length)
    length = checked_count("win_length", n_fft if win_length is None else win_length)
    window = ones(length) if window is None else as_float(window)
    if window.shape != (length,) or length > n_fft:
        raise ShapeError(
            f"The window has win_length elements, which is at most n_fft and by default equal to "
            f"it, but got shape {window.shape}, win_length {length} and n_fft {n_fft}."
        )
    before = (n_fft - length) // 2
    return hop, pad(window, (before, n_fft - length - before))


@fused
def stft(
    x: TensorLike,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool = True,
    return_complex: bool = True,
) -> Complex:
    """The spectra [..., frequencies, frames] of windows that slide along real `x` [..., time]."""
    checked_choice("return_complex", return_complex, True)
    x, (hop, window) = as_float(x), _hop_and_window(n_fft, hop_length, win_length, window)
    mode, margin = _PADDINGS[checked_choice("pad_mode", pad_mode, *_PADDINGS)], n_fft // 2 * center
    if x.ndim == 0 or x.shape[-1] + 2 * margin < n_fft:
        raise ShapeError(
            f"stft needs [..., time] with at least n_fft={n_fft} steps, not {x.shape}."
        )
    x = pad(x, [*[(0, 0)] * (x.ndim - 1), (margin, margin)], mode)
    windowed = (frames(x, x.ndim - 1, n_fft, hop) * window).swapaxes(-1, -2)
    return (rfft if onesided else fft)(windowed, None, -2, "ortho" if normalized else None)


@fused
def istft(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TensorLike = None,
    center: bool = True,
    normalized: bool = False,
    *,
    length: int | None = None,
) -> Tensor:
    """The signal [..., length] whose `stft` is closest to `x`. Where no window reaches, 0."""
    z, (hop, window) = as_complex(x), _hop_and_window(n_fft, hop_length, win_length, window)
    if len(z.shape) < 2 or z.shape[-2] not in (n_fft // 2 + 1, n_fft) or z.shape[-1] == 0:
        raise ShapeError(
            f"istft needs spectra [..., {n_fft // 2 + 1} or {n_fft}, frames], but got {z.shape}."
        )
    norm, count = "ortho" if normalized else None, z.shape[-1]
    is_onesided = z.shape[-2] == n_fft // 2 + 1
    pieces = irfft(z, n_fft, -2, norm) if is_onesided else ifft(z, n_fft, -2, norm).real
    covered, margin = n_fft + hop * (count - 1), n_fft // 2 * center
    length = covered - 2 * margin if length is None else checked_count("length", length)
    whole = max(covered, margin + length)
    signal = overlap_add(pieces.swapaxes(-1, -2) * window, pieces.ndim - 2, whole, hop)
    energy = overlap_add(broadcast_to(window * window, (count, n_fft)), 0, whole, hop)
    return (signal / where(energy == 0, 1, energy))[..., margin : margin + length]
