"""The cpu device's memory and threads."""

import mmap
import time
from unittest import mock

import hardware
import numpy as np
import psutil
import pytest
from oracle import normal

import gradloom as gl
from gradloom.backends import children, optimiser
from gradloom.backends.cpu.jit import this_processor
from gradloom.backends.cpu.memory import Arena
from gradloom.backends.cpu.workers import task_table


def test_memory_is_aligned_and_keeps_its_bytes_when_a_neighbour_goes():
    arena = Arena()
    sizes = [256, 70_001, 2**16, 3_000_000, 9 * 2**20, *[2**23 - 100] * 4, 2**16 + 4]
    taken = [arena.take(size) for size in sizes]
    for number, memory in enumerate(taken):
        assert memory.address == memory.bytes.ctypes.data and memory.address % 64 == 0
        memory.bytes[:] = number + 1
    for memory in taken[::2]:
        memory.give_back()
    for number in range(1, len(sizes), 2):
        assert np.array_equal(taken[number].bytes, np.full(sizes[number], number + 1, np.uint8))


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has chunks")
def test_a_small_tensor_does_not_keep_its_chunk_resident():
    arena = Arena()
    kept, *large = (arena.take(size) for size in [2**16, 2**23, 2**23, 2**23])
    for memory in [kept, *large]:
        assert memory.chunk is kept.chunk
        memory.bytes[:] = 1
    before = psutil.Process().memory_info().rss
    for memory in large:
        memory.give_back()
    assert before - psutil.Process().memory_info().rss > 2 * 2**23


def test_a_share_has_its_part_of_each_launch_in_a_stage():
    launches = np.array([(10, 0, 4, 1), (11, 0, 2, 1), (12, 0, 1, 2)])
    kernels, _, groups, stage_ends = task_table(launches, threads=2).T.tolist()
    assert (kernels, groups) == ([10, 10, 11, 10, 10, 11, 12], [0, 1, 0, 2, 3, 1, 0])
    assert stage_ends == [6] * 6 + [7]


def test_many_short_stages_on_more_threads_than_cores():
    """A task that was lost, run twice or run early would change the bits."""

    def chain(x, weight):
        for _ in range(20):
            x = gl.tanh(x @ weight) + x.mean(0)
        return x

    arrays, results = (normal(200, 96), normal(96, 96) / 8), []
    for threads in (1, 7):
        with hardware.using(hardware.cpu(threads)):
            compiled = gl.compile(chain)
            results += [compiled(*arrays).numpy() for _ in range(50)]
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("child_works", [True, False])
def test_children_compile_to_the_same_code_or_leave_it_to_us(monkeypatch, child_works):
    machine = this_processor().machine()
    sources = [f"define i32 @answer() {{ ret i32 {number} }}" for number in range(100, 112)]
    expected = {x: optimiser.machine_code(x, machine) for x in sources}
    assert len(set(expected.values())) == len(sources)
    monkeypatch.setattr(children, "_START", len(sources[0]))
    if not child_works:
        monkeypatch.setattr(optimiser, "__file__", "absent.py")

    def slowly(source, _):
        time.sleep(0.05)  # so that a child gets its turn
        return expected[source]

    with mock.patch.object(optimiser, "machine_code", side_effect=slowly) as here:
        assert children.compile_all(sources, machine, 3) == expected
    assert (here.call_count < len(sources)) == child_works
