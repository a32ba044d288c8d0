"""The keys and values of a text's earlier tokens, which later tokens attend to."""

from typing import NamedTuple

from gradloom.dtypes import LARGEST_HALF, DType
from gradloom.nn import Buffer
from gradloom.nn import functional as F
from gradloom.tensors.ops.creation import arange, zeros
from gradloom.tensors.ops.kv_cache import attend_to_cache, write_rows
from gradloom.tensors.tensor import Tensor


class LayerCache(NamedTuple):
    """One attention layer's tables, each [1, key heads, rows, size]."""

    keys: Buffer
    values: Buffer

    @classmethod
    def empty(cls, key_heads: int, rows: int, size: int, dtype: DType) -> "LayerCache":
        shape = (1, key_heads, rows, size)
        return cls(*(Buffer(zeros(shape, dtype.numpy), dtype.numpy) for _ in range(2)))


class Past(NamedTuple):
    """What comes before the tokens that a layer is given."""

    cache: LayerCache
    start: Tensor  # how many tokens
    has_earlier_tokens: bool = True  # if not, the plan need not read the cache at all
    # If set, attention is an ordinary masked one over so many rows, which suits matrix units.
    # Otherwise each query walks just the rows that it sees.
    masked_rows: int | None = None

    def keep(self, key: Tensor, value: Tensor) -> None:
        for table, rows in zip(self.cache, (key, value), strict=True):
            largest = LARGEST_HALF.get(table._node.dtype)
            # An infinity in the cache would make every later token NaN.
            finite = rows if largest is None else rows.clip(-largest, largest)
            table.assign(write_rows(table, finite, self.start))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Keep `key` and `value`, and attend to the rows up to each query's own."""
        self.keep(key, value)
        if self.masked_rows is None:
            return attend_to_cache(query, *self.cache, self.start, scale, window)
        behind = self.start + arange(query.shape[2])[:, None] - arange(self.masked_rows)
        is_seen = behind >= 0 if window is None else (behind >= 0) & (behind < window)
        keys, values = (table[:, :, : self.masked_rows] for table in self.cache)
        return F.scaled_dot_product_attention(
            query, keys, values, is_seen, scale=scale, enable_gqa=True
        )
