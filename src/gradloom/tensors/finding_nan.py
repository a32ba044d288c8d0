"""The debug mode GRADLOOM_FIND_NAN: every result is read back and looked at as it is made."""

import traceback
from collections.abc import Sequence

import numpy as np

from gradloom.backends.device import Storage
from gradloom.dtypes import FLOATS, Array, is_float
from gradloom.errors import GradloomError
from gradloom.graph import build
from gradloom.graph.node import Graph
from gradloom.graph.ops import Op

# A call into these packages from anywhere else is one operation, as a user sees it.
_OPERATIONS = ("gradloom.tensors.", "gradloom.nn.functional.", "gradloom.optim.")
# Those of `fused`, `numpy_keywords` and `in_float32` go by the name of the function that they wrap.
_WRAPPERS = ("run_fused", "run_checked", "run_widened")


def check_results(
    graph: Graph, inputs: Sequence[Storage], results: Sequence[Storage], name: str | None
) -> None:
    """An infinity that was given or spelt out, as in a mask, is taken to be meant."""
    made = _read(results)
    if all(np.isfinite(values).all() for values in made):
        return
    given = [*_read(inputs), *_constants(graph)]
    if any(np.isnan(values).any() for values in given):
        found = "was given NaN. Check the data and the initial weights"
    elif any(np.isnan(values).any() for values in made):
        found = f"made NaN from {_extent(given)}"
    elif all(np.isfinite(values).all() for values in given):
        found = f"made an infinity from {_extent(given)}"
    else:
        return
    raise GradloomError(f"GRADLOOM_FIND_NAN: {name or running_operation()}, {found}.")


def _read(storages: Sequence[Storage]) -> list[Array]:
    arrays = (storage.device.download(storage) for storage in storages)
    return [x.astype(np.float32, copy=False) for x in arrays if is_float(x.dtype) and x.size]


def _constants(graph: Graph) -> list[Array]:
    """Those that are not finite."""
    flat_nodes = (node for node in graph.flat_nodes if node.dtype in FLOATS)
    encoded = (
        (node.attribute if node.op is Op.CONSTANT else node.attribute[1], node.dtype)
        for node in flat_nodes
        if node.op in (Op.CONSTANT, Op.PAD)
    )
    values = (np.array([build.decode(data, dtype)]) for data, dtype in encoded)
    bodies = (node.attribute.body for node in graph.flat_nodes if node.op is Op.SCAN)
    in_bodies = [value for body in bodies for value in _constants(body)]
    return [value for value in values if not np.isfinite(value).all()] + in_bodies


def _extent(arrays: Sequence[Array]) -> str:
    if not arrays:
        return "constants"
    lowest, highest = min(x.min() for x in arrays), max(x.max() for x in arrays)
    return f"values between {lowest:.4g} and {highest:.4g}"


def running_operation() -> str:
    """The name of the operation that is running, and the line that called it."""
    operation = "an operation"
    for frame, line in traceback.walk_stack(None):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if not module.startswith(_OPERATIONS):
            return f"{operation}, called at {code.co_filename}:{line} in {code.co_qualname}"
        function = frame.f_locals.get("function") if code.co_name in _WRAPPERS else None
        operation = getattr(function, "__name__", code.co_name)
    return operation
