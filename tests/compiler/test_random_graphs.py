"""Seeded random programs give the same results fused, unfused and on the reference device.

GRADLOOM_TEST_SEEDS raises the number of programs of each kind. A failure prints its program.
"""

import math
import os
import random

import numpy as np
import pytest
from oracle import difference, eagerly
from random_programs import EXTENTS, Program

import gradloom as gl
from gradloom import nn

SEEDS = int(os.environ.get("GRADLOOM_TEST_SEEDS", "4"))
EAGER_SEEDS = max(1, SEEDS // 8)  # op by op, a program needs several times as many kernels
TOLERANCE = 3e-5


def arrays(seed, shapes):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def run_with_gradients(seed, wrap):
    """A program's text, and by name some of its values and the gradients of its inputs."""
    choices = random.Random(f"shapes {seed}")
    shapes = [choices.choices(EXTENTS, k=choices.randint(2, 3)) for _ in range(2)]
    lines = []

    def function(inputs):
        program = Program(seed, inputs)
        program.grow(9)
        outputs = [program.values[-1], *program.random.sample(program.values[2:-1], 2)]
        lines[:] = program.lines
        loss = sum(gl.sin(output).sum() / math.sqrt(output.size) for output in outputs)
        results = {program.name(output): output for output in outputs}
        gradients = gl.grad(loss, inputs)
        return results | {f"the gradient of v{n}": value for n, value in enumerate(gradients)}

    results = wrap(function)([gl.tensor(array) for array in arrays(seed, shapes)])
    return lines, {name: value.numpy() for name, value in results.items()}


def run_with_state(seed, wrap):
    """The same for two calls of a program that assigns buffers and reads their old values."""
    side = random.Random(f"side {seed}").choice([3, 17, 33, 65])
    *initial, first, second = arrays(seed, [(side, side)] * 5)
    buffers = [nn.Buffer(array) for array in initial]
    lines = []

    def function(x):
        program = Program(seed, [x])
        for _ in range(4):
            program.assign(buffers)
            program.grow(program.random.randint(0, 1))
        lines[:] = program.lines
        outputs = [program.values[-1], *program.random.sample(program.values[:-1], 2)]
        return {program.name(output): output for output in outputs}

    wrapped, results = wrap(function), {}
    for call, x in enumerate([gl.tensor(first), gl.tensor(second)]):
        results |= {f"{name} of call {call}": value for name, value in wrapped(x).items()}
    results |= {f"buffer{number} at the end": buffer for number, buffer in enumerate(buffers)}
    return lines, {name: value.numpy() for name, value in results.items()}


def assert_same(run, other_run):
    (lines, got), (_, expected) = run, other_run
    assert got.keys() == expected.keys()
    problems = [
        f"{name} {problem}"
        for name in expected
        if (problem := difference(got[name], expected[name], TOLERANCE))
    ]
    assert not problems, "\n".join([*problems, "", *lines])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("run", [run_with_gradients, run_with_state])
def test_fused_equals_the_reference_device(device, run, seed):
    fused = run(seed, gl.compile)
    gl.use_device("reference")
    assert_same(fused, run(seed, eagerly))


@pytest.mark.parametrize("seed", range(EAGER_SEEDS))
@pytest.mark.parametrize("run", [run_with_gradients, run_with_state])
def test_fused_equals_unfused(device, run, seed):
    assert_same(run(seed, gl.compile), run(seed, eagerly))
