"""Times an integrated GPU against the processor beside it, which is often the faster of the two.

The times are kept in the cache, so automatic choice does not change with the machine's load.
"""

import json

import numpy as np

from gradloom import settings
from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, DeviceInfo
from gradloom.backends.host import usable_cores
from gradloom.backends.opening import open_device
from gradloom.backends.timing import STEADY_SECONDS, race
from gradloom.dtypes import DType
from gradloom.errors import DeviceError
from gradloom.graph import build
from gradloom.graph.node import capture
from gradloom.graph.ops import Op

_ROUNDS = 4
_ROWS, _WIDTH = 2048, 512  # enough to fill an integrated GPU


def layer_seconds(device: Device) -> float:
    """The time of a dense layer and its two gradients, in float32."""
    x, weight = (build.leaf((rows, _WIDTH), DType.FLOAT32) for rows in (_ROWS, _WIDTH))
    hidden = build.apply(Op.TANH, build.matmul(x, build.transpose_matrices(weight)))
    gradients = [build.matmul(hidden, weight), build.matmul(build.transpose_matrices(hidden), x)]
    graph, leaves = capture(gradients)
    generator = np.random.default_rng(0)
    inputs = [device.upload(generator.standard_normal(x.shape, np.float32) / 8) for x in leaves]
    executable = device.prepare(graph, replayed=True)
    return race([lambda: executable.run(inputs)], device.synchronize, _ROUNDS, STEADY_SECONDS)[0]


def _key(gpu: DeviceInfo) -> str:
    threads = settings.thread_count(), usable_cores(), settings.launch().local_size
    return digest(
        "against cpu", gpu.name.partition(":")[0], gpu.description, gpu.driver, f"{threads}"
    )


def time_against_cpu_once(gpu: Device) -> None:
    if gpu.info.kind != "integrated" or read_entry("checks", _key(gpu.info)) is not None:
        return
    try:
        processor = open_device("cpu")
    except DeviceError:
        return  # so the GPU is the only choice
    seconds = [layer_seconds(gpu), layer_seconds(processor)]
    write_entry("checks", _key(gpu.info), json.dumps(seconds).encode())


def why_slower_than_cpu(gpu: DeviceInfo) -> str | None:
    """None if the GPU was the faster, or has not been timed."""
    if (entry := read_entry("checks", _key(gpu))) is None:
        return None
    own, of_cpu = json.loads(entry)
    if own <= of_cpu:
        return None
    return (
        f"It is slower than cpu: a layer and its gradients took {own * 1e3:.1f} ms against "
        f"{of_cpu * 1e3:.1f}. Name it with --device or GRADLOOM_DEVICE to use it anyway."
    )
