"""The builder, with which a schedule writes a routine: its launch, memory and control flow.

Python runs while a kernel is built. So `for n in range(4)` is an unrolled loop, and `for i in
builder.loop(4)` is a loop in the kernel. Addresses and conditions are symbolic (`index.py`), so a
bounds test that always holds is never written.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gradloom.dtypes import DType
from gradloom.kernel import conversions
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Atom, Division, Index, Variable, lane, variable
from gradloom.kernel.language import (
    REGISTER_TYPES,
    Address,
    Assign,
    Barrier,
    Buffer,
    If,
    Instruction,
    Loop,
    Prefetch,
    Routine,
    Space,
    Statement,
    Store,
    SubgroupBarrier,
    TensorMap,
    Type,
)
from gradloom.kernel.values import Emitter, Value

Option = TypeVar("Option")

_GPU_LANES = 4


def below(index: Index, limit: int) -> Index:
    """The condition index < limit. A condition is an index that holds where it is not negative."""
    return limit - 1 - index


def at_least(index: Index, limit: Index | int) -> Index:
    """The condition index >= limit."""
    return index - limit


def within(index: Index, limit: int) -> list[Index]:
    """The conditions for 0 <= index < limit."""
    return [index, below(index, limit)]


def _contains(statement: Statement, kind: type) -> bool:
    if isinstance(statement, If):
        return any(_contains(inner, kind) for inner in statement.body)
    return isinstance(statement, kind)


def _only_stores(statement: Statement) -> bool:
    """A branch that also sets a local, as a guarded load may, is needed by the code after it."""
    return _contains(statement, Store) and not _contains(statement, Assign)


class Builder(Emitter):
    def __init__(
        self, name: str, capabilities: Capabilities, only: range | None = None, variant: int = 0
    ) -> None:
        """With `only`, the routine is for those of its groups alone."""
        super().__init__(capabilities)
        self._only, self._variant = only, variant
        self.routine = Routine(name, self._given(), self._given())
        self._statements = self.routine.body
        self.accesses = 0  # loads and stores so far
        self._wants_prefetch: Callable[[Prefetch], bool] | None = None  # set inside `prefetching`

    # The launch.

    def choose(
        self, options: Sequence[Option], order: Callable[[Option], Hashable] | None = None
    ) -> Option:
        """One of a schedule's options, best first.

        It is the first unless the autotuner tries another. Options with an equal `order` add the
        same terms in the same order, so that timing may choose among them and change no result.
        """
        self.routine.variants = len(options)
        if order is not None:
            orders = [*map(order, options)]
            self.routine.equivalents = tuple(n for n, x in enumerate(orders) if x == orders[0])
        return options[self._variant]

    def launch(
        self, groups: int, threads: int = 1, blocks_per_sm: int | None = None
    ) -> tuple[Index, Index]:
        """Ask for groups of threads. Returns the group's number, and the thread's within it."""
        routine = self.routine
        routine.groups = self._only or range(groups)
        routine.threads, routine.blocks_per_sm = threads, blocks_per_sm
        self._limit_residency()
        group = variable(routine.groups[0], routine.groups[-1], routine.group)
        return group, variable(0, threads - 1, routine.thread)

    def argument(
        self, dtype: DType, size: int, tag: Hashable, tensor_map: TensorMap | None = None
    ) -> Buffer:
        for buffer in self.routine.arguments:
            if (buffer.tag, buffer.dtype, buffer.tensor_map) == (tag, dtype, tensor_map):
                return buffer
        self.routine.arguments.append(Buffer(dtype, size, Space.DEVICE, tag, tensor_map=tensor_map))
        return self.routine.arguments[-1]

    def array(self, size: int) -> Buffer:
        """An array of floats in shared memory, or in a CPU thread's scratch.

        It is uninitialised.
        """
        self.routine.arrays.append(Buffer(DType.FLOAT32, size, Space.GROUP))
        self._limit_residency()
        return self.routine.arrays[-1]

    def _limit_residency(self) -> None:
        """Where shared memory holds fewer groups than were asked for, each gets more registers."""
        if wanted := self.routine.blocks_per_sm:
            floats = sum(array.size for array in self.routine.arrays)
            self.routine.blocks_per_sm = self.capabilities.resident_groups(wanted, 4 * floats)

    # Between indices and values.

    def _scalar(self, index: Index) -> Value:
        total = None
        for atom, scale in index.terms:
            term = self._atom(atom) if scale == 1 else self._atom(atom) * scale
            total = term if total is None else total + term
        if total is None:
            return self.constant(index.constant, Type.INDEX)
        return total + index.constant if index.constant else total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Division):
            numerator = self._scalar(atom.numerator)
            return numerator % atom.divisor if atom.is_remainder else numerator / atom.divisor
        assert isinstance(atom, Variable) and atom.lanes == 1
        value: Value = atom.value
        return value

    def integer(self, index: Index) -> Value:
        """An index as an integer value, for arithmetic that `Index` cannot do."""
        if not index.terms:
            return self.constant(index.constant, Type.INT)
        if index.lanes == 1:
            return self._scalar(index).convert(Type.INT)
        if index.is_contiguous:
            steps = self.pack([self.constant(n, Type.INT) for n in range(index.lanes)])
            return self.integer(index.at_lane(0)) + steps
        return self.pack([self.integer(index.at_lane(n)) for n in range(index.lanes)])

    def index(self, scalar: Value, low: int, high: int) -> Index:
        """An integer value as an index.

        The caller promises that it lies from `low` to `high` where used.
        """
        return self.remember(
            (scalar, low, high), lambda: variable(low, high, scalar.convert(Type.INDEX))
        )

    def select_index(self, condition: Value, if_true: Index, otherwise: Index, limit: int) -> Index:
        """One of two indices. The caller promises that the chosen one lies from 0 up to `limit`."""
        chosen = condition.select(self.integer(if_true), self.integer(otherwise))
        return self.index(chosen, 0, limit - 1)

    def clamp(self, index: Index, limit: int) -> Index:
        """min(index, limit - 1). Threads past an edge repeat its work, which needs no branch."""
        if index.high < limit:
            return index
        low = min(index.low, limit - 1)
        return self.remember(
            (index, limit), lambda: variable(low, limit - 1, self._scalar(index).at_most(limit - 1))
        )

    def assuming(self, index: Index, limit: int) -> Index:
        """The same index, for code that runs only where it is below `limit`."""
        if index.high < limit:
            return index
        return variable(min(index.low, limit - 1), limit - 1, self._scalar(index))

    def holds(self, *conditions: Index) -> Value:
        """Whether all the conditions hold, for conditions that are the same in every lane.

        A condition is an index, and holds where it is not negative. `below`, `at_least` and
        `within` make them.
        """
        tests = [
            self._scalar(condition - condition.constant) >= -condition.constant
            for condition in conditions
            if condition.low < 0
        ]
        result = tests[0] if tests else self.constant(True, Type.BOOL)
        for test in tests[1:]:
            result &= test
        return result

    # Memory.

    def address(self, buffer: Buffer, index: Index) -> Address:
        first = index.at_lane(0)
        is_aligned = index.lanes > 1 and first.is_multiple_of(index.lanes)
        unit = index.lanes if is_aligned else 1
        buffer.is_vectorised &= unit == _GPU_LANES
        self.accesses += 1
        # The constant stands apart, so that it can become the instruction's own offset.
        position = first // unit
        return Address(buffer, self._scalar(position - position.constant), position.constant, unit)

    def load(self, buffer: Buffer, index: Index) -> Value:
        if index.lanes > 1 and not index.is_contiguous:
            return self.pack([self.load(buffer, index.at_lane(n)) for n in range(index.lanes)])
        as_bits = conversions.is_emulated(self.capabilities, buffer.dtype)
        type_ = Type.INT if as_bits or buffer.dtype is DType.BOOL else REGISTER_TYPES[buffer.dtype]
        address = self.address(buffer, index)
        if self._wants_prefetch:
            if index.terms:  # a constant address is in the cache already
                self._prefetch(Prefetch(address))
            value = self.constant(0, type_, index.lanes)
        else:
            value = self.emit(Instruction.LOAD, (), type_, index.lanes, address)
        if as_bits:
            return conversions.from_bits(value, buffer.dtype)
        return value > 0 if buffer.dtype is DType.BOOL else value

    def store(self, buffer: Buffer, index: Index, value: Value) -> None:
        if self._wants_prefetch:
            self._prefetch(Prefetch(self.address(buffer, index.at_lane(0)), is_written=True))
            return
        buffer.is_written = True
        if index.lanes > 1 and not index.is_contiguous:
            for number in range(index.lanes):
                self.store(buffer, index.at_lane(number), value[number])
            return
        if value.type is Type.BOOL:
            value = value.select(1, 0)
        elif conversions.is_emulated(self.capabilities, buffer.dtype):
            value = conversions.to_bits(value, buffer.dtype)
        self.add(Store(self.address(buffer, index), self.splat(value, index.lanes)))

    @contextmanager
    def prefetching(self, is_wanted: Callable[[Prefetch], bool] = lambda _: True) -> Iterator[None]:
        """Inside this, loads and stores only prefetch their memory, and loads give zeros."""
        self._wants_prefetch = is_wanted
        self._known.append({})  # so that no later code takes a zero for the real value
        yield
        self._known.pop()
        self._wants_prefetch = None

    def _prefetch(self, request: Prefetch) -> None:
        assert self._wants_prefetch is not None
        if not self._wants_prefetch(request):
            return
        # A line that is already on its way for reading would ignore a request to write it.
        if request.is_written and Prefetch(request.address) in self._statements:
            self._statements.remove(Prefetch(request.address))
        self.add(request)

    @contextmanager
    def holding_stores(self) -> Iterator[list[Statement]]:
        """Delay the stores inside: they go into the yielded list, for `release_stores` to write."""
        start = len(self._statements)
        held: list[Statement] = []
        yield held
        written = self._statements[start:]
        held += filter(_only_stores, written)
        self._statements[start:] = [x for x in written if not _only_stores(x)]

    def release_stores(self, held: Sequence[tuple[Sequence[Index], list[Statement]]]) -> None:
        """Write stores that were delayed, each list under its conditions."""
        for conditions, alike in itertools.groupby(held, key=lambda own: own[0]):
            with self.when(self.holds(*conditions)):
                for store in (store for _, stores in alike for store in stores):
                    self.add(store)

    def barrier(self) -> None:
        self.add(Barrier())

    def subgroup_barrier(self) -> None:
        self.add(SubgroupBarrier())

    # Control flow.

    @contextmanager
    def _block(self, body: list[Statement]) -> Iterator[None]:
        outer, self._statements = self._statements, body
        self._known.append({})
        yield
        self._known.pop()
        self._statements = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """A branch in the kernel around the code inside."""
        if condition.instruction is Instruction.CONSTANT and condition.attribute:
            yield
            return
        statement = If(condition, [])
        self.add(statement)
        with self._block(statement.body):
            yield

    def loop(self, count: int, start: Index = ZERO, limit: int | None = None) -> Iterator[Index]:
        """A loop in the kernel: `count` iterations from `start`, but none at or past `limit`."""
        stop = start + count
        limit = stop.high if limit is None else min(limit, stop.high)
        if count == 0 or start.low >= limit:
            return
        if count == 1 and start.high < limit:
            yield start
            return
        yield from self.between(start, self.clamp(stop, limit + 1))

    def between(self, start: Index, stop: Index) -> Iterator[Index]:
        """A loop in the kernel, from `start` up to `stop`."""
        if start.low >= stop.high:
            return
        statement = Loop(self._given(), self._scalar(start), self._scalar(stop), [])
        self.add(statement)
        with self._block(statement.body):
            yield variable(start.low, stop.high - 1, statement.counter)

    def vectors(
        self, count: int, start: Index = ZERO, limit: int | None = None, lanes: int | None = None
    ) -> Iterator[Index]:
        """Like `loop`, a vector at a time. A shorter vector takes what is left before `limit`."""
        lanes = lanes or self.capabilities.lanes
        limit = start.high + count if limit is None else limit
        assert start.is_multiple_of(lanes) and (count % lanes == 0 or start.low + count >= limit)
        whole, rest = divmod(limit, lanes)
        for number in self.loop(-(-count // lanes), start // lanes, whole):
            yield number * lanes + lane(lanes)
        if rest and start.high + count >= limit:
            with self.when(self.holds(at_least(start + count, limit))):
                yield whole * lanes + lane(rest)

    def guarded(
        self, conditions: Sequence[Index], compute: Callable[[], Value], otherwise: Value
    ) -> Value:
        """`compute()` where the conditions hold; it does not run elsewhere."""
        if any(condition.high < 0 for condition in conditions):
            return otherwise
        if all(condition.low >= 0 for condition in conditions):
            return compute()
        result = self.local(otherwise)
        with self.when(self.holds(*conditions)):
            result.set(compute())
        return result.get()
