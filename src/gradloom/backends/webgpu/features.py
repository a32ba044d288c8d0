"""Tries WebGPU's optional features with small shaders, since their names promise too little.

`shader-f16` does not say how a conversion rounds, and `subgroup` says neither how large a subgroup
is nor which threads are in it.
"""

from typing import Any

import numpy as np
import wgpu

from gradloom.backends import vendors
from gradloom.dtypes import Array
from gradloom.render.wgsl import ROUND_TO_FLOAT16

FLOAT16, SUBGROUPS = "shader-f16", "subgroup"
_THREADS = 64

_SUBGROUP_SHADER = f"""
@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size({_THREADS})
fn main(@builtin(local_invocation_index) own: u32, @builtin(subgroup_size) size: u32) {{
    data[own] = subgroupShuffleXor(own, min(size, 32u) - 1u) ^ own;
}}
"""
_FLOAT16_SHADER = f"""
enable f16;
@group(0) @binding(0) var<storage, read_write> data: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> halves: array<vec4<f16>>;
@compute @workgroup_size({_THREADS})
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) own: u32) {{
    let opaque_zero = place.z;
    let x = data[own];
    data[own] = vec4({", ".join(ROUND_TO_FLOAT16.format(f"x[{n}]") for n in range(4))});
    data[own + {_THREADS}u] = vec4<f32>(halves[own]);
    halves[own] = vec4<f16>(x);
}}
"""


def _run(gpu: Any, source: str, *arrays: Array) -> list[Array]:
    """What one group leaves in buffers that start with these arrays."""
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
    buffers = [gpu.create_buffer_with_data(data=x, usage=usage) for x in arrays]
    stage = {"module": gpu.create_shader_module(code=source), "entry_point": "main"}
    pipeline = gpu.create_compute_pipeline(layout="auto", compute=stage)
    entries = [{"binding": n, "resource": {"buffer": x}} for n, x in enumerate(buffers)]
    bound = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, bound)
    compute.dispatch_workgroups(1)
    compute.end()
    gpu.queue.submit([encoder.finish()])
    pairs = zip(buffers, arrays, strict=True)
    return [np.frombuffer(gpu.queue.read_buffer(buffer), x.dtype) for buffer, x in pairs]


def subgroup_size(gpu: Any) -> int:
    """How many threads with consecutive numbers can exchange registers in every kernel."""
    if SUBGROUPS not in gpu.features:
        return 1
    try:
        (distances,) = _run(gpu, _SUBGROUP_SHADER, np.zeros(_THREADS, np.uint32))
    except wgpu.GPUError:
        return 1
    size = int(distances[0]) + 1
    if size.bit_count() != 1 or (distances != size - 1).any():
        return 1
    # Intel's compiler picks 8, 16 or 32 threads for each shader anew.
    info = gpu.adapter.info
    is_intel = vendors.vendor_of(info["vendor_id"], info["device"]) == vendors.INTEL
    return min(size, 8 if is_intel else 32)


def converts_float16(gpu: Any) -> bool:
    """Whether conversions round to even, and keep subnormal numbers, infinities and NaN."""
    if FLOAT16 not in gpu.features:
        return False
    ties = 1 + np.arange(16) * 2.0**-12
    sizes = [*ties, *np.arange(1, 10) * 2.0**-26, 3e-5, 65504, 65519, 65520, 1e9, np.inf, np.nan]
    values = np.resize(np.array([*sizes, *np.negative(sizes)], np.float32), 4 * _THREADS)
    with np.errstate(over="ignore"):
        nearest = values.astype(np.float16)
    try:
        floats, halves = _run(gpu, _FLOAT16_SHADER, np.tile(values, 2), nearest)
    except wgpu.GPUError:
        return False
    return all(np.array_equal(x, nearest, equal_nan=True) for x in (*np.split(floats, 2), halves))
