"""A language model's matrices in fewer than 32 bits, and low-rank adapters beside them."""

import math

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array, DType
from gradloom.errors import UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.models.recomputation import is_recomputing
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.tensors.ops.indexing import checked_indices, gather_rows
from gradloom.tensors.ops.packed import Packing, unpack
from gradloom.tensors.ops.shapes import recomputed
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor

PACKINGS = {"bf16": Packing.BFLOAT16, "f16": Packing.FLOAT16, "int8": Packing.INT8}
FORMATS = ("f32", *PACKINGS)

# GPT-2's start: weights from a normal distribution with this deviation, and biases of zero.
DEVIATION = 0.02
_LARGEST_INT8 = 127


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


def encoded(values: Array, format: str) -> Array:
    """float32 as the nearest "bf16" or "f16", each given as its 16 bits."""
    if format == "f16":
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        if np.isinf(halves).any():
            raise UsageError(
                f"A weight of {np.abs(values).max():g} is too large for f16. Use bf16 or f32."
            )
        return halves.view(np.uint16)
    bits = values.view(np.uint32)
    rounded: Array = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16  # ties go to the even one
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def decoded(elements: Array, format: str) -> Array:
    """The inverse of `encoded`. float32 stays as it is."""
    if format == "bf16":
        bits: Array = np.left_shift(elements, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return elements.view(np.float16).astype(np.float32) if format == "f16" else elements


class Packed(nn.Module):
    """A frozen matrix of 16-bit numbers, or of 8-bit ones with a scale for each row."""

    _argument_names = ("shape", "format")

    def __init__(self, shape: tuple[int, ...], format: str) -> None:
        """It has no values until it is filled."""
        self.shape, self.format = shape, format
        with initial.shapes_only():
            count = -(-math.prod(shape) // PACKINGS[format].per_word)
            self.words = initial.buffer((count,), 0, DType.INT32)
            self.scales = initial.buffer(shape[:1], 0) if format == "int8" else None

    def fill(self, values: Array) -> None:
        if self.format != "int8":
            self.fill_with_elements(encoded(values, self.format))
            return
        scales = np.maximum(values.max(1), -values.min(1)) / _LARGEST_INT8
        levels = values / np.where(scales == 0, 1, scales)[:, None]
        self.fill_with_elements(np.rint(levels, out=levels).astype(np.int8))
        self.scales = nn.Buffer(scales)

    def fill_with_elements(self, elements: Array) -> None:
        data = elements.reshape(-1).view(np.uint8)
        if spare := -len(data) % 4:
            data = np.pad(data, (0, spare))
        self.words = nn.Buffer(data.view(np.int32))

    def elements(self) -> Array:
        stored = self.words.numpy().view(np.int8 if self.format == "int8" else np.uint16)
        return stored[: math.prod(self.shape)].reshape(self.shape)

    def values(self) -> Array:
        if self.scales is None:
            return decoded(self.elements(), self.format)
        scaled: Array = self.elements() * self.scales.numpy()[:, None]
        return scaled

    def _unpacked(self, words: Tensor) -> Tensor:
        return unpack(words, PACKINGS[self.format], self.shape)


class PackedEmbedding(Packed):
    @fused
    def forward(self, input: TensorLike) -> Tensor:
        ids = checked_indices(input, IndexKind.TOKEN, self.shape[0])
        rows = gather_rows(self._unpacked(self.words), ids)
        if self.scales is None:
            return rows
        return rows * gather_rows(as_tensor(self.scales), ids)[..., None]


class PackedLinear(Packed):
    bias: nn.Parameter | None = None

    @fused
    def forward(self, input: TensorLike) -> Tensor:
        # Tensor cores multiply a copy of the matrix. Each product makes its own, since one that
        # several shared would be kept from the first to the last, and double the model's size.
        x, words = as_tensor(input), as_tensor(self.words)
        if is_recomputing():
            words = recomputed(words)
        output = with_gradient(
            F.linear(x, self._unpacked(words)),
            (x, lambda gradient, _: gradient @ self._unpacked(recomputed(words))),
        )
        if self.scales is not None:
            output = output * self.scales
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


def fill(layer: nn.Module, elements: Array, format: str = "f32") -> None:
    """Give a plain or packed layer the matrix `elements`, which is in `format`."""
    if not isinstance(layer, Packed):
        vars(layer)["weight"] = nn.Parameter(decoded(elements, format))
    elif layer.format == format:
        layer.fill_with_elements(elements)
    else:
        layer.fill(decoded(elements, format))


def like(layer: nn.Module, format: str) -> nn.Module:
    """A layer of the same kind, shape and bias, whose matrix is in `format` and has no values."""
    rows, columns = shape = shape_of(layer)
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
    for name in ("words", "scales") if isinstance(original, Packed) else ("weight",):
        setattr(layer, name, getattr(original, name))


def _weight_of(layer: nn.Module) -> nn.Parameter:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise UsageError(
            f"The model has a {type(layer).__name__} in the place of a Linear or an Embedding. "
            "Use it with the layers that it was built with."
        )
    return layer.weight
