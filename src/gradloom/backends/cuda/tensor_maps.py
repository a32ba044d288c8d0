"""Encodes tensor maps, which describe a matrix to Hopper's tensor memory accelerator (TMA)."""

from ctypes import c_uint32, c_uint64

import numpy as np

from gradloom.backends.cuda.driver import Driver
from gradloom.dtypes import Array
from gradloom.kernel.language import TensorMap

_BYTES = 128  # of a CUtensorMap, which the driver also wants aligned
_UINT16 = 1  # a copy needs to know only the size of an element
_NOT_INTERLEAVED = 0
_SWIZZLE_128_BYTES = 3
_FETCH_256_BYTES = 3
_FILL_WITH_ZEROS = 0


def encode_tensor_map(driver: Driver, address: int, tensor_map: TensorMap) -> Array:
    memory = np.zeros(2 * _BYTES, np.uint8)
    encoded = memory[-memory.ctypes.data % _BYTES :][:_BYTES]
    item_size = np.dtype(np.uint16).itemsize
    driver.call(
        "cuTensorMapEncodeTiled",
        encoded.ctypes.data,
        _UINT16,
        len(tensor_map.extent),
        address + tensor_map.offset * item_size,
        (c_uint64 * 2)(*tensor_map.extent),
        (c_uint64 * 1)(tensor_map.row_stride * item_size),
        (c_uint32 * 2)(*tensor_map.tile),
        (c_uint32 * 2)(1, 1),  # every element
        _NOT_INTERLEAVED,
        _SWIZZLE_128_BYTES,
        _FETCH_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    return encoded
