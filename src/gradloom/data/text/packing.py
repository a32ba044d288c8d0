"""Sequence packing: the chats of a batch share rows, in place of each being padded to its own.

The batch keeps its chats, and attention stays within each of them, so packing changes no result.
Each shape of a batch is compiled once, so all batches take one of a few.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.data.text.chat_encoding import IGNORED, Chat
from gradloom.dtypes import Array

_MOST_SHAPES = 3
_LEAST_SAVING = 0.1  # the share of an epoch's work that makes one more shape worth compiling
_LENGTHS_TRIED = 32
_LENGTH_STEP = 32
# In a row this long, attention costs about as much as the rest of a model.
_LENGTH_THAT_DOUBLES = 4096


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def cost(self) -> float:
        return self.rows * self.length * (1 + self.length / _LENGTH_THAT_DOUBLES)


def first_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """First-fit decreasing: for each row, the positions in `sizes` of what it holds."""
    rows: list[list[int]] = []
    room: list[int] = []
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        row = next((row for row, free in enumerate(room) if sizes[at] <= free), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(at)
        room[row] -= sizes[at]
    return rows


def fits(sizes: Sequence[int], shape: Shape) -> bool:
    return max(sizes) <= shape.length and len(first_fit(sizes, shape.length)) <= shape.rows


def choose_shapes(batches: Sequence[Sequence[int]], padded: Shape, longest_row: int) -> list[Shape]:
    """A few shapes for batches with chats of sizes like these, the cheapest first.

    `padded` has a row for each chat and holds any batch, so it is always the last of them.
    """
    step = _LENGTH_STEP * -(-longest_row // (_LENGTH_STEP * _LENGTHS_TRIED))
    costs_in: dict[Shape, Array] = {}  # of each batch; infinite for one that does not fit
    for length in range(step, longest_row + 1, step):
        needed = np.array(
            [len(first_fit(x, length)) if max(x) <= length else np.inf for x in batches]
        )
        for rows in np.unique(needed[np.isfinite(needed)]).tolist():
            shape = Shape(int(rows), length)
            costs_in[shape] = np.where(needed <= rows, shape.cost, np.inf)
    chosen, costs = [padded], np.full(len(batches), padded.cost)
    while costs_in and len(chosen) <= _MOST_SHAPES:
        best = min(costs_in, key=lambda shape: np.minimum(costs, costs_in[shape]).sum())
        lowered = np.minimum(costs, costs_in[best])
        if lowered.sum() > (1 - _LEAST_SAVING) * costs.sum():
            break
        chosen, costs = [*chosen, best], lowered
    return sorted(chosen, key=lambda shape: shape.cost)


def pack(chats: Sequence[Chat], shape: Shape) -> tuple[tuple[Array, Array], Array]:
    """A decoder's tokens and segments, and targets [rows, length, 2].

    Beside each target stands the number of targets in its chat, by which the loss divides.
    """
    tokens, segments = np.zeros(shape, np.int32), np.full(shape, len(chats), np.int32)
    targets = np.empty((*shape, 2), np.int32)
    targets[:] = IGNORED, 1
    for row, members in enumerate(first_fit([len(chat.tokens) for chat in chats], shape.length)):
        end = 0
        for at in members:
            chat = chats[at]
            start, end = end, end + len(chat.tokens)
            tokens[row, start:end], segments[row, start:end] = chat.tokens, at
            targets[row, start:end, 0] = chat.targets
            targets[row, start:end, 1] = (chat.targets != IGNORED).sum()
    return (tokens, segments), targets
