"""Memories that wrap another, such as a tensor inside a larger one. Kernels use them all alike."""

from collections.abc import Hashable
from typing import NamedTuple

from gradloom.compiler.lowering.paging import ERROR_MEMORY, Memory
from gradloom.dtypes import DType, Shape
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, flatten, unflatten
from gradloom.kernel.language import Buffer, TensorMap
from gradloom.kernel.plan import ERROR_WORDS
from gradloom.kernel.values import Value


class RowOfMemory(Memory):
    """A tensor that is one of the `rows` of a larger one, as a loop's items and outputs are."""

    def __init__(
        self, builder: Builder, name: Hashable, dtype: DType, size: int, rows: int, row: Index
    ) -> None:
        super().__init__(builder, name, dtype, size)
        self._all_rows, self._start = Memory(builder, name, dtype, rows * size), row * size

    def load(self, index: Index) -> Value:
        return self._all_rows.load(self._start + index)

    def store(self, index: Index, value: Value) -> None:
        self._all_rows.store(self._start + index, value)


class Slice(NamedTuple):
    """Runs of `run` elements, `stride` apart, the first of which starts at `offset`.

    With `axes`, they hold a tensor of `shape` as it is when transposed to those.
    """

    offset: int
    run: int
    stride: int
    shape: Shape = ()
    axes: tuple[int, ...] = ()

    def span(self, size: int) -> int:
        """The elements that so many take up, with their gaps."""
        return size // self.run * self.stride


class SliceOfMemory(Memory):
    """A tensor with gaps between its runs: one part of a concatenation, or one with row padding."""

    def __init__(self, larger: Memory, own: Slice) -> None:
        super().__init__(larger._builder, larger.name, larger.dtype, 0)
        self._larger, self.slice = larger, own

    def _in_larger(self, index: Index) -> Index:
        offset, run, stride, shape, axes = self.slice
        if axes:
            at = unflatten(index, shape)
            index = flatten([at[n] for n in axes], [shape[n] for n in axes])
        number, place = divmod(index, run)
        return number * stride + place + offset

    def place_of(self, index: Index) -> Index:
        return self._larger.place_of(self._in_larger(index))

    def words(self) -> Memory:
        return self._larger.words()

    def whole(self, tensor_map: TensorMap | None = None) -> Buffer:
        return self._larger.whole(tensor_map)

    def load(self, index: Index) -> Value:
        return self._larger.load(self._in_larger(index))

    def store(self, index: Index, value: Value) -> None:
        self._larger.store(self._in_larger(index), value)


class GuardedState(Memory):
    """State, such as a weight, that keeps its old value while the error word reports a fault.

    Each store selects between the old value and the new. A branch around the stores would keep a
    GPU's compiler from overlapping their loads.
    """

    def __init__(self, state: Memory) -> None:
        super().__init__(state._builder, state.name, state.dtype, 0)
        self._state = state
        self._errors = Memory(self._builder, ERROR_MEMORY, DType.INT32, ERROR_WORDS)

    def load(self, index: Index) -> Value:
        return self._state.load(index)

    def store(self, index: Index, value: Value) -> None:
        is_sound = self._errors.load_once(ZERO).equals(0)
        self._state.store(index, is_sound.select(value, self._state.load_once(index)))
