"""Runs a function on tensors that have no values, and refuses one that a replay would get wrong.

A replay repeats only the tensor operations. That is wrong for a function whose Python would do
something else the next time, because it drew on the host or changed an attribute that it reads.
Such a function is run once more, as a trial, which tells a cache or a log from real state.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gradloom.dtypes import Precision
from gradloom.errors import UsageError
from gradloom.graph.collector import collector_paused
from gradloom.graph.node import Node, capture
from gradloom.tensors.context import Trace, deferring, reporting_attributes
from gradloom.tensors.eager import Data, download
from gradloom.tensors.record import as_tensor
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.attributes import AttributeLog, Read
from gradloom.tensors.tracing.guards import Guards
from gradloom.tensors.tracing.host_randomness import HostGenerators, host_draw
from gradloom.tensors.tracing.nesting import take_apart
from gradloom.tensors.tracing.stored_views import refuse_stale_views, with_history
from gradloom.tensors.tracing.watched import PARTS, followed

# It takes a placeholder for each argument, and returns what the user's function does.
Traceable = Callable[[list[Tensor]], Any]


class Recording:
    """One run of a function, as a graph."""

    guards: Guards | None = None  # None if it is right only for the call that made it

    def __init__(self, arguments: Sequence[Tensor], trace: Trace) -> None:
        self.trace = trace
        # Each run has leaves of its own, so that one which is kept for the next run shows.
        self.arguments = [type(x)._of(x._node.with_operands(())) for x in arguments]
        self.generators = HostGenerators()
        self.attributes = AttributeLog(self.generators)
        self.results: list[Tensor] = []

    @collector_paused()
    def run(self, function: Traceable, *, is_trial: bool = False) -> None:
        trace = self.trace
        self.generators.search(function)
        with (
            self.generators.spying() if is_trial else nullcontext(),
            reporting_attributes(self.attributes),
            deferring(trace),
        ):
            self.returned = function(self.arguments)
            self.structure = take_apart(self.returned, _describe_result, self.results)
            self.results = [as_tensor(result) for result in self.results]
        updates = [(trace.initial[state], value) for state, value in trace.assigned.items()]
        self.graph, inputs = capture([result._node for result in self.results], updates)
        self._numbers = {argument._node: number for number, argument in enumerate(self.arguments)}
        self.sources = [self.source_of(node) for node in inputs]

    def source_of(self, node: Node) -> int | Tensor:
        """For an input of the graph: an argument's number, or the tensor or state that it is."""
        origin = node.attribute
        if node in self._numbers:
            return self._numbers[node]
        if isinstance(origin, Data):
            return Tensor._of(node)
        if isinstance(origin, State) and self.trace.initial.get(origin) is node:
            return origin
        raise UsageError(
            "The function uses a tensor left over from an earlier trace, which has no "
            "value. Keep values between calls in an nn.Buffer, or return them."
        )

    def computes_the_same(self, other: "Recording") -> bool:
        return self.graph == other.graph and all(map(_are_same, self.sources, other.sources))


def _describe_result(value: Any) -> bool | None:
    return True if isinstance(value, Tensor) else None


def _are_same(one: int | Tensor, other: int | Tensor) -> bool:
    if isinstance(one, int) or isinstance(other, int):
        return type(one) is type(other) and bool(one == other)
    if isinstance(one, State) or isinstance(other, State):
        return one is other
    return one._node.attribute is other._node.attribute or np.array_equal(
        download(one._node), download(other._node), equal_nan=True
    )


def record_function(
    function: Traceable,
    arguments: Sequence[Tensor],
    precision: Precision,
) -> Recording:
    """After an error, every module has the attributes that it had before."""
    first = Recording(arguments, Trace(precision))
    try:
        first.run(function)
        changed = first.attributes.changed()
        for read in first.attributes.reads.values():
            if read.name != PARTS and read not in changed:
                refuse_stale_views(read.owner, read.name, with_history(read.value))
                if read.name in followed(read.owner).tallies:
                    raise _state_in([read])
        if all(read.is_log() for read in changed) and not first.generators.have_moved():
            first.guards = _guards(first, changed)
        else:
            trial = Recording(arguments, Trace(precision))
            first.guards = _judge(function, first, changed, trial)
    except BaseException:
        first.attributes.undo()
        raise
    return first


def _guards(recording: Recording, harmless: list[Read]) -> Guards:
    reads = (read for read in recording.attributes.reads.values() if read not in harmless)
    return Guards(recording.trace.flags_read, reads)


def _judge(
    function: Traceable, first: Recording, changed: list[Read], trial: Recording
) -> Guards | None:
    """The guards of the `first` run, or an error if the calls after it would keep differing."""
    try:
        try:
            trial.run(function, is_trial=True)
        except Exception as error:
            raise _state_in(changed) if changed else host_draw() from error
        is_same = trial.computes_the_same(first)
        changing = trial.attributes.changed()
        is_random = trial.generators.have_moved() and not is_same and not changed
        if is_random or trial.generators.have_moved_here():
            raise host_draw()
        state = [read for read in changing if not (read.is_log() or read.is_tally())]
        if state or (changing and not is_same):
            raise _state_in(state or changing)
    finally:
        trial.attributes.undo()
        for flag, value in trial.trace.flags_before.items():
            flag.set(value)
    for read in changing:
        if read.written_at:
            followed(read.owner).tallies.add(read.name)
    if not is_same:
        return None  # the first call sets something up, and the second is traced anew
    # Both runs decided the graph: the first may have filled a cache that the trial only read.
    for key, read in first.attributes.reads.items():
        trial.attributes.reads.setdefault(key, read)
    trial.trace.flags_read |= {flag: flag.get() for flag in first.trace.flags_read}
    return _guards(trial, changing)


def _state_in(reads: list[Read]) -> UsageError:
    return UsageError(
        f"One call changes {' and '.join(map(str, reads[:3]))} and a later call reads it, "
        "but a compiled function's Python runs only while it is traced. Keep what changes in an "
        "nn.Buffer: write self.total = nn.Buffer(zeros) in __init__, and "
        "self.total.assign(self.total + x) in forward. Choose by its value with gl.where."
    )
