"""What the running thread is in the middle of: a trace, a fused call, or `no_grad`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar

from gradloom.dtypes import Precision
from gradloom.graph.node import Node

if TYPE_CHECKING:
    from gradloom.tensors.state import State
    from gradloom.tensors.tensor import Tensor
    from gradloom.tensors.tracing.attributes import AttributeLog
    from gradloom.tensors.tracing.stored_views import StoredReads


class Trace:
    """The state and flags that a function touched while `gl.compile` watched it.

    It holds no graph. `Recording`, in tracing/recording.py, captures that when the function ends.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.initial: dict[State, Node] = {}  # each state's value when the function starts
        self.assigned: dict[State, Node] = {}  # and its latest, if it was assigned
        # Buffers as the latest step in f16 left them, to which a later step that overflows returns.
        self.settled: dict[State, Node] = {}
        self.flags_read: dict[Flag, bool] = {}  # the trace holds only while these keep their values
        self.flags_set: dict[Flag, bool] = {}  # and each replay leaves these so
        self.flags_before: dict[Flag, bool] = {}  # what they were before it set them


class _Context(threading.local):
    trace: Trace | None = None
    deferred = False  # operations only build nodes; someone further up will run them
    grad_enabled = True  # results remember how they were made, so that gradients can flow
    is_scanning = False  # operations build the one step that `gl.scan` repeats
    loss_scale: "Tensor | None" = None  # by which the backward pass under way is multiplied
    is_estimating = False  # the backward pass under way only serves to find that scale
    attributes: "AttributeLog | None" = None  # is told of each attribute of a module that is used
    # Counts what makes a fused call more than a function of its arguments: reading a value, or
    # assigning one. See shortcuts.py.
    effects = 0
    is_observed = False  # a caller is told of the calls below it, so their Python must run
    stored_reads: "StoredReads | None" = None  # of the eager forward pass that is running


context = _Context()


class Flag:
    """A Python switch, such as train or eval mode, that compiled functions must follow."""

    __slots__ = ("_value",)

    # Grows whenever any flag changes, so that a replay need not look at each of its flags.
    changes: ClassVar[int] = 0

    def __init__(self, value: bool) -> None:
        self._value = value

    def get(self) -> bool:
        trace = context.trace
        if trace is not None and self not in trace.flags_set:
            trace.flags_read.setdefault(self, self._value)
        return self._value

    def set(self, value: bool) -> None:
        if context.trace is not None:
            context.trace.flags_set[self] = value
            context.trace.flags_before.setdefault(self, self._value)
        if value != self._value:
            self._value = value
            Flag.changes += 1

    value = property(get, set)


@contextmanager
def no_grad() -> Iterator[None]:
    """Results made inside keep no history: no gradient flows through them."""
    before, context.grad_enabled = context.grad_enabled, False
    try:
        yield
    finally:
        context.grad_enabled = before


@contextmanager
def deferring(trace: Trace | None) -> Iterator[None]:
    """Build nodes without running them, as part of `trace` if there is one."""
    before = context.deferred, context.trace
    context.deferred, context.trace = True, trace
    try:
        yield
    finally:
        context.deferred, context.trace = before


@contextmanager
def recording_history() -> Iterator[None]:
    """As within an eager fused call that keeps history, whatever the thread is in the middle of."""
    before = context.grad_enabled, context.is_scanning
    context.grad_enabled, context.is_scanning = True, False
    try:
        with deferring(None):
            yield
    finally:
        context.grad_enabled, context.is_scanning = before


@contextmanager
def reporting_attributes(log: "AttributeLog") -> Iterator[None]:
    before, context.attributes = context.attributes, log
    try:
        yield
    finally:
        context.attributes = before


@contextmanager
def scaling_loss(scale: "Tensor") -> Iterator[None]:
    before, context.loss_scale = context.loss_scale, scale
    try:
        yield
    finally:
        context.loss_scale = before


@contextmanager
def estimating_gradients() -> Iterator[None]:
    before, context.is_estimating = context.is_estimating, True
    try:
        yield
    finally:
        context.is_estimating = before


@contextmanager
def tracing_step() -> Iterator[None]:
    """Build the nodes of the one step that a scan, or its gradient, repeats."""
    before, context.is_scanning = context.is_scanning, True
    try:
        with deferring(context.trace):
            yield
    finally:
        context.is_scanning = before
