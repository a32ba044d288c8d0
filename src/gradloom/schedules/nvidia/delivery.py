"""Has Hopper's tensor memory accelerator bring the tiles of a product, and waits for them."""

from collections.abc import Sequence

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Address
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.product import Load, Product
from gradloom.schedules.nvidia.tiles import PANEL, tile_words

_MAILBOX_WORDS = 2


class Mailboxes:
    """A row of them in shared memory."""

    def __init__(self, builder: Builder, length: int) -> None:
        self._builder, self._length = builder, length
        self._memory = builder.array(length * _MAILBOX_WORDS)

    def at(self, number: Index) -> Address:
        return self._builder.address(self._memory, number * _MAILBOX_WORDS)

    def open(self, senders: int) -> None:
        for number in range(self._length):
            ptx.open_mailbox(self.at(Index(number)), senders)

    def wait(self, number: Index, turn: Index) -> None:
        """Until one has been complete in that turn. Turn -1 is over from the start."""
        ptx.wait_at_mailbox(self.at(number), self._builder.integer(turn % 2))


def _tile_map(load: Load) -> Address:
    assert load.source.factor.tile_map is not None
    return load.tile.builder.address(load.source.factor.tile_map((PANEL, load.tile.rows)), ZERO)


def adopt_tile_maps(product: Product) -> None:
    for load in product.loads(product.place(ZERO), ZERO, ZERO):
        ptx.adopt_tile_map(_tile_map(load))


def order_tiles(loads: Sequence[Load], mailbox: Address) -> None:
    """One thread orders them, a panel at a time. The mailbox is complete when all are there."""
    ptx.expect_bytes(mailbox, sum(4 * tile_words(x.tile.outer, x.tile.depth) for x in loads))
    for load in loads:
        tile, builder = load.tile, load.tile.builder
        row, column = (load.depth, load.outer) if tile.is_transposed else (load.outer, load.depth)
        for panel in range(tile.columns // PANEL):
            ptx.start_tile_copy(
                builder.address(tile.memory, tile.origin + panel * tile.panel_words),
                _tile_map(load),
                builder.integer(column + panel * PANEL),
                builder.integer(row),
                mailbox,
            )
