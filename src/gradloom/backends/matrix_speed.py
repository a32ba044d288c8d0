"""The part of the self-check that times cooperative matrices against the plain schedule.

Some drivers offer the instructions on cards that have no matrix unit, and emulate them slowly. The
verdict is kept in the cache, so a device is timed once and its results then repeat bit for bit.
"""

import functools
from collections.abc import Callable

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, Executable
from gradloom.backends.tuning import race
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Graph, capture

_ROUNDS = 5  # the first of which warms up
# Of the matrices. Larger ones would take more memory than a small model's whole step.
_SIDES = {"discrete": 2048, "integrated": 1536}
_FASTER, _SLOWER = b"faster", b"slower"


def are_matrices_faster(
    device: Device, operands: DType, prepare: Callable[[Graph, bool], Executable]
) -> bool:
    """`prepare(graph, with_matrices)` compiles a graph for the device either way."""
    info = device.info
    if info.kind == "software":  # whose compiler alone takes longer than they could save
        return False
    key = digest("speed", info.description, info.driver, operands.name)
    if (verdict := read_entry("checks", key)) is None:
        plain, matrices = _seconds(device, operands, prepare)
        verdict = _FASTER if matrices < plain else _SLOWER
        write_entry("checks", key, verdict)
    return verdict == _FASTER


def _seconds(
    device: Device, operands: DType, prepare: Callable[[Graph, bool], Executable]
) -> list[float]:
    """For one square product, large enough to hide the cost of a launch: (plain, matrices)."""
    side = _SIDES[device.info.kind]
    x = build.leaf((side, side), operands)
    graph, _ = capture([build.matmul(x, build.transpose_matrices(x)).with_dtype(operands)])
    values = np.random.default_rng(0).standard_normal(x.shape, np.float32).astype(operands.numpy)
    inputs = [device.upload(values)]
    executables = [prepare(graph, with_matrices) for with_matrices in (False, True)]
    return race(
        [functools.partial(x.run, inputs) for x in executables], device.synchronize, _ROUNDS
    )
