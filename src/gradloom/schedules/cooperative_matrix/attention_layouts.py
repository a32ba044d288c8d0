"""Chooses how many positions a FlashAttention kernel takes at a time."""

import enum
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cooperative_matrix.epilogue import LEAST_STAGING_WORDS
from gradloom.schedules.cooperative_matrix.scores import scores_words
from gradloom.schedules.cooperative_matrix.tiles import CHUNK, tile_words
from gradloom.schedules.cooperative_matrix.tiling import thread_registers
from gradloom.schedules.problems import AttentionShape, round_up

_LARGEST_HEAD = 128
_LONGEST_SIDE = 16  # of an instruction
_OTHER_REGISTERS = 48  # for addresses, and for the fragments that are being multiplied


class Role(enum.Enum):
    """What a kernel computes."""

    FORWARD = enum.auto()
    QUERY_GRADIENT = enum.auto()
    KEY_GRADIENTS = enum.auto()  # of keys and of values


class Layout(NamedTuple):
    """Each of a group's subgroups has `owned` positions, and takes `step` others at a time."""

    subgroups: int
    owned: int
    step: int
    stages: int = 1

    def scores_extent(self, role: Role) -> tuple[int, int]:
        """(queries, keys) of one subgroup in one step."""
        return (self.step, self.owned) if role is Role.KEY_GRADIENTS else (self.owned, self.step)

    def scores_words(self, role: Role) -> int:
        return scores_words(*self.scores_extent(role))

    def stage_words(self, width: int) -> int:
        return 2 * tile_words(self.step, width)

    def words(self, role: Role, width: int) -> int:
        """The memory first brings the owned positions in, and in the end takes the results out."""
        scores = self.subgroups * self.scores_words(role)
        return max(
            tile_words(self.subgroups * self.owned, width),
            self.stages * self.stage_words(width) + scores,
            self.subgroups * LEAST_STAGING_WORDS,
        )


# The fastest on an H100 come first.
LAYOUTS = {
    Role.FORWARD: [Layout(4, 32, 32), Layout(4, 16, 64)],
    Role.QUERY_GRADIENT: [Layout(4, 16, 32)],
    Role.KEY_GRADIENTS: [Layout(4, 16, 32)],
}
_SMALL_LAYOUTS = [Layout(4, 16, 32), Layout(4, 16, 16), Layout(2, 16, 32), Layout(2, 16, 16)]


def padded_width(shape: AttentionShape) -> int:
    """The features that are multiplied. Those past the head's size are zeros."""
    return round_up(shape.size, _LONGEST_SIDE)


def _registers(capabilities: Capabilities, role: Role, layout: Layout, width: int) -> int:
    """An estimate for one thread."""
    products = 1 if role is Role.FORWARD else 2  # each has an owned operand, and a block of scores
    results = 2 if role is Role.KEY_GRADIENTS else 1
    words = layout.owned * (products * (width // 2 + layout.step) + results * width)
    prefetched = layout.step * width // layout.subgroups
    return (words + prefetched) // capabilities.subgroup + _OTHER_REGISTERS


def ranked_layouts(capabilities: Capabilities, role: Role, shape: AttentionShape) -> list[Layout]:
    """Those that the device has room for. Those that would spill registers come last."""
    if capabilities.is_emulated:  # which compiles long kernels very slowly
        return [Layout(2, 16, 16)]
    width, most = padded_width(shape), thread_registers(capabilities)
    usable = [
        x
        for x in dict.fromkeys(LAYOUTS[role] + _SMALL_LAYOUTS)
        if 4 * x.words(role, width) <= capabilities.group_memory
        and x.subgroups * capabilities.subgroup <= capabilities.most_threads
        and x.owned * x.step >= CHUNK * capabilities.subgroup  # each thread has a chunk of scores
    ]
    return sorted(usable, key=lambda x: max(_registers(capabilities, role, x, width), most))


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    has_room = all(ranked_layouts(capabilities, role, shape) for role in Role)
    return shape.size <= _LARGEST_HEAD and has_room
