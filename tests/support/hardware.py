"""Stand-ins for hardware that is not here: devices with other limits, and steps as bare graphs."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
from oracle import assert_close

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import choice
from gradloom.backends.cpu.device import CpuDevice
from gradloom.backends.cpu.jit import this_processor
from gradloom.backends.cuda import targets
from gradloom.backends.reference import HOST
from gradloom.kernel.capabilities import Capabilities
from gradloom.nn import functional as F

AVX2 = Capabilities(
    has_workgroups=False, processors=8, lanes=8, vector_registers=16, group_memory=4 * 2**20
)
LARGE_CARD = targets.capabilities_for("sm_90a", 132, 227 * 1024)
# The same card without Hopper's own instructions.
AMPERE = targets.capabilities_for("sm_80", 132, 227 * 1024)
GUARANTEED_BY_WEBGPU = {
    "bindings": 8,
    "binding_bytes": 128 * 2**20,
    "group_memory": 16 * 1024,
    "threads": 256,
}
SMALLEST_WEBGPU = Capabilities(
    has_workgroups=True, processors=16, has_bytes=False, has_fast_maths=True, **GUARANTEED_BY_WEBGPU
)


def limited(device, **limits):
    """A device that has just been opened, with some of its capabilities replaced."""
    device.capabilities = dataclasses.replace(device.capabilities, **limits)
    return device


def cpu(threads=2, processor=None, **limits):
    return limited(CpuDevice(processor or this_processor(), threads), **limits)


def using(device):
    """A context in which operations run on this very device."""
    return mock.patch.object(choice, "_current", device)


def results_on(device, function, *arrays):
    with using(device):
        return [result.numpy() for result in gl.compile(function)(*arrays)]


def assert_matches_reference(device, function, *arrays, tolerance=1e-5):
    expected = results_on(HOST, function, *arrays)
    for got, wanted in zip(results_on(device, function, *arrays), expected, strict=True):
        assert_close(got, wanted, tolerance)


def with_gradients(function):
    """A function that gives the result of `function`, and the gradient of each float argument."""

    def extended(*inputs):
        result = function(*inputs)
        floats = [x for x in inputs if x.dtype == np.float32]
        return [result, *gl.grad(gl.sin(result).sum(), floats)]

    return extended


class _Traced(Exception):
    pass


def graph_of(function, *arrays, precision="f32"):
    """The graph that gl.compile hands to a device. Nothing of it runs."""
    prepare, graphs = HOST.prepare, []

    def intercept(graph, *, replayed, precision="f32"):
        if not replayed:
            return prepare(graph, replayed=False)
        graphs.append(graph)
        raise _Traced

    offering = mock.patch.object(type(HOST), "precisions", (precision,))
    patched = mock.patch.object(HOST, "prepare", intercept)
    with using(HOST), offering, patched, contextlib.suppress(_Traced):
        gl.compile(function, precision=precision)(*arrays)
    return graphs[0]


def training_step(model, optimizer=None):
    optimizer = optimizer or optim.AdamW(model.parameters())

    def step(inputs, labels):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.minimize(loss)
        return loss

    return step


def mlp():
    first, second, last = nn.Linear(784, 512), nn.Linear(512, 512), nn.Linear(512, 10)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


@functools.cache
def workload(name, precision="f32"):
    """The graph of a training step of one of the benchmark's workloads."""
    labels, tokens = np.zeros(128, np.int32), np.zeros((64, 256), np.int32)
    with using(HOST):
        if name == "gpt-10m":
            model, batch = gl.models.GPT(65, 256, 6, 6, 384), (tokens, tokens)
        else:
            make, shape = {"mlp": (mlp, (784,)), "cnn": (cnn, (28, 28, 1))}[name]
            model, batch = make(), (np.zeros((128, *shape), np.float32), labels)
        return graph_of(training_step(model), *batch, precision=precision)
