"""Times WebGPU dispatches by the GPU's own clock. Timestamps belong to a pass, so each has one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from gradloom.backends.webgpu.reading import WORD

TIMESTAMPS = "timestamp-query"  # the feature that this needs
_MOST_DISPATCHES = 2048  # a query set holds 4,096 timestamps


def time_dispatches(gpu: Any, dispatches: Sequence[Sequence[Any]]) -> list[float]:
    """Run each of a program's dispatches once, and return the seconds that it took."""
    seconds: list[float] = []
    for first in range(0, len(dispatches), _MOST_DISPATCHES):
        submitted = dispatches[first : first + _MOST_DISPATCHES]
        queries = gpu.create_query_set(type="timestamp", count=2 * len(submitted))
        _submit_with_timestamps(gpu, submitted, queries)
        starts, ends = _read_timestamps(gpu, queries).reshape(-1, 2).T
        tick = lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal) / 1e9
        # WebGPU allows a GPU's clock to be reset between two timestamps.
        seconds += (np.maximum(ends - starts, 0) * tick).tolist()
    return seconds


def _submit_with_timestamps(gpu: Any, dispatches: Sequence[Sequence[Any]], queries: Any) -> None:
    encoder = gpu.create_command_encoder()
    for number, (pipeline, bind_group, columns, rows, first) in enumerate(dispatches):
        compute = encoder.begin_compute_pass(
            timestamp_writes={
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * number,
                "end_of_pass_write_index": 2 * number + 1,
            }
        )
        lib.wgpuComputePassEncoderSetPipeline(compute._internal, pipeline)
        lib.wgpuComputePassEncoderSetBindGroup(compute._internal, 0, bind_group, 0, ffi.NULL)
        if first is not None:
            lib.wgpuComputePassEncoderSetImmediates(compute._internal, 0, first, WORD)
        lib.wgpuComputePassEncoderDispatchWorkgroups(compute._internal, columns, rows, 1)
        compute.end()
    gpu.queue.submit([encoder.finish()])
    lib.wgpuDevicePoll(gpu._internal, True, ffi.NULL)


def _read_timestamps(gpu: Any, queries: Any) -> Any:
    usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
    resolved = gpu.create_buffer(size=8 * queries.count, usage=usage)
    encoder = gpu.create_command_encoder()
    encoder.resolve_query_set(queries, 0, queries.count, resolved, 0)
    gpu.queue.submit([encoder.finish()])
    return np.frombuffer(gpu.queue.read_buffer(resolved), np.int64)
