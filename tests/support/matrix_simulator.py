"""The simulator with cooperative matrices, in any shape and for subgroups of any size.

Each subgroup runs by itself until it meets a barrier, so one that is missing between subgroups
gives wrong numbers. Within a subgroup, threads and matrix instructions must have a barrier between
their accesses to a word of shared memory, unless both only read it.
"""

import numpy as np
from simulator import Simulator, Team

from gradloom.dtypes import HALVES, DType
from gradloom.kernel.capabilities import Capabilities, MatrixInterface, MatrixShape
from gradloom.kernel.language import (
    Assign,
    Definition,
    MatrixStore,
    Space,
    Store,
    SubgroupBarrier,
    Type,
)
from gradloom.kernel.language import Instruction as Do

MATRICES = (Type.MATRIX_A, Type.MATRIX_B, Type.ACCUMULATOR)


class Subgroup(Team):
    """The value of a fragment is the whole matrix, since no thread has a known part of it."""

    def __init__(self, routine, group, threads):
        super().__init__(routine, group, threads)
        self.shape = routine.matrix_shape
        self.accesses = {}  # since the last barrier: the words, by (is matrix, is written)

    def access(self, words, *, is_matrix, is_written):
        if not self.accesses:
            flags = (False, True)
            size = len(self.shared) // 4
            self.accesses = {(x, y): np.zeros(size, bool) for x in flags for y in flags}
        for was_written in {True, not is_written}:
            assert not self.accesses[not is_matrix, was_written][words].any(), "a missing barrier"
        self.accesses[is_matrix, is_written][words] = True

    def meet(self, active):
        self.accesses = {}
        return super().meet(active)

    def extent(self, type):
        _, m, n, k, _ = self.shape
        return {Type.MATRIX_A: (m, k), Type.MATRIX_B: (k, n), Type.ACCUMULATOR: (m, n)}[type]

    def matrix_elements(self, address, type, *, is_written):
        dtype = np.dtype(np.float32) if type is Type.ACCUMULATOR else self.shape.operands.numpy
        (first,), per_word = set(self.element(address.corner)), 4 // dtype.itemsize
        assert first >= 0 and first % 4 == address.stride % 4 == 0
        row, column = np.indices(self.extent(type))
        line, along = (column, row) if address.is_column_major else (row, column)
        places = (first + line * address.stride) * per_word + along
        self.access(places // per_word, is_matrix=True, is_written=is_written)
        return self.memories[address.corner.buffer].view(dtype), places

    def fragment(self, value):
        operands = [self.values[x] for x in value.operands]
        match value.instruction, *operands:
            case (Do.READ,):
                return self.values[value.attribute]
            case (Do.MATRIX_FILL,):
                return np.full(self.extent(value.type), value.attribute, np.float32)
            case (Do.MATRIX_LOAD,):
                memory, places = self.matrix_elements(value.attribute, value.type, is_written=False)
                return memory[places].astype(np.float32)
            case Do.MATRIX_MULTIPLY_ADD, a, b, accumulator:
                return a @ b + accumulator
            case Do.MATRIX_SCALE, accumulator, factors:
                return accumulator * factors
        raise AssertionError(f"{value.instruction} makes no fragment")

    def run(self, statements, active):
        for statement in statements:
            match statement:
                case Definition(type=type) if type in MATRICES:
                    self.values[statement] = self.fragment(statement)
                case Assign(register, value) if value.type in MATRICES:
                    self.values[register] = self.values[value]
                case MatrixStore(address, value):
                    memory, places = self.matrix_elements(address, value.type, is_written=True)
                    memory[places] = self.values[value]
                case SubgroupBarrier():
                    self.accesses = {}
                case _:
                    self.note_threads_access(statement, active)
                    yield from super().run([statement], active)
                    continue
            assert active.all(), "an instruction that only some threads of a subgroup reach"

    def note_threads_access(self, statement, active):
        match statement:
            case Store(address, value) | (Definition(Do.LOAD, attribute=address) as value):
                if address.buffer.space is Space.GROUP:
                    _, words = self.elements(address, value, active)
                    self.access(words, is_matrix=False, is_written=isinstance(statement, Store))

    def compute(self, value, active):
        if value.instruction is not Do.PACK_HALVES:
            return super().compute(value, active)
        pairs = np.stack([self.get(x) for x in value.operands], -1)
        return pairs.astype(value.attribute.numpy).view(np.int32)[..., 0]


def with_matrices(shape, subgroup, **limits):
    """The capabilities of a small card whose instruction has this (m, n, k)."""
    usual = {"processors": 2, "most_threads": 1024, "group_memory": 32 * 1024}
    return Capabilities(
        has_workgroups=True,
        subgroup=subgroup,
        thread_registers=256 if subgroup >= 32 else 128,  # the narrow subgroups are Intel's
        converts=frozenset({DType.FLOAT16}),
        has_approximate_maths=True,
        matrices=tuple(MatrixShape(MatrixInterface.COOPERATIVE, *shape, x) for x in HALVES),
        **usual | limits,
    )


class MatrixSimulator(Simulator):
    def __init__(self, shape, subgroup, *, checks=False, **limits):
        super().__init__(has_warpgroups=False)
        self.capabilities = with_matrices(shape, subgroup, **limits)
        if not checks:  # tests cover more than the self-check, which takes seconds to simulate
            self._trusted_operands.update(HALVES)

    def teams_of(self, routine, group):
        if routine.matrix_shape is None:
            return super().teams_of(routine, group)
        size = self.capabilities.subgroup
        assert 4 * sum(x.size for x in routine.arrays) <= self.capabilities.group_memory
        firsts = range(0, routine.threads, size)
        return [Subgroup(routine, group, range(first, first + size)) for first in firsts]
