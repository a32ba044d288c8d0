"""Chooses how many positions a FlashAttention kernel takes at a time."""

import enum
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cooperative_matrix.epilogue import LEAST_BUFFER_WORDS
from gradloom.schedules.cooperative_matrix.scores import scores_words
from gradloom.schedules.cooperative_matrix.tiles import CHUNK, tile_words
from gradloom.schedules.cooperative_matrix.tiling import LONGEST_SIDE, emulated_side
from gradloom.schedules.problems import AttentionShape, round_up

_LARGEST_HEAD = 128
# For addresses, and for the fragments that are being multiplied. Where several threads hold each
# element, as in RDNA3, the compiler needs far more to load fragments and to transpose them.
_OTHER_REGISTERS, _OTHER_REGISTERS_WITH_COPIES = 32, 128


class Role(enum.Enum):
    """What a kernel computes."""

    FORWARD = enum.auto()
    QUERY_GRADIENT = enum.auto()
    KEY_GRADIENTS = enum.auto()  # of keys and of values

    @property
    def products(self) -> int:
        """How many make a block of scores from an owned operand: S, and on the way back dP."""
        return 1 if self is Role.FORWARD else 2


class Layout(NamedTuple):
    """Each of a group's subgroups has `owned` positions, and takes `step` others at a time.

    With two `stages` of tiles in shared memory (double buffering), a step needs only one barrier.
    """

    subgroups: int
    owned: int
    step: int
    stages: int = 1
    reloads_own: bool = False  # the owned operands stay in shared memory, to spare registers

    def scores_extent(self, role: Role) -> tuple[int, int]:
        """(queries, keys) of one subgroup in one step."""
        return (self.step, self.owned) if role is Role.KEY_GRADIENTS else (self.owned, self.step)

    def scores_words(self, role: Role) -> int:
        return scores_words(*self.scores_extent(role))

    def stage_words(self, width: int) -> int:
        return 2 * tile_words(self.step, width)

    def own_words(self, role: Role, width: int) -> int:
        """For the owned operands that stay in shared memory, which come first in it."""
        return self.reloads_own * role.products * tile_words(self.subgroups * self.owned, width)

    def words(self, role: Role, width: int) -> int:
        """The memory also brings the owned positions in, and in the end takes the results out."""
        scores = self.subgroups * self.scores_words(role)
        return max(
            tile_words(self.subgroups * self.owned, width),
            self.own_words(role, width) + self.stages * self.stage_words(width) + scores,
            self.subgroups * LEAST_BUFFER_WORDS,
        )


# The fastest on an H200 comes first. The others need fewer registers, or less shared memory.
LAYOUTS = (
    Layout(4, 16, 32, stages=2),
    Layout(4, 16, 32),
    Layout(4, 16, 16),
    Layout(4, 16, 32, reloads_own=True),
    Layout(4, 16, 16, reloads_own=True),
    Layout(2, 16, 32),
    Layout(2, 16, 16),
    Layout(2, 16, 16, reloads_own=True),
)


def padded_width(shape: AttentionShape) -> int:
    """The features that are multiplied. Those past the head's size are zeros."""
    return round_up(shape.size, LONGEST_SIDE)


def _registers(capabilities: Capabilities, role: Role, layout: Layout, width: int) -> int:
    """An estimate for one thread."""
    copies, results = capabilities.operand_copies, 2 if role is Role.KEY_GRADIENTS else 1
    operand = 0 if layout.reloads_own else width // 2 * copies
    words = layout.owned * (role.products * (operand + layout.step) + results * width)
    fetched = layout.step * width // layout.subgroups
    others = _OTHER_REGISTERS if copies == 1 else _OTHER_REGISTERS_WITH_COPIES
    return (words + fetched) // capabilities.subgroup + others


def ranked_layouts(capabilities: Capabilities, role: Role, shape: AttentionShape) -> list[Layout]:
    """Those that the device has room for. Those that would spill registers come last."""
    if capabilities.is_emulated:
        return [Layout(2, emulated_side(capabilities), emulated_side(capabilities))]
    width, most = padded_width(shape), capabilities.thread_registers
    usable = [
        x
        for x in LAYOUTS
        if 4 * x.words(role, width) <= capabilities.group_memory
        and x.subgroups * capabilities.subgroup <= capabilities.most_threads
        and x.owned * x.step >= CHUNK * capabilities.subgroup  # each thread has a chunk of scores
    ]
    return sorted(usable, key=lambda x: max(_registers(capabilities, role, x, width), most))


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    has_room = all(ranked_layouts(capabilities, role, shape) for role in Role)
    return shape.size <= _LARGEST_HEAD and has_room
