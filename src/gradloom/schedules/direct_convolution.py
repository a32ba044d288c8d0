"""Direct convolution, for groups so small that a matrix product would have nothing to reuse.

In a depthwise convolution each channel is a group. A thread takes a vector of adjacent channels and
a *tile* of a few positions, whose accumulators stay in registers. The windows of a tile overlap, so
each value that is loaded serves several taps. This file has the arithmetic of one tile, which is
the same on every device. `cpu` and `gpu` share out the tiles.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below, within
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Local, Value
from gradloom.schedules.problems import (
    DirectConvolution,
    DirectShape,
    DirectWeightGradient,
    ImageLoad,
    ceiling_divide,
    round_up,
)


class Tiles(NamedTuple):
    """The positions of a convolution's result, cut into tiles of [height, width]."""

    shape: DirectShape
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, int, int]:
        rows, columns = (axis.extent for axis in self.shape.axes)
        down, across = ceiling_divide(rows, self.height), ceiling_divide(columns, self.width)
        return self.shape.batch, down, across

    @property
    def total(self) -> int:
        return math.prod(self.grid)

    @property
    def is_exact(self) -> bool:
        rows, columns = (axis.extent for axis in self.shape.axes)
        return rows % self.height == columns % self.width == 0

    def places(self, number: Index) -> tuple[Index, list[tuple[Index, Index]]]:
        """The image that a tile is in, and its positions. Some may lie past the image's edges."""
        image, y, x = unflatten(number, self.grid)
        offsets = itertools.product(range(self.height), range(self.width))
        return image, [(y * self.height + dy, x * self.width + dx) for dy, dx in offsets]

    def is_inside(self, place: tuple[Index, Index]) -> list[Index]:
        limits = (below(at, axis.extent) for at, axis in zip(place, self.shape.axes, strict=True))
        return [condition for condition in limits if condition.low < 0]


def tiles_of(shape: DirectShape, height: int, width: int) -> Tiles:
    """Tiles of at most about that size, with as little as possible past the image's edges.

    A transposed convolution's tiles are whole strides. Which taps reach each position of a tile is
    then known while the kernel is written, and nothing is multiplied by an inserted zero.
    """
    sides = []
    for axis, most in zip(shape.axes, (height, width), strict=True):
        unit = axis.stride if axis.is_transposed else 1
        lengths = range(unit, max(most, unit) + 1, unit)
        # Starting a tile costs about as much as one more position does.
        sides.append(min(lengths, key=lambda n: round_up(axis.extent, n) * (n + unit) / n))
    return Tiles(shape, *sides)


def _clamped(builder: Builder, at: Index, extent: int) -> Index:
    if at.low >= 0:
        return builder.clamp(at, extent)
    inside = builder.integer(at).at_least(0)
    inside = inside.at_most(extent - 1) if at.high >= extent else inside
    return builder.index(inside, 0, extent - 1)


def _padded(builder: Builder, load: ImageLoad, extents: Sequence[int], *at: Index) -> Value:
    """Load (image, y, x, channel), or zeros outside the image.

    The nearest element is loaded and then discarded, since a branch would keep loads from
    overlapping.
    """
    image, y, x, channel = at
    conditions = [c for c in (*within(y, extents[0]), *within(x, extents[1])) if c.low < 0]
    zeros = builder.constant(0, Type.FLOAT, channel.lanes)
    if any(condition.high < 0 for condition in conditions):
        return zeros
    y, x = _clamped(builder, y, extents[0]), _clamped(builder, x, extents[1])
    value = builder.splat(load(image, y, x, channel), channel.lanes)
    return builder.holds(*conditions).select(value, zeros) if conditions else value


class _Sources:
    """The source's values as a vector of output channels sees them: each lane its own group's."""

    def __init__(
        self, builder: Builder, shape: DirectShape, load: ImageLoad, channel: Index
    ) -> None:
        self._builder, self._shape, self._channel = builder, shape, channel
        extents = [axis.source_extent for axis in shape.axes]
        self._load = functools.partial(_padded, builder, load, extents)

    def _once(self, *at: Index) -> Value:
        return self._builder.remember((self, at), lambda: self._load(*at))

    def at(self, image: Index, y: Index, x: Index, member: Index) -> Value:
        """Channel number `member` of each lane's group."""
        builder, channel = self._builder, self._channel
        inputs, outputs = self._shape.group_inputs, self._shape.group_outputs
        wanted = channel // outputs * inputs + member
        if wanted.lanes == 1:
            # All lanes are in one group. A GPU loads its channels as vectors, and takes them apart.
            chunk = input_chunk(builder.capabilities, self._shape)
            first, own = divmod(wanted, chunk)
            return self._once(image, y, x, first * chunk + lane(chunk))[own.constant]
        if inputs == outputs > 1 and channel.lanes % outputs == 0 and not member.terms:
            picked = [n - n % outputs + member.constant for n in range(channel.lanes)]
            return builder.pick([self._once(image, y, x, channel)], picked)
        return self._once(image, y, x, wanted)


def input_chunk(capabilities: Capabilities, shape: DirectShape) -> int:
    """How many of a group's input channels are loaded together."""
    return math.gcd(capabilities.lanes, shape.group_inputs) if capabilities.has_workgroups else 1


def _pairs(
    shape: DirectShape, places: Sequence[tuple[Index, Index]], tap_rows: Sequence[Index]
) -> list[tuple[tuple[Index, Index], int, int, int]]:
    """Each (source position, place's number, tap row's number, tap column) that is multiplied.

    Those with one source position are adjacent, so that its value soon leaves the registers.
    """
    rows, columns = shape.axes
    found = []
    for (number, (y, x)), (row, tap_y) in itertools.product(enumerate(places), enumerate(tap_rows)):
        for tap_x in range(columns.size):
            source_y, source_x = rows.source(y, tap_y), columns.source(x, Index(tap_x))
            if source_y is not None and source_x is not None:
                found.append(((source_y, source_x), number, row, tap_x))
    return sorted(found, key=lambda pair: [at.constant for at in pair[0]])


def convolve_tile(
    builder: Builder,
    problem: DirectConvolution,
    tiles: Tiles,
    number: Index,
    channel: Index,
    most_unrolled: int,
) -> list[list[Value]]:
    """Compute and store one tile, unrolling up to about `most_unrolled` multiply-adds.

    It returns the terms of the statistics at each position.
    """
    shape, (image, places) = problem.shape, tiles.places(number)
    rows, columns = shape.axes
    sources, chunk = (
        _Sources(builder, shape, problem.source, channel),
        input_chunk(builder.capabilities, shape),
    )
    totals = [builder.local(builder.constant(0, Type.FLOAT, channel.lanes)) for _ in places]

    def add(tap_rows: Sequence[Index], members: Sequence[Index]) -> None:
        sums = [total.get() for total in totals]
        for source, place, row, tap_x in _pairs(shape, places, tap_rows):
            for member in members:
                weight = problem.weight(tap_rows[row], Index(tap_x), member, channel)
                sums[place] = sources.at(image, *source, member).multiply_add(weight, sums[place])
        for total, value in zip(totals, sums, strict=True):
            total.set(value)

    a_row = len(places) * columns.size * chunk
    shares_vector = channel.lanes > shape.group_outputs  # each load then serves all members
    chunk = shape.group_inputs if shares_vector else chunk
    for first in builder.loop(shape.group_inputs // chunk):
        members = [first * chunk + n for n in range(chunk)]
        if rows.skips_taps or a_row * rows.size <= most_unrolled:
            add([*map(Index, range(rows.size))], members)
        else:
            for tap_y in builder.loop(rows.size):
                add([tap_y], members)

    # The stores come last, so that the epilogue's loads for different positions can overlap.
    held, terms = [], []
    for place, total in zip(places, totals, strict=True):
        y, x = (builder.clamp(at, axis.extent) for at, axis in zip(place, shape.axes, strict=True))
        with builder.holding_stores() as stores:
            terms.append(problem.store((image, y, x, channel), total.get()))
        held.append((tiles.is_inside(place), stores))
    builder.release_stores(held)
    return terms


class FilterSlices(NamedTuple):
    """The weights of an output channel, cut into as many as one thread has registers for.

    A *slice* has some rows of taps, every column of them, and some of the group's input channels.
    """

    shape: DirectShape
    tap_rows: int
    members: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape.axes[0].size // self.tap_rows, self.shape.group_inputs // self.members

    @property
    def total(self) -> int:
        return math.prod(self.grid)


def slices_of(shape: DirectShape, members: int, most_totals: int) -> FilterSlices:
    rows, columns = shape.axes
    is_whole = rows.size * columns.size * members <= most_totals
    return FilterSlices(shape, rows.size if is_whole else 1, members)


class SliceGradient:
    """The gradient of one slice of the filters, for a vector of channels, summed over tiles."""

    def __init__(
        self,
        builder: Builder,
        problem: DirectWeightGradient,
        slices: FilterSlices,
        number: Index,
        channel: Index,
    ) -> None:
        self._builder, self._problem, self._channel = builder, problem, channel
        row, member = unflatten(number, slices.grid)
        self._tap_rows = [row * slices.tap_rows + n for n in range(slices.tap_rows)]
        self._members = [member * slices.members + n for n in range(slices.members)]
        counts = (slices.tap_rows, problem.shape.axes[1].size, slices.members)
        zeros = builder.constant(0, Type.FLOAT, channel.lanes)
        self.totals: dict[tuple[int, ...], Local] = {
            key: builder.local(zeros) for key in itertools.product(*map(range, counts))
        }

    def add(self, tiles: Tiles, number: Index) -> None:
        builder, problem, shape = self._builder, self._problem, self._problem.shape
        image, places = tiles.places(number)
        sources = _Sources(builder, shape, problem.source, self._channel)
        rows, columns = (axis.extent for axis in shape.axes)
        sums = {key: total.get() for key, total in self.totals.items()}
        for source, place, row, tap_x in _pairs(shape, places, self._tap_rows):
            (y, x), is_inside = places[place], tiles.is_inside(places[place])
            at = builder.clamp(y, rows), builder.clamp(x, columns)
            gradient = problem.gradient(image, *at, self._channel)
            for n, member in enumerate(self._members):
                before = sums[row, tap_x, n]
                after = sources.at(image, *source, member).multiply_add(gradient, before)
                # A zero gradient would not do past the edge, since the source may be infinite.
                sums[row, tap_x, n] = (
                    builder.holds(*is_inside).select(after, before) if is_inside else after
                )
        for key, total in self.totals.items():
            total.set(sums[key])

    def store(self, part: Index, values: Sequence[Value]) -> None:
        """`values` are in the order of `totals`."""
        for (row, tap_x, n), value in zip(self.totals, values, strict=True):
            at = self._tap_rows[row], Index(tap_x), self._members[n], self._channel
            self._problem.store((part, *at), value)
