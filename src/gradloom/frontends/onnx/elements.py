"""ONNX's element types, and the types of tensor that stand for them."""

import reprlib
from typing import Any

import numpy as np

from gradloom.dtypes import DType
from gradloom.errors import DataError

# By their numbers in TensorProto.DataType.
TYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}
_OTHER_NAMES = {4: "uint16", 5: "int16", 8: "string", 12: "uint32", 13: "uint64"}
# Tensors take 64-bit numbers as 32-bit ones, as they do from any array. The host keeps all 64.
_NARROWED = {"float64": "float32", "int64": "int32"}


class UnsupportedError(DataError):
    """The graph may be sound, but needs something that gradloom lacks."""


def type_name(number: int) -> str:
    if number not in TYPE_NAMES:
        name = _OTHER_NAMES.get(number, f"number {reprlib.repr(number)}")
        raise UnsupportedError(f"it uses the element type {name}")
    return TYPE_NAMES[number]


def tensor_type(name: str) -> DType:
    return DType(_NARROWED.get(name, name))


def host_type(name: str) -> np.dtype[Any]:
    return np.dtype(name) if name in _NARROWED else DType(name).numpy
