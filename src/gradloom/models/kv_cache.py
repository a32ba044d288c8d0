"""The keys and values of a text's earlier tokens, which later tokens attend to."""

import math
from typing import NamedTuple

import numpy as np

from gradloom.nn import Buffer
from gradloom.tensors.ops.kv_cache import attend_to_cache, write_rows
from gradloom.tensors.tensor import Tensor


class LayerCache:
    """One attention layer's. It learns its shape from the first keys that it is given."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._tables: list[Buffer] = []  # each [batch, key heads, rows, size]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, start: Tensor) -> Tensor:
        """Keep `key` and `value` from row `start` on, and attend to all rows up to each query's."""
        batch, heads, _, size = key.shape
        if not self._tables:
            zeros = np.zeros((batch, heads, self._rows, size), np.float32)
            self._tables = [Buffer(zeros), Buffer(zeros)]
        keys, values = self._tables
        keys.assign(write_rows(keys, key, start))
        values.assign(write_rows(values, value, start))
        return attend_to_cache(query, keys, values, start, 1 / math.sqrt(size))


class Past(NamedTuple):
    """What comes before the tokens that a layer is given."""

    cache: LayerCache
    length: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.cache.attend(query, key, value, self.length)
