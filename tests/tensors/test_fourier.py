"""Fourier transforms against NumPy's values and PyTorch's gradients."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import compare, normal, torch

import gradloom as gl
from gradloom.errors import DTypeError


def assert_close(ours, expected):
    assert ours.shape == expected.shape
    np.testing.assert_allclose(np.asarray(ours), expected, atol=1e-6 * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("length", [1, 2, 7, 37, 64, 400, 2 * 1009, 2**15])
def test_every_kind_of_length(length):
    z = normal(2, length) + 1j * normal(2, length, seed=1)
    assert_close(gl.fft.fft(z), np.fft.fft(z.astype(complex)))
    assert_close(gl.fft.ifft(gl.fft.fft(z)), z)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("name", [name for name in gl.fft.__all__ if name != "Complex"])
def test_numpys_arguments(name, norm):
    x = normal(3, 6, 5) + (0 if name.startswith("rfft") else 1j * normal(3, 6, 5, seed=1))
    shaping = [(), (9, 1), (4, 0)] if name.endswith("t") else [(), ((4, 7), (2, 0))]
    for given in shaping:
        expected = getattr(np.fft, name)(x, *given, norm=norm)
        assert_close(getattr(gl.fft, name)(x, *given, norm=norm), expected)


def test_a_convolution_by_transforms_and_its_gradients(device):
    def convolution(fft):
        return lambda x, kernel: fft.irfft(fft.rfft(x, 24) * fft.rfft(kernel, 24).conj())

    compare(convolution(gl.fft), convolution(torch.fft), normal(3, 12), normal(5))


@pytest.mark.parametrize(
    "options",
    [{}, {"center": False, "normalized": True}, {"pad_mode": "constant", "hop_length": 16}],
)
def test_short_time_transforms(options):
    def theirs(x, window):
        spectra = torch.stft(x, 16, win_length=13, window=window, return_complex=True, **options)
        return spectra.abs(), spectra.imag

    def ours(x, window):
        spectra = gl.stft(x, 16, win_length=13, window=window, **options)
        return abs(spectra), spectra.imag

    compare(ours, theirs, normal(2, 50), normal(13))


def test_istft_undoes_stft():
    x, window = normal(2, 50), np.hanning(16)
    for onesided in True, False:
        spectra = gl.stft(x, 16, window=window, onesided=onesided)
        assert_close(gl.istft(spectra, 16, window=window, length=50), x)


def test_complex_arithmetic():
    a, b = np.fft.fft(normal(2, 4)), np.fft.fft(normal(4))
    x, y = gl.fft.fft(normal(2, 4)), gl.fft.fft(normal(4))
    assert_close((2 - b * x / y + 1j)[1, 1:] / 3, (2 - b * a / b + 1j)[1, 1:] / 3)
    assert_close(gl.ones(4) * y + gl.ones(4), b + 1)
    assert_close(y[1::2].angle(), np.angle(b[1::2]))
    assert_close(gl.abs(gl.fft.fft([1j, 2])), abs(np.fft.fft([1j, 2])))
    with pytest.raises(DTypeError, match="Use fft"):
        gl.fft.rfft(x)


@pytest.mark.filterwarnings("ignore:.*gains nothing from 16 bits")
@pytest.mark.long
def test_mixed_precision_does_not_round_a_transform(device):
    x, weights = normal(4, 33), normal(33, 16)
    spectra, _ = gl.compile(lambda x, w: (gl.fft.fft(x), x @ w), precision="bf16")(x, weights)
    assert_close(spectra, np.fft.fft(x))
