"""Turns the rows of ggml's tensor types into our packed matrices, and back.

A block of Q8_0 is a float16 scale and 32 int8 levels. A block of Q4_0 is a float16 scale and 16
bytes: the low nibble of byte j is weight j, and the high nibble is weight j + 16, each with 8
added. Our "q8" and "q4" hold the same numbers, with the scales in an array of their own.
"""

import reprlib
from collections.abc import Sequence

import numpy as np

from gradloom.dtypes import Array
from gradloom.formats.huggingface.configs import UnsupportedError
from gradloom.graph.attributes import NIBBLE_ZERO
from gradloom.models import matrices
from gradloom.models.quantisation import packed_nibbles

TYPE_OF_FORMAT = {"f32": "F32", "bf16": "BF16", "f16": "F16", "q8": "Q8_0", "q4": "Q4_0"}
FLOAT_FORMATS = {"F32": "f32", "BF16": "bf16", "F16": "f16"}
BLOCK_SIZE = 32

_SCALE_BYTES = 2
# The types whose blocks are a scale and 32 levels that fit into int8, so that "q8" loses nothing.
_WITHIN_Q8 = ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL")
_WEIGHTS_AT_ONCE = 2**22  # which bounds the float32 copy of a large matrix


def floats(rows: Array, type: str) -> Array:
    """The weights in `rows`, which are bytes. Floats keep their width."""
    import gguf

    if type in FLOAT_FORMATS:
        return rows.view(matrices.FORMATS[FLOAT_FORMATS[type]].dtype.numpy)
    try:
        with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale may be anything
            values: Array = gguf.dequantize(rows, gguf.GGMLQuantizationType[type])
    except NotImplementedError:
        raise UnsupportedError(f"it has tensors of the type {reprlib.repr(type)}") from None
    return values


def fill_packed(layer: matrices.Packed, pieces: Sequence[tuple[Array, str]]) -> None:
    """`pieces` are (rows of bytes, type), which together are the layer's rows."""
    step = max(1, _WEIGHTS_AT_ONCE // layer.shape[1])
    converted = (
        _converted(rows[at : at + step], type, layer.format)
        for rows, type in pieces
        for at in range(0, len(rows), step)
    )
    layer.hold(*map(np.concatenate, zip(*converted, strict=True)))


def _converted(rows: Array, type: str, format: str) -> tuple[Array, ...]:
    if not ((format == "q8" and type in _WITHIN_Q8) or (format, type) == ("q4", "Q4_0")):
        return matrices.packed(floats(rows, type), format)
    import gguf

    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = rows.reshape(len(rows), -1, block_bytes).copy()
    scales = blocks[..., :_SCALE_BYTES].view("<f2")[..., 0].copy()
    if type == "Q8_0":
        levels = blocks[..., _SCALE_BYTES:].view(np.int8)
    elif type == "Q4_0":
        pairs = blocks[..., _SCALE_BYTES:]
        levels = np.concatenate([pairs & 15, pairs >> 4], -1).view(np.int8) - NIBBLE_ZERO
    else:  # with scales of one, the weights are the levels
        blocks[..., :_SCALE_BYTES] = np.ones(1, "<f2").view(np.uint8)
        levels = floats(blocks.reshape(rows.shape), type).astype(np.int8)
    levels = levels.reshape(len(rows), -1)
    return packed_nibbles(levels) if format == "q4" else levels, scales


def as_rows(elements: Array, scales: Array | None = None) -> Array:
    """The bytes of each row in ggml's layout, of what `matrices.packed` gives."""
    data = np.ascontiguousarray(elements).view(np.uint8)
    if scales is None:
        return data
    data = data.reshape(*scales.shape, -1)
    if elements.dtype != np.int8:
        nibbles = np.stack([data & 15, data >> 4], -1).reshape(*scales.shape, 2, -1)
        data = nibbles[..., 0, :] | nibbles[..., 1, :] << 4
    scale_bytes = np.ascontiguousarray(scales)[..., None].view(np.uint8)
    return np.concatenate([scale_bytes, data], -1).reshape(len(elements), -1)
