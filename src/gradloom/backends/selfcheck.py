"""A short comparison of a GPU with NumPy, so that nobody trains on a driver that miscompiles."""

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, DeviceInfo
from gradloom.backends.reference import HOST
from gradloom.dtypes import Array, DType, Precision
from gradloom.errors import DeviceError
from gradloom.graph import build
from gradloom.graph.attention import attention
from gradloom.graph.attributes import Attending
from gradloom.graph.node import Graph, capture
from gradloom.graph.ops import Op

_VERSION = "2"  # of the check: raise it to have every device checked again
_PASSED = b"passed"
# The largest error that passes, as a share of the largest element of each result.
_TOLERANCES = {"f32": 1e-4, "bf16": 2e-2, "f16": 4e-3}

_collected: list[str] | None = None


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


def _extremes_problem() -> tuple[Graph, list[Array]]:
    """Large and infinite values whose results are finite, which fast maths is apt to spoil."""
    sizes = np.array([0, 1, 10.5, 45, 88, 89, 104, 1e10, 1e30, 3e38, np.inf], np.float32)
    values = np.concatenate([-sizes, sizes, [np.nan, 2]]).astype(np.float32)
    x = build.leaf(values.shape, DType.FLOAT32)
    zero, one = (build.constant(number, x.shape, x.dtype) for number in (0, 1))
    is_nan = build.apply(Op.IS_NAN, x)
    number = build.apply(Op.WHERE, is_nan, zero, x)
    results = [
        build.cast(is_nan, DType.FLOAT32),
        build.apply(Op.DIVIDE, one, build.apply(Op.ADD, one, build.apply(Op.EXP, number))),
        build.apply(Op.TANH, number),
        build.apply(Op.ERF, number),
        build.apply(Op.MINIMUM, build.apply(Op.SQRT, build.apply(Op.ABS, number)), one),
    ]
    return capture([build.concatenate(results, 0)])[0], [values]


def _tensor_core_problem(info: DeviceInfo) -> tuple[Graph, list[Array]]:
    """Products in both layouts, large enough for a real card's large tiles, and an attention."""
    rows = 72 if info.kind == "software" else 1536
    a, b = (build.leaf((rows, 264), DType.FLOAT32) for _ in range(2))
    heads = [build.leaf((1, 2, 136, 64), DType.FLOAT32) for _ in range(3)]
    bias, keep = (build.constant(n, (1, 2, 136, 136), DType.FLOAT32) for n in (0, 1))
    products = build.matmul(a, build.transpose_matrices(b))
    graph, inputs = capture(
        [
            build.matmul(build.transpose_matrices(products), a),
            attention(Op.ATTENTION, [*heads, bias, keep], Attending(0.125, is_causal=True)),
        ]
    )
    generator = np.random.default_rng(0)
    return graph, [generator.standard_normal(node.shape, np.float32) for node in inputs]


def _largest_error(
    device: Device, precision: Precision, graph: Graph, arrays: list[Array]
) -> float:
    def results(where: Device) -> list[Array]:
        executable = where.prepare(graph, replayed=True, precision=precision)
        return [where.download(x) for x in executable.run([where.upload(x) for x in arrays])]

    pairs = zip(results(device), results(HOST), strict=True)
    return float(np.max([np.abs(got - right).max() / np.abs(right).max() for got, right in pairs]))


def _key(info: DeviceInfo, precision: Precision = "f32") -> str:
    return digest(_VERSION, info.name.partition(":")[0], info.description, info.driver, precision)


def has_passed(info: DeviceInfo, precision: Precision = "f32") -> bool:
    return read_entry("checks", _key(info, precision)) == _PASSED


def remembered_fault(info: DeviceInfo) -> str | None:
    verdict = read_entry("checks", _key(info))
    return None if verdict in (None, _PASSED) else verdict.decode()


def collect_faults() -> list[str]:
    """From now on, a check that fails adds its message to this list instead of raising it."""
    global _collected
    _collected = []
    return _collected


def check_once(device: Device, precision: Precision = "f32") -> None:
    """Raise if the device gives wrong numbers. A device that has passed is not checked again."""
    info = device.info
    if has_passed(info, precision):
        return
    problems = (
        [_problem(), _extremes_problem()] if precision == "f32" else [_tensor_core_problem(info)]
    )
    # np.max keeps a NaN, which then fails the comparison.
    error = np.max([_largest_error(device, precision, *problem) for problem in problems])
    if error <= _TOLERANCES[precision]:
        write_entry("checks", _key(info, precision), _PASSED)
        return
    refused, other = (info.name, "another device") if precision == "f32" else (precision, "f32")
    fault = (
        f"{info.description} with the driver {info.driver} gave wrong numbers in a check against "
        f"NumPy (relative error {error:.1e}), so {refused} is not used. Update the driver, or "
        f"choose {other}."
    )
    write_entry("checks", _key(info, precision), fault.encode())
    if _collected is None:
        raise DeviceError(fault)
    _collected.append(fault)
