"""Collects an ONNX graph's nodes and constants, and computes free sizes from the input's shape."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradloom.dtypes import Array, DType
from gradloom.formats.onnx.sizes import BATCH, LENGTH, Size, factors


class Value(NamedTuple):
    """A node's result. A broadcast is put off, since ONNX's maps broadcast by themselves."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType
    held: tuple[Size, ...]  # the shape that `name` has: `shape` with some lengths 1, or ()


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)))


def declaration(name: str, shape: Sequence[Size], dtype: DType) -> onnx.ValueInfoProto:
    labels: dict[Size, str] = {BATCH: "batch", LENGTH: "length"}
    axes = [size if isinstance(size, int) else labels.get(size) for size in shape]
    return helper.make_tensor_value_info(name, element_type(dtype), axes)


class Writer:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.outer_nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._nodes = self.outer_nodes
        self._first_input = inputs[0]
        self._taken = {*inputs, *outputs}
        self._counts: Counter[str] = Counter()
        self._known: dict[Any, str] = {}  # small constants and sizes, which every body can see

    def new_name(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        name = self.new_name(operator.lower())
        self.add_named(operator, inputs, [name], **attributes)
        return name

    def add_named(
        self, operator: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        self._nodes.append(helper.make_node(operator, inputs, outputs, outputs[0], **attributes))

    @contextmanager
    def writing_to(self, nodes: list[onnx.NodeProto]) -> Iterator[None]:
        before, self._nodes = self._nodes, nodes
        try:
            yield
        finally:
            self._nodes = before

    def weight(self, wish: str, array: Array, trains: bool = False) -> str:
        """ONNX does not tell parameters from other tensors, so a note tells `gl.load`."""
        name = self.new_name(wish)
        self.initializers.append(numpy_helper.from_array(array, name))
        self.initializers[-1].doc_string = "parameter" if trains else "fixed"
        return name

    def constant(self, values: Any, dtype: Any) -> str:
        array = np.array(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = self.weight("constant", array)
        return self._known[key]

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of int64."""
        key = ("sizes", *sizes)
        if key not in self._known:
            one, *others = np.array([factors(size) for size in sizes], np.int64).reshape(-1, 4).T
            total = self.constant(one, np.int64)
            with self.writing_to(self.outer_nodes):
                for axes, slopes in zip([(0,), (1,), (0, 1)], others, strict=True):
                    if slopes.any():
                        term = self.constant(slopes, np.int64)
                        for axis in axes:
                            term = self.add("Mul", term, self._free_size(axis))
                        total = self.add("Add", total, term)
            self._known[key] = total
        return self._known[key]

    def size(self, size: Size, dtype: DType) -> str:
        """A scalar."""
        if isinstance(size, int):
            return self.constant(size, dtype.numpy)
        return self.cast(self.add("Squeeze", self.sizes([size])), dtype)

    def _free_size(self, axis: int) -> str:
        if axis not in self._known:
            self._known[axis] = self.add("Shape", self._first_input, start=axis, end=axis + 1)
        return self._known[axis]

    def cast(self, name: str, dtype: DType) -> str:
        return self.add("Cast", name, to=element_type(dtype))

    def count_to(self, limit: str) -> str:
        """0, 1, 2, ... as int32."""
        return self.add("Range", self.constant(0, np.int32), limit, self.constant(1, np.int32))

    def reshape(self, name: str, shape: Sequence[Size]) -> str:
        free = [size for size in shape if not isinstance(size, int)]
        if len(free) == 1 and 0 not in shape:  # as a constant, which runtimes optimise better
            shape = [size if isinstance(size, int) else -1 for size in shape]
        return self.add("Reshape", name, self.sizes(shape), allowzero=int(0 in shape))

    def whole(self, value: Value) -> str:
        """The value in its full shape."""
        if value.held == value.shape:
            return value.name
        return self.add("Expand", value.name, self.sizes(value.shape))
