"""Memory levels off in long use."""

import gc
import weakref

import numpy as np
import psutil
import pytest
from conftest import require
from small_runs import fit, network, problem

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.callbacks import Callback, EarlyStopping
from gradloom.train.checkpoints.keeper import Checkpoint

MIB = 2**20


def memory():
    """The bytes of this process, and those that the device holds."""
    gc.collect()
    return np.array([psutil.Process().memory_info().rss, current_device().pool.held_bytes])


def assert_level(readings):
    """The first quarter fills the caches. What is allowed after it is the allocator's noise."""
    print("MiB of host and device:", np.round(np.array(readings) / MIB, 2).tolist())
    host, device = np.max(readings[1:], axis=0) - readings[0]
    assert host < 6 * MIB and device < MIB / 4


def test_a_run_keeps_nothing_alive(tmp_path):
    gl.use_device("reference")
    model, (x, y) = network(), problem()
    optimizer = optim.Adam(model.parameters())
    stopping = EarlyStopping()
    history = fit(
        model, (x, y), optimizer=optimizer, callbacks=stopping, checkpoint=tmp_path / "run"
    )
    references = [weakref.ref(each) for each in (model, model[0].weight, optimizer, x)]
    del model, optimizer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 4 and history and stopping.best


@pytest.mark.long
@pytest.mark.parametrize("name", ["cpu", "vulkan", "webgpu", "opencl", "cuda"])
def test_memory_levels_off_over_100_000_steps(name, tmp_path):
    class Meter(Callback):
        def on_epoch_end(self, run, results):
            if run.step % 25_000 == 0:
                readings.append(memory())

    require(name)
    model, readings = network(dropout=0.1), []
    fit(
        model,
        problem(1600),
        optimizer=optim.Adam(model.parameters()),
        steps=100_000,
        validation=problem(32),
        metrics=["accuracy"],
        callbacks=[Meter(), EarlyStopping(patience=1000)],
        checkpoint=Checkpoint(tmp_path / "run", seconds=1),
    )
    assert len(readings) == 4
    assert_level(readings)


@pytest.mark.long
@pytest.mark.parametrize("name", ["cpu", "vulkan", "webgpu", "opencl", "cuda"])
def test_memory_levels_off_over_1000_models(name):
    require(name)
    readings = []
    for number in range(1, 1001):
        width = 1024 * (1 + number % 4)  # 32 KiB of weights and more, so that a leak would show
        model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))
        fit(model, problem(16), lr=0.01)
        if number % 250 == 0:
            readings.append(memory())
    assert_level(readings)
