"""The checksum of a model file, which covers its description and all of its tensors.

The hash is XXH3 with 128 bits, which runs about as fast as memory is read. It finds damage and
edits, but is no signature: anyone can compute it for a file of their own.
"""

from collections.abc import Mapping

import numpy as np
import xxhash

from gradloom.dtypes import Array

# A description is hashed with this in the place of its own checksum.
BLANK = "0" * 32


def tensor_digest(array: Array) -> bytes:
    """Each tensor is hashed by itself, so a reader may take them in any order and keep none."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def checksum(description: str, digests: Mapping[str, bytes]) -> str:
    tensors = b"".join(digests[name] for name in sorted(digests))
    return xxhash.xxh3_128_hexdigest(description.encode() + tensors)


def with_checksum(description: str, arrays: Mapping[str, Array]) -> str:
    """Fill in the checksum, which is the last BLANK in `description`."""
    start, _, end = description.rpartition(BLANK)
    digests = {name: tensor_digest(array) for name, array in arrays.items()}
    return start + checksum(description, digests) + end


def matches(description: str, stored: str, digests: Mapping[str, bytes]) -> bool:
    start, _, end = description.rpartition(stored)
    return checksum(start + BLANK + end, digests) == stored
