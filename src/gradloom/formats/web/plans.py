"""Compiles a function for any browser's WebGPU, and describes the plan for `module/runtime.js`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import Array, DType, as_dtype
from gradloom.errors import DeviceError, UsageError
from gradloom.formats.tracing import trace
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import ERROR_WORDS, Plan
from gradloom.render import wgsl
from gradloom.schedules.problems import round_up
from gradloom.tensors.tensor import Tensor

# What the WebGPU specification guarantees on every device.
BROWSER = Capabilities(
    has_workgroups=True,
    processors=16,
    threads=64,  # of 256. One example is little work, and small groups compile sooner.
    most_threads=64,
    group_memory=16 * 1024,
    bindings=8,
    binding_bytes=128 * 2**20,
    has_bytes=False,
    loop_turns=65535,  # the browser may sit on lavapipe, which ends a thread's loops there
    is_emulated=True,  # short kernels: a visitor waits while the browser compiles them
    has_fast_maths=True,
)
_WORK_A_SUBMISSION = 2 * 10**9  # short enough for a phone's watchdog
_VECTOR_BYTES = 16


class WebPlan(NamedTuple):
    description: dict[str, Any]
    weights: list[Array]  # the pages that description["weights"] lists, in order


def compile_for_web(function: Callable[..., Tensor], arguments: Sequence[Array]) -> WebPlan:
    """A plan for arguments of these shapes and types. No device compiles or runs it."""
    graph, sources, _, assigned = trace(function, [(x.shape, as_dtype(x.dtype)) for x in arguments])
    if assigned:
        raise UsageError(
            "A web page runs a model that only reads its state, but this one draws random numbers "
            "or assigns to a buffer in eval mode. Do that only `if self.training`."
        )
    result = graph.flat_nodes[graph.outputs[0]]
    if BROWSER.item_size(result.dtype) != 4:
        raise UsageError(
            f"A web page reads results of 32 bits, but the model returns {result.dtype}. End it "
            "with .astype('float32')."
        )
    try:
        plan = make_plan(graph, BROWSER)
    except DeviceError as error:
        raise UsageError(f"The model does not fit WebGPU's guaranteed limits. {error}") from error

    # The plan's slots, in order: the error word, the inputs, the output, the temporaries.
    sizes = [4 * ERROR_WORDS]

    def pages_for(dtype: DType, size: int) -> list[dict[str, int]]:
        first = len(sizes)
        pages = BROWSER.pages(dtype, size)
        sizes.extend(round_up(count * BROWSER.item_size(dtype), 4) for count in pages)
        return [{"buffer": at, "bytes": sizes[at]} for at in range(first, len(sizes))]

    # An argument that the function ignores gets no pages.
    inputs = [{"shape": x.shape, "dtype": str(as_dtype(x.dtype)), "pages": []} for x in arguments]
    weight_pages, weights = [], []
    for source in sources:
        if isinstance(source, int):
            argument = arguments[source]
            inputs[source]["pages"] = pages_for(as_dtype(argument.dtype), argument.size)
        else:
            dtype = source._node.dtype
            weight_pages += pages_for(dtype, source.size)
            weights += _stored_pages(source.numpy(), dtype)
    output_pages = pages_for(*plan.outputs[0])
    description = {
        "inputs": inputs,
        "output": {"shape": result.shape, "dtype": str(result.dtype), "pages": output_pages},
        "weights": weight_pages,
        "buffers": [size + -size % _VECTOR_BYTES for size in (*sizes, *plan.temporaries)],
        **_describe_launches(plan),
    }
    return WebPlan(description, weights)


def _stored_pages(values: Array, dtype: DType) -> list[Array]:
    """Each as 32-bit words, which may hold several narrow elements."""
    held = values if BROWSER.item_size(dtype) == dtype.size else values.astype(np.int32)
    data = np.ascontiguousarray(held).reshape(-1).view(np.uint8)
    words = (np.pad(data, (0, -data.size % 4)) if data.size % 4 else data).view(np.int32)
    page = BROWSER.page_size(dtype) * BROWSER.item_size(dtype) // 4
    return [words[start : start + page] for start in range(0, words.size, page)]


def _describe_launches(plan: Plan) -> dict[str, Any]:
    """A recurrent layer repeats its launches, so each distinct one is listed only once."""
    numbers: dict[tuple[int, tuple[int, ...]], int] = {}
    submissions = [
        [numbers.setdefault((launch.kernel, launch.slots), len(numbers)) for launch in launches]
        for launches in plan.submissions(_WORK_A_SUBMISSION)
    ]
    return {
        "submissions": submissions,
        "dispatches": [{"kernel": kernel, "buffers": slots} for kernel, slots in numbers],
        "kernels": [
            {
                "name": kernel.name,
                "groups": kernel.grid,
                "bindings": [wgsl.binding_type(parameter) for parameter in kernel.parameters],
                "source": wgsl.render(kernel),
            }
            for kernel in plan.kernels
        ],
    }
