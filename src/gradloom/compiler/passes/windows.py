"""The views through which convolution and pooling see their images, such as im2col.

They are never stored. They become index arithmetic in the loads of the kernel that uses them.
"""

import math
from dataclasses import dataclass

from gradloom.dtypes import Scalar, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Window
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import within
from gradloom.kernel.index import Coordinates, Index, flatten


@dataclass(frozen=True)
class Taps:
    """[batch, *source, channels] seen as [batch, *places, *taps, channels].

    Along each spatial axis, tap t of place p is at p * stride + t * dilation - padding.
    """

    window: Window
    fill: bytes  # the value outside the source

    def source(self, at: Coordinates, shape: Shape) -> tuple[Coordinates, list[Index]]:
        """The element's coordinates in a source of `shape`, and the conditions that it exists."""
        rank = len(self.window.size)
        coordinates, conditions = [], []
        for axis in range(rank):
            coordinate, needs = self._along(axis, at[1 + axis], at[1 + rank + axis])
            coordinates.append(coordinate)
            conditions += [*needs, *within(coordinate, shape[1 + axis])]
        return (at[0], *coordinates, at[-1]), conditions

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        _, stride, padding, dilation = self.window
        return place * stride[axis] + tap * dilation[axis] - padding[axis][0], []


class Readers(Taps):
    """The reverse of Taps: for an input element and a tap, the window that has it there."""

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        _, stride, padding, dilation = self.window
        window, rest = divmod(place + padding[axis][0] - tap * dilation[axis], stride[axis])
        return window, [rest * -1]


class Covers(Taps):
    """For an input element, the few windows whose span can include it, last first."""

    def _along(self, axis: int, place: Index, tap: Index) -> tuple[Index, list[Index]]:
        return (place + self.window.padding[axis][0]) // self.window.stride[axis] - tap, []


@dataclass(frozen=True)
class _OwnTaps:
    """Windows of a source with a set of channels for each tap, of which each tap sees its own."""

    windows: Taps
    fill: bytes

    def source(self, at: Coordinates, shape: Shape) -> tuple[Coordinates, list[Index]]:
        size = self.windows.window.size
        (*place, channel), conditions = self.windows.source(at, shape)
        tap = flatten(at[1 + len(size) : -1], size)
        return (*place, tap * (shape[-1] // math.prod(size)) + channel), conditions


def own_taps(kind: type[Taps], x: Node, window: Window, places: Shape) -> Node:
    """[batch, *source, taps * channels] seen as [batch, *places, *taps, channels]."""
    shape = (x.shape[0], *places, *window.size, x.shape[-1] // math.prod(window.size))
    zero = build.encode(0, x.dtype)
    return Node(Op.REINDEX, (x,), shape, x.dtype, _OwnTaps(kind(window, zero), zero))


def window_view(
    kind: type[Taps], x: Node, window: Window, places: Shape, taps: Shape, fill: Scalar = 0
) -> Node:
    shape = (x.shape[0], *places, *taps, x.shape[-1])
    return Node(Op.REINDEX, (x,), shape, x.dtype, kind(window, build.encode(fill, x.dtype)))


def patches_of(x: Node, window: Window, fill: Scalar = 0) -> Node:
    return window_view(Taps, x, window, window.output_extent(x.shape[1:-1]), window.size, fill)


def tap_axes_of(window: Window) -> range:
    return range(1 + len(window.size), 1 + 2 * len(window.size))
