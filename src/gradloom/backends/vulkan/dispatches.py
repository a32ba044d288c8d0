"""Arranges a plan's launches for a Vulkan queue: their order, their barriers, their submissions."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gradloom.backends import watchdog
from gradloom.kernel.plan import Launch, Plan


class Dispatch(NamedTuple):
    """A launch, or some columns of its grid of groups."""

    launch: Launch
    columns: range
    rows: int
    waits: bool  # whether a barrier comes before it


def levels(plan: Plan) -> list[list[Launch]]:
    """The launches in sets that may overlap: none in a set writes a block that another uses.

    Each launch goes in the earliest set that keeps it behind those that it shares memory with.
    """
    after_write: dict[int, int] = defaultdict(int)  # for each slot, the first level that may read
    after_use: dict[int, int] = defaultdict(int)  # and the first that may write
    result: list[list[Launch]] = []
    for launch in plan.launches:
        uses = list(plan.uses(launch))
        level = max((after_use if writes else after_write)[slot] for slot, writes in uses)
        if level == len(result):
            result.append([])
        result[level].append(launch)
        for slot, writes in uses:
            after_use[slot] = max(after_use[slot], level + 1)
            if writes:
                after_write[slot] = level + 1
    return result


def slices(plan: Plan, launch: Launch, *, waits: bool) -> Iterator[Dispatch]:
    kernel = plan.kernels[launch.kernel]
    columns, rows = kernel.grid
    for own in kernel.sliced(columns):
        yield Dispatch(launch, own, rows, waits and not own.start)


def submissions(plan: Plan, short: int) -> Iterator[list[Dispatch]]:
    """The dispatches, level after level, in batches that are short enough for a watchdog."""
    order = [(x, number == 0) for level in levels(plan) for number, x in enumerate(level)]
    dispatches = [[*slices(plan, launch, waits=waits)] for launch, waits in order]
    by_level = dataclasses.replace(plan, launches=[launch for launch, _ in order])
    return watchdog.submissions(by_level, short, dispatches)
