"""Pauses Python's garbage collector while a large graph is built or planned."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gradloom.graph.node import Graph

_FEWEST_NODES = 2000  # in a smaller graph, one collection takes longer than the pause saves


@contextmanager
def collector_paused() -> Iterator[None]:
    """Without a pause, walking the live nodes again and again takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collector_paused_for(graph: Graph) -> AbstractContextManager[None]:
    """A pause for planning. It collects once first: a dead model may still hold device memory."""
    if len(graph.flat_nodes) < _FEWEST_NODES or not gc.isenabled():
        return nullcontext()
    gc.collect()
    return collector_paused()
