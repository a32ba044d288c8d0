"""DLPack, through which other array libraries take a tensor. NumPy writes the capsules."""

import ctypes
from typing import Any

import numpy as np

from gradloom.dtypes import Array, DType, dtype_of

HOST_DEVICE = (1, 0)  # kDLCPU, and its number
_BFLOAT_CODE = 4  # kDLBfloat


class _Header(ctypes.Structure):
    """The start of a DLTensor, which is the start of an unversioned capsule's contents."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def capsule_of(array: Array, max_version: tuple[int, int] | None) -> Any:
    """A capsule that owns `array`."""
    if dtype_of(array) is not DType.BFLOAT16:
        # Before version 1, a capsule cannot say that it may be written, so NumPy assumes not.
        is_versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
        return array.__dlpack__(max_version=max_version) if is_versioned else array.__dlpack__()
    # NumPy does not know bfloat16, so it exports the bits, and the type is then corrected.
    capsule = array.view("uint16").__dlpack__()
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    _Header.from_address(address).type_code = _BFLOAT_CODE
    return capsule
