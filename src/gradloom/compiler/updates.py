"""Lets new values of state overwrite the old ones, without a copy wherever that is safe."""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.fuse import Group, Kind, kind_of
from gradloom.compiler.inline import copy_of
from gradloom.graph.node import Node


def place_updates(groups: list[Group], updates: Sequence[tuple[Node, Node]]) -> dict[Node, Node]:
    """For each (input, new value), the root that overwrites the input. It may add to `groups`."""
    makers = {root: group for group in groups for root in group.roots}
    readers: dict[Node, list[Group]] = defaultdict(list)
    for group in groups:
        for source in group.reads:
            readers[source].append(group)

    overwrites = {}
    for old, new in updates:
        writer = makers[new]
        others = [reader for reader in readers[old] if reader is not writer]
        if not _reads_only_own_element(writer, old) or any(
            reader.ancestors & writer.bit for reader in others
        ):
            # The old value is needed for longer, so the new one waits in a temporary.
            maker, others = writer, readers[old]
            writer = Group([copy_of(new)], {new: {1}})
            writer.run_after(maker)
            groups.append(writer)
            new = writer.roots[0]
        for reader in others:
            writer.run_after(reader)
        overwrites[new] = old
    return overwrites


def _reads_only_own_element(writer: Group, old: Node) -> bool:
    if old not in writer.reads:
        return True
    # The threads of a row all read what one of them writes.
    return writer.reads[old] == {1} and kind_of(writer.leader) is not Kind.ROWS
