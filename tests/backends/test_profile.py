"""`gl.profile` counts what ran, and changes nothing."""

import threading

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F


@pytest.fixture
def compiled_device(device):
    if device == "reference":
        pytest.skip("it runs no kernels")


def train(steps):
    """The losses and the weights after some steps with dropout, on a new batch each time."""
    gl.seed(0)
    model = nn.Sequential(nn.Linear(9, 17), nn.ReLU(), nn.Dropout(0.3), nn.Linear(17, 3))
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    random = np.random.default_rng(0)

    @gl.compile
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        optimizer.minimize(loss)
        return loss

    losses = [take(step, random.random((5, 9)), random.integers(3, size=5)) for take in steps]
    return [tensor.numpy() for tensor in [*losses, *model.parameters()]]


def plainly(function, *arguments):
    return function(*arguments)


def profiled(function, *arguments):
    with gl.profile():
        return function(*arguments)


def kernels_of(function, *arguments):
    with gl.profile() as report:
        function(*map(gl.tensor, arguments))
    return report.kernels


def test_steps_give_the_same_bits_inside_and_after_a_profile(device):
    mixed = train([profiled, plainly, plainly, profiled, profiled, plainly])
    for got, expected in zip(mixed, train([plainly] * 6), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_webgpu_without_timestamps_gives_the_same_bits(device, monkeypatch):
    if not device.startswith("webgpu"):
        pytest.skip("only WebGPU may lack a clock")
    monkeypatch.setattr("gradloom.backends.webgpu.device.TIMESTAMPS", "no such feature")
    for got, expected in zip(train([profiled] * 2), train([plainly] * 2), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_product_counts_its_operations_and_bytes(compiled_device):
    product = gl.compile(lambda a, b: gl.tanh(a @ b))
    (kernel,) = kernels_of(product, np.ones((6, 10)), np.ones((10, 14)))
    assert kernel.name.startswith("matmul_6x14x10")
    assert kernel.launches == 1
    assert kernel.flops == 2 * 6 * 14 * 10
    assert kernel.bytes == 4 * (6 * 10 + 10 * 14 + 6 * 14)


def test_a_slice_and_a_gather_count_only_what_they_read(compiled_device):
    table = np.ones((1000, 8))
    (kernel,) = kernels_of(gl.compile(lambda x: x[:3] + 1), table)
    assert (kernel.flops, kernel.bytes) == (0, 2 * 4 * 3 * 8)
    gathering = kernels_of(gl.compile(lambda x, rows: x[rows]), table, np.arange(3))
    assert 2 * 4 * 3 * 8 < sum(kernel.bytes for kernel in gathering) < 3 * 4 * 3 * 8


def test_an_update_in_place_counts_as_a_read_and_a_write(compiled_device):
    total = nn.Buffer(np.zeros(100))

    @gl.compile
    def count():
        total.assign(total + 1)

    (kernel,) = kernels_of(count)
    assert kernel.bytes == 2 * 4 * 100


def test_launches_add_up_in_every_open_profile_and_no_other(compiled_device):
    x = gl.tensor(np.ones(2048))
    with gl.profile() as outer:
        gl.exp(x)
        with gl.profile() as inner:
            gl.exp(x)
            gl.sin(x)
        elsewhere = threading.Thread(target=gl.cos, args=(x,))
        elsewhere.start()
        elsewhere.join()
    gl.exp(x)
    assert {k.name: k.launches for k in outer.kernels} == {"map_2048_exp": 2, "map_2048_sin": 1}
    assert {k.name: k.launches for k in inner.kernels} == {"map_2048_exp": 1, "map_2048_sin": 1}


def test_the_table_has_a_line_for_each_kernel_in_order(compiled_device):
    with gl.profile() as report:
        train([plainly] * 2)
    seconds = [kernel.seconds for kernel in report.kernels]
    assert seconds == sorted(seconds, reverse=True)
    assert report.seconds == pytest.approx(sum(seconds))
    for kernel, line in zip(report.kernels, str(report).splitlines()[2:], strict=True):
        assert kernel.share * report.seconds == pytest.approx(kernel.seconds)
        assert kernel.name.split(" | ")[0] in line


def test_an_error_ends_the_profile_and_is_still_reported(compiled_device):
    x = gl.tensor(np.ones((2, 3)))
    with pytest.raises(IndexError), gl.profile() as report:
        gl.compile(F.cross_entropy)(x, np.array([0, 7])).item()
    before = report.kernels
    gl.exp(x)
    assert before and report.kernels == before


def test_the_reference_device_has_nothing_to_report():
    gl.use_device("reference")
    with gl.profile() as report:
        gl.exp(gl.ones(3))
    assert (report.kernels, report.seconds) == ([], 0)
    assert "No kernels ran" in str(report)
