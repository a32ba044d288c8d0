"""In-place updates: new state overwrites the old, without a copy wherever that is safe.

A training step that meets a bad label or index must change nothing. So each update reads the error
word, and runs after the kernels that may write it.
"""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.fusion.kinds import Kind, kind_of
from gradloom.graph import build
from gradloom.graph.node import Node


def place_updates(
    groups: Sequence[FusionGroup], updates: Sequence[tuple[Node, Node]]
) -> tuple[list[FusionGroup], dict[Node, Node]]:
    """The groups, with any copies, and for each root that overwrites state the input it replaces.

    `updates` are pairs of an input and its new value.
    """
    makers = {root: group for group in groups for root in group.roots}
    checkers = [group for group in groups if group.checks_indices]
    readers: dict[Node, list[FusionGroup]] = defaultdict(list)
    for group in groups:
        for source in group.reads:
            readers[source].append(group)

    copies, overwrites = [], {}
    for old, new in updates:
        writer = makers[new]
        others = [reader for reader in readers[old] if reader is not writer]
        if not _can_overwrite(writer, old) or any(x.ancestors & writer.bit for x in others):
            # The old value is needed for longer, so the new one waits in a temporary.
            maker, others = writer, readers[old]
            writer = FusionGroup([build.copy_of(new)], {new: {1}})
            writer.run_after(maker)
            copies.append(writer)
            new = writer.roots[0]
        # The update waits for the other readers and for each index check. A check that needs the
        # new value comes later in the program, so it cannot cancel this update.
        for earlier in [*others, *(x for x in checkers if not x.ancestors & writer.bit)]:
            writer.run_after(earlier)
        overwrites[new] = old
    return [*groups, *copies], overwrites


def _can_overwrite(writer: FusionGroup, old: Node) -> bool:
    kind = kind_of(writer.leader)
    if writer.checks_indices or kind is Kind.LOOP:
        return False  # it would learn too late that the state must stay as it is
    # A kernel may read the old value only at the element that it writes. In a row program, all the
    # threads of a row read what one of them writes.
    return old not in writer.reads or (writer.reads[old] == {1} and kind is not Kind.ROWS)
