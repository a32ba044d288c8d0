"""The values of a file's tensors, which may lie in other files of its folder."""

import math
import os
import reprlib
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx

from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.frontends.onnx.elements import host_type, type_name

# Several tensors may name the same bytes, and a function's constants are made for each call. All
# the arrays together may be this many times as large as the files, beyond a small allowance.
_MOST_GROWTH = 8  # An int64 may be stored in one byte.
_ALLOWANCE = 2**26


class Arrays:
    def __init__(self, model_path: Path) -> None:
        self._folder = model_path.parent
        # A hub's cache keeps each file under another name in one folder, and links to them.
        self._allowed = self._folder.resolve(), model_path.resolve().parent
        self._sizes = {model_path: model_path.stat().st_size}
        self._bytes_made = 0

    def read(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = host_type(type_name(tensor.data_type)), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise DataError(f"the tensor {reprlib.repr(tensor.name)} has a negative length")
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return self.counted(onnx.numpy_helper.to_array(tensor))
            count = math.prod(shape)
            path, offset = self._locate(tensor, count * dtype.itemsize)
            return self.counted(np.fromfile(path, dtype, count, offset=offset).reshape(shape))
        except DataError:
            raise
        except ValueError:
            raise DataError(
                f"the tensor {reprlib.repr(tensor.name)} does not hold what its shape says"
            ) from None

    def counted(self, array: Array) -> Array:
        self._bytes_made += array.nbytes
        if self._bytes_made > _MOST_GROWTH * sum(self._sizes.values()) + _ALLOWANCE:
            raise DataError(f"its tensors are more than {_MOST_GROWTH} times as large as its files")
        return array

    def _locate(self, tensor: onnx.TensorProto, length: int) -> tuple[Path, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        shown = reprlib.repr(location)
        path = Path(os.path.realpath(self._folder / location))
        written = PureWindowsPath(location)  # It knows both kinds of slash, and drives.
        is_inside = any(path.is_relative_to(folder) for folder in self._allowed)
        if written.anchor or ".." in written.parts or not is_inside:
            raise DataError(f"its external data {shown} is outside the model's folder")
        if not path.is_file():
            raise DataError(f"its external data {shown} is not a file beside it")
        self._sizes[path] = path.stat().st_size
        offset = int(entries.get("offset") or 0)
        if int(entries.get("length") or length) != length or offset < 0:
            raise ValueError
        if offset + length > self._sizes[path]:
            raise DataError(f"its external data {shown} is cut short")
        return path, offset
