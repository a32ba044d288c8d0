"""The order that a CUDA graph keeps among a plan's launches."""

import itertools

import pytest
from hardware import LARGE_CARD, workload

from gradloom.backends.cuda.edges import dependencies
from gradloom.compiler.pipeline import make_plan


@pytest.mark.parametrize("name", ["cnn", "gpt-10m"])
def test_launches_are_ordered_just_where_one_writes_what_another_uses(name):
    plan = make_plan(workload(name), LARGE_CARD)
    uses = [
        [*zip(launch.slots, plan.kernels[launch.kernel].parameters, strict=True)]
        for launch in plan.launches
    ]
    used = [{slot for slot, _ in own} for own in uses]
    written = [{slot for slot, parameter in own if parameter.is_written} for own in uses]
    pairs = itertools.combinations(range(len(uses)), 2)
    clashes = {(a, b) for a, b in pairs if written[a] & used[b] or used[a] & written[b]}

    edges = dependencies(plan)
    earlier = [set() for _ in uses]
    for a, b in sorted(edges, key=lambda edge: edge[1]):
        earlier[b] |= {a, *earlier[a]}
    assert all(a in earlier[b] for a, b in clashes)
    assert clashes.issuperset(edges)
    assert len(set(edges)) == len(edges)  # the driver refuses an edge that it already has
