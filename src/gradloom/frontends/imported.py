"""What the models that run another framework's graph have in common."""

import base64
import math
import reprlib
from typing import Any, Self

import numpy as np

from gradloom.dtypes import Array, DType, dtype_of
from gradloom.errors import DataError
from gradloom.nn.module import Module

MOST_AXES = 32


class ImportedModel(Module):
    """A model that interprets a foreign graph. A model file holds that graph as JSON."""

    def _graph(self) -> dict[str, Any]:
        """All that `_from_graph` needs, as JSON values."""
        raise NotImplementedError

    @classmethod
    def _from_graph(cls, graph: dict[str, Any]) -> Self:
        """The model, with weights from `nn.initial`. `graph` is not trusted: raise DataError."""
        raise NotImplementedError


def encode_array(array: Array) -> dict[str, Any]:
    """A constant of a graph as JSON values. Its type is one of ours."""
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": dtype_of(array).value, "shape": list(array.shape), "base64": data}


def decode_array(encoded: object) -> Array:
    match encoded:
        case {"dtype": name, "shape": shape, "base64": str(text)}:
            dtype, lengths = decode_dtype(name).numpy, decode_shape(shape)
            try:
                array = np.frombuffer(base64.b64decode(text, validate=True), dtype).reshape(lengths)
            except ValueError:
                raise DataError("a constant's bytes do not fit its shape") from None
            return array.view(np.uint8) != 0 if dtype.kind == "b" else array
    raise DataError(f"{reprlib.repr(encoded)} is not a constant")


def decode_dtype(name: object) -> DType:
    if not isinstance(name, str) or name not in {dtype.value for dtype in DType}:
        raise DataError(f"{reprlib.repr(name)} is not a type of tensor")
    return DType(name)


def decode_shape(shape: object) -> tuple[int, ...]:
    if (
        not isinstance(shape, list)
        or len(shape) > MOST_AXES
        or not all(type(length) is int and 0 <= length < 2**31 for length in shape)
        or math.prod(shape) >= 2**31
    ):
        raise DataError(f"{reprlib.repr(shape)} is not the shape of a tensor")
    return tuple(shape)
