"""Reads buffers back, and notices work that the GPU has dropped.

When Metal ends a command buffer, as its watchdog does, wgpu goes on as if it had run to its end
(wgpu's issue 9545). So there the last dispatch of each submission adds one to a count on the GPU.
That count comes back with every read, and must have kept up with the host's.
"""

from typing import Any

import wgpu

WORD = 4  # bytes. WebGPU copies whole words only.
_COUNTING_SHADER = """
@group(0) @binding(0) var<storage, read_write> count: u32;
@compute @workgroup_size(1)
fn main() { count += 1u; }
"""


class SubmissionCounter:
    def __init__(self, gpu: Any) -> None:
        # It starts at 1, because a read that is itself dropped gives zeros.
        self.expected = 1
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        self.buffer = gpu.create_buffer_with_data(data=(1).to_bytes(WORD, "little"), usage=usage)
        stage = {"module": gpu.create_shader_module(code=_COUNTING_SHADER), "entry_point": "main"}
        self._pipeline = gpu.create_compute_pipeline(layout="auto", compute=stage)
        self._bind_group = gpu.create_bind_group(
            layout=self._pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": {"buffer": self.buffer}}],
        )
        self.dispatch = [self._pipeline._internal, self._bind_group._internal, 1, 1, None]

    def check(self, count: int) -> None:
        """The device's count may be ahead, if Ctrl-C came between a submission and the host's."""
        if count < self.expected:
            raise wgpu.GPUError("nothing, but the GPU dropped work that it had been given")
        self.expected = count


def read_words(
    gpu: Any, buffer: Any, start: int, size: int, counter: SubmissionCounter | None
) -> memoryview:
    """`size` bytes of the buffer, after all earlier work."""
    usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
    staging = gpu.create_buffer(size=size + WORD, usage=usage)
    encoder = gpu.create_command_encoder()
    encoder.copy_buffer_to_buffer(buffer, start, staging, 0, size)
    if counter:
        encoder.copy_buffer_to_buffer(counter.buffer, 0, staging, size, WORD)
    gpu.queue.submit([encoder.finish()])
    try:
        staging.map_sync("READ_NOSYNC")  # plain "READ" would submit once more
    except RuntimeError as error:
        raise wgpu.GPUError(str(error)) from error
    data: memoryview = staging.read_mapped()
    staging.destroy()
    if counter:
        counter.check(int.from_bytes(data[size:], "little"))
    return data[:size]
