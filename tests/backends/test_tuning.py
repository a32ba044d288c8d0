"""The search over tile sizes."""

import dataclasses
import shutil
from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from oracle import assert_close

import gradloom as gl
from gradloom.backends import compiled, tuning
from gradloom.backends.choice import current_device
from gradloom.backends.opening import open_device
from gradloom.errors import DeviceError, OutOfMemoryError

A, B = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32)


@pytest.fixture(autouse=True)
def tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.setenv("GRADLOOM_TUNE", "1")
    monkeypatch.setattr(tuning, "_MOST_VARIANTS", 3)


@pytest.fixture
def tiled(device):
    if not isinstance(current_device(), compiled.CompiledDevice):
        pytest.skip("it has no kernels")


def product_source():
    """Multiplies, checks the result, and returns the source of the kernel that did it."""
    with mock.patch.object(compiled, "PlanRunner", wraps=compiled.PlanRunner) as runner:
        assert_close(gl.compile(lambda a, b: a @ b + 1)(A, B).numpy(), A @ B + 1, 1e-5)
    (kernel,) = runner.call_args.args[1].kernels
    return current_device().render(kernel)


def test_the_fastest_variant_is_used_and_remembered(tiled, monkeypatch):
    try_plans = compiled.CompiledDevice._try_plans
    sources = []

    def won_by_the_last(device, plans, *others):
        sources.extend(device.render(plan.kernels[0]) for plan in plans)
        return [*try_plans(device, plans, *others)[:-1], tuning.Trial(0.0, 0)]

    monkeypatch.setattr(compiled.CompiledDevice, "_try_plans", won_by_the_last)
    assert product_source() == sources[-1] != sources[0]
    searched = len(sources)
    assert product_source() == sources[-1]
    monkeypatch.setenv("GRADLOOM_TUNE", "0")
    assert product_source() == sources[0]
    assert len(sources) == searched


def test_without_memory_for_a_search_the_usual_variant_runs(tiled, monkeypatch, tmp_path):
    with mock.patch.object(tuning.Tuner, "_try", side_effect=OutOfMemoryError("full")) as search:
        source = product_source()
    assert search.called and not list(tmp_path.glob("tuning/*"))
    monkeypatch.setenv("GRADLOOM_TUNE", "0")
    assert product_source() == source


# The short search, which runs unasked.


@pytest.fixture
def unknown_gpu(monkeypatch):
    """The GPU at hand under another name, where even a small product counts as large."""
    require("vulkan")
    monkeypatch.delenv("GRADLOOM_TUNE")
    monkeypatch.setattr(tuning, "_LEAST_FLOPS_A_PROCESSOR", 1)
    monkeypatch.setattr(tuning, "_MOST_REPEATS", 1)
    device = hardware.limited(open_device("vulkan:0"), processors=1)
    device.info = dataclasses.replace(device.info, description="A laptop's GPU", kind="integrated")
    with hardware.using(device):
        yield device


def won_by(place):
    """A context in which the candidates really run, but the one at this place is the fastest."""

    def race(runs, *_):
        seconds = [1.0] * len(runs)
        seconds[place] = 0.5
        return seconds

    return mock.patch.object(compiled, "race", side_effect=race)


def trained():
    """The weight after two steps of SGD, whose update is fused into a product, and the kernels."""
    weight = gl.nn.Parameter(np.random.default_rng(1).standard_normal((128, 128), np.float32) / 11)
    optimizer = gl.optim.SGD([weight], lr=0.1)
    step = gl.compile(lambda x: optimizer.minimize(((x @ weight) ** 2).mean()))
    x = np.random.default_rng(2).standard_normal((128, 128), np.float32)
    with mock.patch.object(compiled, "PlanRunner", wraps=compiled.PlanRunner) as runner:
        step(x), step(x)
    kernels = runner.call_args.args[1].kernels
    return weight.numpy().tobytes(), [x.source for x in kernels if "matmul" in x.name]


@pytest.mark.vulkan
def test_whichever_tile_wins_unasked_the_bits_are_the_same(unknown_gpu, tmp_path):
    runs = []
    for place in range(3):
        shutil.rmtree(tmp_path / "tuning", ignore_errors=True)
        with won_by(place):
            runs.append(trained())
    weights, sources = zip(*runs, strict=True)
    assert len(set(weights)) == 1
    assert [len(set(variants)) for variants in zip(*sources, strict=True)] == [3, 3]
    with won_by(0) as race:
        assert trained() == runs[-1] and not race.called


@pytest.mark.vulkan
def test_a_variant_that_gives_other_bits_never_wins_unasked(unknown_gpu, monkeypatch):
    with won_by(0):
        usual = product_source()

    # As if the schedule were wrong, or a driver had regrouped: these have other numbers of teams.
    def others(tuner, routine, cost):
        return [0, *sorted({*range(routine.variants)} - {*routine.equivalents})[:1]]

    monkeypatch.setattr(tuning.Tuner, "_candidates", others)
    shutil.rmtree(gl.settings.cache_folder() / "tuning")
    with won_by(1) as race:
        assert product_source() == usual and race.called


@pytest.mark.vulkan
def test_a_variant_that_the_driver_refuses_is_not_tried_again(unknown_gpu):
    with mock.patch.object(tuning.Tuner, "_try", side_effect=DeviceError("refused")) as search:
        assert product_source() == product_source()
    assert search.call_count == 1


@pytest.mark.vulkan
@pytest.mark.parametrize("case", ["software", "modelled", "turned off", "small", "eager"])
def test_nothing_is_timed_unasked(unknown_gpu, monkeypatch, case):
    changes = {"software": {"kind": "software"}, "modelled": {"description": "NVIDIA H100 PCIe"}}
    unknown_gpu.info = dataclasses.replace(unknown_gpu.info, **changes.get(case, {}))
    if case == "turned off":
        monkeypatch.setenv("GRADLOOM_TUNE", "0")
    if case == "small":
        monkeypatch.setattr(tuning, "_LEAST_FLOPS_A_PROCESSOR", 2 * 70**3 + 1)
    with won_by(0) as race:
        if case == "eager":
            assert_close((gl.tensor(A) @ B).numpy(), A @ B, 1e-5)
        else:
            product_source()
    assert not race.called
