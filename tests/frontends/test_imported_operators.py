"""What OpInfo's samples cannot show of imported operators: complex values, draws and far tails."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import torch
from torch_twins import assert_twins

import gradloom as gl
from gradloom.errors import UsageError


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Spectral(torch.nn.Module):
    """Rotary positions as complex products, and then a Fourier layer that assigns to a slice."""

    def __init__(self):
        super().__init__()
        self.turns = torch.polar(torch.ones(8, 2), torch.randn(8, 2))
        self.weight = torch.nn.Parameter(torch.randn(4, 4, 3, 2))

    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:2], 2, 2)) * self.turns.conj()
        spectra = torch.fft.rfft(torch.view_as_real(pairs).flatten(2).mT)
        mixed = torch.zeros(spectra.shape, dtype=torch.cfloat)
        weight = torch.view_as_complex(self.weight)
        mixed[..., :3] = torch.einsum("bix,iox->box", spectra[..., :3], weight)
        mixed *= 0.5j
        return torch.fft.irfft(mixed) + torch.fft.fft(x.mT).imag + spectra.abs().mean()


def test_complex_numbers_inside_a_module(tmp_path):
    module, x = Spectral(), torch.randn(2, 8, 4)
    model = gl.import_torch(module, x)
    gl.save(model, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(gl.load(tmp_path / "model.safetensors")(x), model(x))
    assert_twins(module, x)
    with pytest.raises(UsageError, match="view_as_real"):
        gl.import_torch(Lambda(torch.fft.fft), x)


def test_lengths_that_an_argument_states():
    def routed(ids):
        counts = torch.bincount(ids, minlength=4)
        return torch.arange(4).repeat_interleave(counts, output_size=len(ids))

    model = gl.import_torch(Lambda(routed), torch.tensor([3, 0, 3]))
    assert model(np.array([2, 0, 2])).tolist() == [0, 2, 2]
    with pytest.raises(gl.GradloomError, match="4 bins"):
        model(np.array([2, 0, 4]))


def test_draws_have_their_distributions():
    def draws(weights):
        return weights[0].multinomial(4000, True), weights.multinomial(2), torch.randperm(5)

    weights = torch.tensor([1.0, 0, 3]).expand(4000, 3)
    many, pairs, order = map(np.asarray, gl.import_torch(Lambda(draws), weights)(weights))
    for firsts in many, pairs[:, 0]:
        np.testing.assert_allclose(np.bincount(firsts) / 4000, [0.25, 0, 0.75], atol=0.03)
    assert (np.sort(pairs) == [0, 2]).all() and sorted(order) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("erfc", np.linspace(-3, 9, 97)),
        ("erfcx", np.geomspace(1e-3, 1e9, 97)),
        ("erfinv", [0, 1e-20, -1e-4, 0.3, 0.5, -0.9, 1 - 1e-7, 1]),
        ("ndtri", [*np.geomspace(1e-30, 0.4, 30), 0.9, 0.99999]),
        ("log_ndtr", np.linspace(-40, 5, 46)),
        ("gammaln", [1e-20, 0.5, 3, 7.9, 8, 171.5, 1e20, -0.5, -7.25, -3, 0]),
        ("digamma", [1e-10, 0.5, 3, 1e6, -0.25, -7.25]),
    ],
)
def test_special_functions_keep_their_digits_in_the_tails(name, points):
    function, x = getattr(torch.special, name), torch.tensor(points, dtype=torch.float32)
    result = gl.import_torch(Lambda(function), x)(x)
    np.testing.assert_allclose(result, function(x.double()), rtol=2e-5)
