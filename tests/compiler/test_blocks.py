"""The memory of temporaries: those that lie side by side in a block never spoil each other."""

import dataclasses
import itertools
from unittest import mock

import hardware
import numpy as np
import pytest
from oracle import assert_close, integers, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import compiled
from gradloom.backends.choice import current_device
from gradloom.backends.cuda.edges import dependencies
from gradloom.backends.reference import HOST
from gradloom.backends.vulkan.dispatches import levels
from gradloom.compiler.memory import blocks
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F

CARD = dataclasses.replace(hardware.LARGE_CARD, binds_at_offsets=True)


def wide_then_deep(rows):
    """A frozen first layer's result dies early, and leaves its block to many narrow activations."""
    gl.seed(0)
    wide, narrow = nn.Linear(9, 35 * 8), nn.Linear(35 * 8, 35)
    layers = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(35, 35), nn.Tanh())))
    optimizer = optim.SGD(layers.parameters(), lr=0.5)

    def step(x, labels):
        with gl.no_grad():
            features = narrow(F.relu(wide(x)))
        optimizer.minimize(loss := F.cross_entropy(layers(features), labels))
        return loss

    return layers, step, (normal(rows, 9), integers(0, 35, rows))


@pytest.fixture(scope="module")
def large_step():
    with hardware.using(HOST):
        _, step, batch = wide_then_deep(2**16)
        return hardware.graph_of(step, *batch)


def test_narrow_tensors_share_the_block_of_a_wide_one(large_step):
    apart, packed = (make_plan(large_step, x) for x in (hardware.LARGE_CARD, CARD))
    assert not apart.parts and all(x.start % 256 == 0 for x in packed.parts)
    assert sum(packed.temporaries) < 0.7 * sum(apart.temporaries)


def test_launches_that_share_a_block_keep_their_order(large_step):
    plan = make_plan(large_step, CARD)
    count = len(plan.temporaries)
    owners = {plan.first_temporary + count + n: x.block for n, x in enumerate(plan.parts)}
    owners |= {plan.first_temporary + n: n for n in range(count)}
    used, written = [], []
    for launch in plan.launches:
        pairs = [*zip(launch.slots, plan.kernels[launch.kernel].parameters, strict=True)]
        used.append({owners[slot] for slot, _ in pairs if slot in owners})
        written.append({owners[slot] for slot, x in pairs if slot in owners and x.is_written})

    earlier = [set() for _ in used]
    for a, b in sorted(dependencies(plan), key=lambda edge: edge[1]):
        earlier[b] |= {a, *earlier[a]}
    level_of = {id(x): number for number, level in enumerate(levels(plan)) for x in level}
    for a, b in itertools.combinations(range(len(used)), 2):
        if written[a] & used[b] or used[a] & written[b]:
            assert a in earlier[b]
            assert level_of[id(plan.launches[a])] < level_of[id(plan.launches[b])]


def test_training_is_the_same_in_parts_of_blocks(device, monkeypatch):
    def trained():
        layers, step, batch = wide_then_deep(101)
        step = gl.compile(step)
        for _ in range(3):
            step(*batch)
        return np.concatenate([x.numpy().ravel() for x in layers.parameters()])

    if not getattr(current_device(), "binds_at_offsets", False):
        pytest.skip("it binds only whole blocks")
    monkeypatch.setattr(blocks, "_SMALLEST_PART", 1)
    monkeypatch.setattr(compiled, "plan_key", lambda *_: None)
    with mock.patch.object(current_device(), "rest_of", wraps=current_device().rest_of) as rest_of:
        got = trained()
    assert rest_of.call_count >= 4
    with hardware.using(HOST):
        assert_close(got, trained(), 1e-4)
