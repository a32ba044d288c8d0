"""The part of the self-check that times cooperative matrices against the plain schedule.

Some drivers offer the instructions on cards that have no matrix unit, and emulate them slowly. The
two ways give different bits, so a new timing must come to the same verdict. The line is therefore
drawn well above a tie: emulation runs on the plain schedule's own units and gains little or
nothing, while matrix units are at least twice as fast. The cache and checkpoints keep the verdict.
"""

import functools
from collections.abc import Callable

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, DeviceInfo, Executable
from gradloom.backends.timing import STEADY_SECONDS, race
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Graph, capture

_ROUNDS = 5  # the first of which warms up
# Of the matrices. Larger ones would take more memory than a small model's whole step.
_SIDES = {"discrete": 2048, "integrated": 1536}
_FASTER, _SLOWER = b"faster", b"slower"
_LEAST_GAIN = 1.5
_CLEAR_GAIN = 3  # which single calls are enough to show


def choice_name(info: DeviceInfo, operands: DType) -> str:
    return digest("matrices gain", info.description, info.driver, operands.name)


def are_matrices_faster(
    device: Device, operands: DType, prepare: Callable[[Graph, bool], Executable]
) -> bool:
    """`prepare(graph, with_matrices)` compiles a graph for the device either way."""
    info = device.info
    if info.kind == "software":  # whose compiler alone takes longer than they could save
        return False
    key = choice_name(info, operands)
    if (verdict := read_entry("checks", key)) is None:
        verdict = _FASTER if _gain(device, operands, prepare) >= _LEAST_GAIN else _SLOWER
        write_entry("checks", key, verdict)
    return verdict == _FASTER


def _gain(device: Device, operands: DType, prepare: Callable[[Graph, bool], Executable]) -> float:
    """How many times as fast the matrices are at one square product."""
    side = _SIDES[device.info.kind]
    x = build.leaf((side, side), operands)
    graph, _ = capture([build.matmul(x, build.transpose_matrices(x)).with_dtype(operands)])
    values = np.random.default_rng(0).standard_normal(x.shape, np.float32).astype(operands.numpy)
    inputs = [device.upload(values)]
    runs = [functools.partial(prepare(graph, used).run, inputs) for used in (False, True)]
    plain, matrices = race(runs, device.synchronize, _ROUNDS)
    if plain < _CLEAR_GAIN * matrices:
        # Waiting, and other programs on the card, add as much to either call and so hide a gain.
        plain, matrices = race(runs, device.synchronize, _ROUNDS, STEADY_SECONDS)
    return plain / matrices
