"""A language model's matrices in fewer than 32 bits, and low-rank adapters beside them."""

import math
from typing import NamedTuple

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array, DType, as_array
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.graph.attributes import NIBBLES, IndexKind
from gradloom.graph.meaning import dequantised
from gradloom.models.quantisation import to_4_bits, to_8_bits
from gradloom.models.recomputation import is_recomputing
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.loading import EarlierForm
from gradloom.tensors.ops.indexing import checked_indices, gather_rows
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import recomputed
from gradloom.tensors.record import TensorLike, fused, record, with_gradient
from gradloom.tensors.tensor import Tensor


class Format(NamedTuple):
    """How a matrix is stored. Model files rely on these values, so none may change."""

    dtype: DType
    group_size: int | None = None  # of integers: how many neighbours in a row share a scale
    scale_type: DType = DType.FLOAT32


FORMATS = {
    "f32": Format(DType.FLOAT32),
    "bf16": Format(DType.BFLOAT16),
    "f16": Format(DType.FLOAT16),
    "int8": Format(DType.INT8, group_size=64),
    # These two hold exactly what GGUF's Q4_0 and Q8_0 hold. A word of q4 has eight weights.
    "q4": Format(DType.INT32, 32, DType.FLOAT16),
    "q8": Format(DType.INT8, 32, DType.FLOAT16),
}
# What a whole model can be kept in. `like` says which format each of its matrices then has.
WEIGHTS = ("f32", "bf16", "f16", "int8", "q8", "q4")

# GPT-2's start: weights from a normal distribution with this deviation, and biases of zero.
DEVIATION = 0.02


def linear(inputs: int, outputs: int, deviation: float = DEVIATION, bias: bool = True) -> nn.Linear:
    with initial.shapes_only():
        layer = nn.Linear(inputs, outputs, bias)
    layer.weight = initial.normal((outputs, inputs), deviation)
    if bias:
        layer.bias = initial.constant((outputs,), 0)
    return layer


def embedding(rows: int, width: int) -> nn.Embedding:
    with initial.shapes_only():
        layer = nn.Embedding(rows, width)
    layer.weight = initial.normal((rows, width), DEVIATION)
    return layer


def rounded(values: Array, format: str) -> Array:
    """The nearest floats in `format`. An array that has its type already is not copied."""
    dtype = FORMATS[format].dtype
    elements = as_array(values, dtype)
    if dtype is DType.FLOAT16 and elements is not values and np.isinf(elements).any():
        largest = float(np.abs(values).max())
        raise UsageError(f"A weight of {largest:g} is too large for f16. Use bf16 or f32.")
    return elements


def packed(values: Array, format: str, energy: Array | None = None) -> tuple[Array, ...]:
    """The elements of a matrix of floats in `format`, followed by their scales if it has any.

    `energy` guides the rounding to 4 bits; see importance.py.
    """
    dtype, group_size, scale_type = FORMATS[format]
    if group_size is None:
        return (rounded(values, format),)
    if dtype is DType.INT32:
        return to_4_bits(values, group_size, energy)
    return to_8_bits(values, _group_count(values.shape[1], group_size), scale_type)


def _group_count(columns: int, group_size: int) -> int:
    """A row that does not divide into groups of this size is one group."""
    return 1 if columns % group_size else columns // group_size


def _dequantised(elements: Tensor, scales: Tensor | None) -> Tensor:
    """The float32 weights of elements [..., columns] and scales [..., groups].

    The compiler computes them inside the loads of the kernel that uses them, and never stores them.
    """
    if scales is None:
        return elements.astype("float32")
    operands = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1])._node for x in (elements, scales))
    weights = record(build.dequantise(*operands))
    return weights.reshape(*elements.shape[:-1], weights.shape[-1])


class Packed(nn.Module):
    """A frozen matrix of 16-bit floats, or of integers with a scale for each group in a row."""

    _argument_names = ("shape", "format")

    def __init__(self, shape: tuple[int, ...], format: str) -> None:
        """It has no values until it is filled."""
        self.shape, self.format = shape, format
        (rows, columns), (dtype, group_size, scale_type) = shape, FORMATS[format]
        self.group_scales: nn.Buffer | None = None
        with initial.shapes_only():
            stored = columns // NIBBLES if dtype is DType.INT32 else columns
            self.elements = initial.buffer((rows, stored), 0, dtype)
            if group_size is not None:
                groups = _group_count(columns, group_size)
                self.group_scales = initial.buffer((rows, groups), 0, scale_type)

    def fill(self, values: Array) -> None:
        """`values` are floats of any width."""
        self.hold(*packed(values, self.format))

    def hold(self, elements: Array, scales: Array | None = None) -> None:
        """Take elements and scales that are in this format already."""
        self.elements = nn.Buffer(elements, elements.dtype)
        if scales is not None:
            self.group_scales = nn.Buffer(scales, scales.dtype)

    def values(self) -> Array:
        """The matrix as float32."""
        if self.group_scales is None:
            return self.elements.numpy().astype(np.float32)
        return dequantised(self.elements.numpy(), self.group_scales.numpy())

    def _earlier_forms(self) -> dict[str, EarlierForm]:
        """The first release kept the elements' bytes in int32 words, and one scale for each row."""
        if FORMATS[self.format].scale_type is not DType.FLOAT32:
            return {}
        dtype, size = FORMATS[self.format].dtype, math.prod(self.shape)

        def from_words(words: Array) -> Array:
            return np.ascontiguousarray(words).view(dtype.numpy)[:size].reshape(self.shape)

        word_count = math.ceil(size * dtype.size / 4)
        forms = {"elements": EarlierForm("words", (word_count,), DType.INT32, from_words)}
        if self.group_scales is not None:
            rows, groups = self.group_scales.shape
            forms["group_scales"] = EarlierForm(
                "scales", (rows,), DType.FLOAT32, lambda scales: scales[:, None].repeat(groups, 1)
            )
        return forms


class PackedEmbedding(Packed):
    @fused
    def forward(self, input: TensorLike) -> Tensor:
        ids = checked_indices(input, IndexKind.TOKEN, self.shape[0])
        scales = None if self.group_scales is None else gather_rows(self.group_scales.detach(), ids)
        return _dequantised(gather_rows(self.elements.detach(), ids), scales)


class PackedLinear(Packed):
    bias: nn.Parameter | None = None

    @fused
    def forward(self, input: TensorLike) -> Tensor:
        x, elements = as_float(input), self.elements.detach()
        scales = None if self.group_scales is None else self.group_scales.detach()

        def matrix(is_repeat: bool) -> Tensor:
            # Matrix units that lack the elements' type multiply a copy. Each product makes its own,
            # since a shared one would be kept from the first to the last, and double the model.
            return _dequantised(recomputed(elements) if is_repeat else elements, scales)

        output = with_gradient(
            F.linear(x, matrix(is_recomputing())), (x, lambda gradient, _: gradient @ matrix(True))
        )
        return output if self.bias is None else output + self.bias


class Adapted(nn.Module):
    """A frozen layer plus a trained product of low rank (LoRA: Hu and others, 2021)."""

    _argument_names = ("scale",)

    def __init__(self, base: nn.Module, rank: int, alpha: float) -> None:
        outputs, inputs = shape_of(base)
        self.base, self.scale = base, alpha / rank
        self.down = initial.uniform((rank, inputs), 1 / math.sqrt(inputs))
        self.up = initial.constant((outputs, rank), 0)  # so the model starts as it was

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x) + F.linear(F.linear(x, self.down) * self.scale, self.up)
        return output


def shape_of(layer: nn.Module) -> tuple[int, ...]:
    """[out, in], or an embedding's [ids, width]."""
    if isinstance(layer, Adapted):
        return shape_of(layer.base)
    return layer.shape if isinstance(layer, Packed) else _weight_of(layer).shape


def values_of(layer: nn.Module) -> Array:
    """The matrix that the layer applies, as float32, with its adapter merged in."""
    if isinstance(layer, Adapted):
        merged: Array = values_of(layer.base) + layer.scale * layer.up.numpy() @ layer.down.numpy()
        return merged
    return layer.values() if isinstance(layer, Packed) else _weight_of(layer).numpy()


def fill(layer: nn.Module, values: Array) -> None:
    """Give a plain or packed layer a matrix of floats of any width."""
    if isinstance(layer, Packed):
        layer.fill(values)
    else:
        vars(layer)["weight"] = nn.Parameter(values)


def like(layer: nn.Module, format: str, *, is_sensitive: bool = False) -> nn.Module:
    """A layer of the same kind, shape and bias, whose matrix is in `format` and has no values.

    In place of 4 bits it gets 8 if it `is_sensitive`, or if its rows do not divide into groups.
    """
    rows, columns = shape = shape_of(layer)
    if format in ("q4", "q8"):
        is_whole = columns % (FORMATS[format].group_size or 1) == 0
        format = "int8" if not is_whole else "q8" if is_sensitive else format
    with initial.shapes_only():
        if isinstance(layer, nn.Embedding | PackedEmbedding):
            return (
                nn.Embedding(rows, columns) if format == "f32" else PackedEmbedding(shape, format)
            )
        new = nn.Linear(columns, rows, False) if format == "f32" else PackedLinear(shape, format)
    new.bias = vars(layer).get("bias")
    return new


def tie(layer: nn.Module, original: nn.Module) -> None:
    """Make `layer` use the very matrix that `original` has."""
    for name in ("elements", "group_scales") if isinstance(original, Packed) else ("weight",):
        setattr(layer, name, getattr(original, name))


def _weight_of(layer: nn.Module) -> nn.Parameter:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise UsageError(
            f"The model has a {type(layer).__name__} in the place of a Linear or an Embedding. "
            "Use it with the layers that it was built with."
        )
    return layer.weight
