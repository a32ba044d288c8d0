"""Paging: works within a device's limits on the size and the number of bound buffers.

A tensor larger than a binding is stored in *pages*. An access that may reach several pages tests
which one it is in. If a kernel would then bind too many, its groups are divided among several
launches: fewer groups have tighter index bounds, which rule most pages out. No schedule knows of
any of this.
"""

from collections.abc import Callable, Hashable

from gradloom.dtypes import INT32_MAX, DType
from gradloom.errors import DeviceError
from gradloom.kernel.builder import Builder, within
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.conversions import rounded
from gradloom.kernel.index import Index
from gradloom.kernel.language import REGISTER_TYPES, Buffer, Routine, TensorMap
from gradloom.kernel.values import Value

ERROR_MEMORY = "errors"  # the name of the error word, in which kernels report a bad index


class Memory:
    """A tensor as a kernel reads and writes it. Its arguments are tagged (name, page)."""

    def __init__(self, builder: Builder, name: Hashable, dtype: DType, size: int) -> None:
        if size > INT32_MAX and builder.capabilities.has_workgroups:  # a GPU's indices have 32 bits
            raise DeviceError(
                f"The kernel {builder.routine.name} needs a temporary of {size:,} elements, but a "
                f"GPU addresses at most {INT32_MAX:,}. Use a smaller batch."
            )
        self._builder, self.name, self.dtype = builder, name, dtype
        self._pages = builder.capabilities.pages(dtype, size)
        self._page_size = builder.capabilities.page_size(dtype)

    def _reached(self, index: Index) -> range:
        last = len(self._pages) - 1
        first, final = (min(max(at // self._page_size, 0), last) for at in (index.low, index.high))
        return range(first, final + 1)

    def _page(self, number: int, index: Index) -> tuple[Buffer, Index]:
        buffer = self._builder.argument(self.dtype, self._pages[number], (self.name, number))
        return buffer, index - number * self._page_size

    def as_stored(self, value: Value) -> Value:
        """What loading it again would give. Every reader of a tensor must see the same numbers."""
        return rounded(value, self.dtype)

    def whole(self, tensor_map: TensorMap | None = None) -> Buffer:
        """The buffer of a tensor that has only one page."""
        (size,) = self._pages
        return self._builder.argument(self.dtype, size, (self.name, 0), tensor_map)

    @property
    def is_one_buffer(self) -> bool:
        """Whether the tensor fills one buffer, with no pages, padding or other rows."""
        return type(self) is Memory and len(self._pages) == 1

    def words(self) -> "Memory":
        """The whole buffer of a 16-bit tensor as int32, for moving its elements unconverted."""
        return Memory(self._builder, self.name, DType.INT32, sum(self._pages) // 2)

    def place_of(self, index: Index) -> Index:
        """Where an element is in the whole buffer."""
        return index

    def _may_straddle(self, index: Index) -> bool:
        is_aligned = index.is_contiguous and index.at_lane(0).is_multiple_of(index.lanes)
        return index.lanes > 1 and not (is_aligned and self._page_size % index.lanes == 0)

    def _is_in(self, number: int, index: Index) -> Value:
        place = index.at_lane(0) - number * self._page_size
        return self._builder.holds(*within(place, self._page_size))

    def load(self, index: Index) -> Value:
        builder, pages = self._builder, self._reached(index)
        if len(pages) == 1:
            return builder.load(*self._page(pages[0], index))
        if self._may_straddle(index):
            return builder.pack([self.load(index.at_lane(n)) for n in range(index.lanes)])
        result = builder.local(builder.constant(0, REGISTER_TYPES[self.dtype], index.lanes))
        for number in pages:
            with builder.when(self._is_in(number, index)):
                result.set(builder.load(*self._page(number, index)))
        return result.get()

    def load_once(self, index: Index) -> Value:
        """The element as the kernel found it. All who ask for it share one load."""
        return self._builder.remember((self.name, index), lambda: self.load(index))

    def store(self, index: Index, value: Value) -> None:
        builder, pages = self._builder, self._reached(index)
        if len(pages) == 1:
            builder.store(*self._page(pages[0], index), value)
        elif self._may_straddle(index):
            for n in range(index.lanes):
                self.store(index.at_lane(n), value[n])
        else:
            for number in pages:
                with builder.when(self._is_in(number, index)):
                    builder.store(*self._page(number, index), value)


def in_pieces(
    write: Callable[[range | None], Routine], capabilities: Capabilities
) -> list[Routine]:
    """The routine that `write` makes, or one for each range of its groups if it binds too much."""
    pieces, waiting = [], [write(None)]
    while waiting:
        routine = waiting.pop()
        bindings = sum(not buffer.is_uniform for buffer in routine.arguments)
        if bindings <= capabilities.bindings:
            pieces.append(routine)
            continue
        groups = routine.groups
        if len(groups) == 1:
            raise DeviceError(
                f"The kernel {routine.name} needs {bindings} buffers of up to "
                f"{capabilities.binding_bytes:,} bytes at once, but this device binds only "
                f"{capabilities.bindings}. Use a smaller batch or model, or another device."
            )
        waiting += [write(groups[len(groups) // 2 :]), write(groups[: len(groups) // 2])]
    return pieces
