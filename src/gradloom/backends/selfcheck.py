"""A short comparison of a GPU with NumPy, so that nobody trains on a driver that miscompiles."""

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, DeviceInfo
from gradloom.backends.reference import HOST
from gradloom.dtypes import Array, DType
from gradloom.errors import DeviceError
from gradloom.graph import build
from gradloom.graph.node import Graph, capture
from gradloom.graph.ops import Op

_VERSION = "1"  # of the check: raise it to have every device checked again
_PASSED = b"passed"
_TOLERANCE = 1e-4


def _problem() -> tuple[Graph, list[Array]]:
    """Shared memory and barriers, edges, reductions both ways, bit operations and a gather."""
    generator = np.random.default_rng(0)
    values = {
        (a := build.leaf((37, 70), DType.FLOAT32)): generator.normal(0, 0.3, a.shape),
        (b := build.leaf((70, 132), DType.FLOAT32)): generator.normal(0, 0.3, b.shape),
        (rows := build.leaf((37,), DType.INT32)): generator.permutation(37),
        (key := build.leaf((2,), DType.INT32)): np.array([12345, -678]),
    }
    product = build.apply(Op.EXP, build.matmul(a, b))
    mixed = build.apply(Op.ADD, build.gather(product, rows), build.random(key, product.shape))
    graph, inputs = capture([build.reduce(Op.SUM, mixed, [1]), build.reduce(Op.MAX, product, [0])])
    return graph, [values[node].astype(node.dtype.numpy) for node in inputs]


def _results(device: Device) -> Array:
    graph, arrays = _problem()
    outputs = device.prepare(graph, replayed=True).run([device.upload(x) for x in arrays])
    return np.concatenate([device.download(output) for output in outputs])


def _key(info: DeviceInfo) -> str:
    return digest(_VERSION, info.name.partition(":")[0], info.description, info.driver)


def has_passed(info: DeviceInfo) -> bool:
    return read_entry("checks", _key(info)) == _PASSED


def remembered_fault(info: DeviceInfo) -> str | None:
    verdict = read_entry("checks", _key(info))
    return None if verdict in (None, _PASSED) else verdict.decode()


def check_once(device: Device) -> None:
    """Raise if the device gives wrong numbers. A device that has passed is not checked again."""
    info = device.info
    if has_passed(info):
        return
    expected = _results(HOST)
    error = float(np.max(np.abs(_results(device) - expected) / np.abs(expected)))
    if error <= _TOLERANCE:
        write_entry("checks", _key(info), _PASSED)
        return
    fault = (
        f"{info.description} with the driver {info.driver} gave wrong numbers in a check against "
        f"NumPy (relative error {error:.1e}), so {info.name} is not used. Update the driver, or "
        "choose another device."
    )
    write_entry("checks", _key(info), fault.encode())
    raise DeviceError(fault)
