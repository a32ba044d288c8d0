"""The search over tile sizes."""

from unittest import mock

import numpy as np
import pytest
from oracle import assert_close

import gradloom as gl
from gradloom.backends import compiled, tuning
from gradloom.backends.choice import current_device
from gradloom.errors import OutOfMemoryError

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
    time_plans = compiled.CompiledDevice._time_plans
    sources = []

    def won_by_the_last(device, plans, *others):
        sources.extend(device.render(plan.kernels[0]) for plan in plans)
        return [*time_plans(device, plans, *others)[:-1], 0.0]

    monkeypatch.setattr(compiled.CompiledDevice, "_time_plans", won_by_the_last)
    assert product_source() == sources[-1] != sources[0]
    searched = len(sources)
    assert product_source() == sources[-1]
    monkeypatch.delenv("GRADLOOM_TUNE")
    assert product_source() == sources[0]
    assert len(sources) == searched


def test_without_memory_for_a_search_the_usual_variant_runs(tiled, monkeypatch, tmp_path):
    with mock.patch.object(tuning.Tuner, "_time", side_effect=OutOfMemoryError("full")) as search:
        source = product_source()
    assert search.called and not list(tmp_path.glob("tuning/*"))
    monkeypatch.delenv("GRADLOOM_TUNE")
    assert product_source() == source
