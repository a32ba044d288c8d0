"""All-reduce among some threads of one group: by warp shuffles, then through shared memory."""

import functools
from collections.abc import Sequence

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Reduction

_FAN_IN = 8
_MOST_AT_ONCE = 4  # reductions at a time, since each needs its own array in shared memory


def only_if(builder: Builder, conditions: Sequence[Index], value: Value, otherwise: Value) -> Value:
    if all(condition.low >= 0 for condition in conditions):
        return value
    return builder.holds(*conditions).select(value, otherwise)


class Team:
    """A team of `size` threads whose numbers are `stride` apart.

    With `is_in_loop` its code may run many times, which takes an extra barrier before shared memory
    is reused.
    """

    def __init__(
        self, builder: Builder, thread: Index, size: int, stride: int = 1, is_in_loop: bool = False
    ) -> None:
        self._builder, self._thread, self._size, self._stride = builder, thread, size, stride
        self._arrays: list[Buffer] = []
        self._may_be_in_use = is_in_loop

    def reduce(self, reduction: Reduction, value: Value) -> Value:
        """The team's total. Every member combines in the same order, and gets the same bits."""
        return self.reduce_all([reduction], [value])[0]

    def reduce_all(self, reductions: Sequence[Reduction], values: Sequence[Value]) -> list[Value]:
        """Several totals, which share their barriers."""
        if len(values) > _MOST_AT_ONCE:
            first = self.reduce_all(reductions[:_MOST_AT_ONCE], values[:_MOST_AT_ONCE])
            return first + self.reduce_all(reductions[_MOST_AT_ONCE:], values[_MOST_AT_ONCE:])
        builder, totals = self._builder, list(values)
        distance, end = self._stride, self._stride * self._size
        while distance < min(end, builder.capabilities.subgroup):
            for number, (reduction, own) in enumerate(zip(reductions, totals, strict=True)):
                others = [builder.exchange(own[n], distance) for n in range(own.lanes)]
                totals[number] = reduction.combine(own, builder.pack(others))
            distance *= 2
        while distance < end:
            count = min(_FAN_IN, end // distance)
            both = zip(reductions, self._share(totals, distance, count), strict=True)
            totals = [functools.reduce(reduction.combine, shared) for reduction, shared in both]
            distance *= count
        return totals

    def _share(self, values: Sequence[Value], distance: int, count: int) -> list[list[Value]]:
        """Gather each value from the `count` threads, `distance` apart, that include this one."""
        builder, thread, lanes = self._builder, self._thread, values[0].lanes
        if self._may_be_in_use:
            builder.barrier()  # the last round's readers have finished
        self._may_be_in_use = True
        while len(self._arrays) < len(values):
            self._arrays.append(builder.array(builder.routine.threads * lanes))
        pairs = list(zip(self._arrays, values, strict=False))
        for array, value in pairs:
            builder.store(array, thread * lanes + lane(lanes), value.bitcast(Type.FLOAT))
        builder.barrier()
        first = thread // (distance * count) * (distance * count) + thread % distance
        places = [(first + n * distance) * lanes + lane(lanes) for n in range(count)]
        return [
            [builder.load(array, place).bitcast(value.type) for place in places]
            for array, value in pairs
        ]
