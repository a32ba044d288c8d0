"""Layers that exist only to repeat what a predecessor does. Model files store their names."""

from gradloom.errors import ShapeError
from gradloom.nn.checks import checked_size
from gradloom.nn.module import Module
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import floor
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor


@fused
def as_ids(input: TensorLike) -> Tensor:
    """JavaScript has only floats, so ids often come as such. One with a fraction becomes -1."""
    ids = as_tensor(input)
    return where(ids == floor(ids), ids, -1).astype("int32") if ids.dtype == "float32" else ids


class NeurexIds(Module):
    """Rows of `length` token ids, as integers."""

    _argument_names = ("length",)

    def __init__(self, length: int) -> None:
        self.length = checked_size(self, "length", length)

    def forward(self, input: TensorLike) -> Tensor:
        ids = as_ids(input)
        if ids.shape[1:] != (self.length,):
            raise ShapeError(
                f"{type(self).__name__} expects token ids [batch, {self.length}], but got shape "
                f"{ids.shape}. Cut each row to that length, or pad its end with 0."
            )
        return ids


class NeurexFirstValues(Module):
    """Keeps the first `count` of each row's `width` values."""

    _argument_names = ("width", "count")

    def __init__(self, width: int, count: int) -> None:
        self.width = checked_size(self, "width", width)
        self.count = checked_size(self, "count", count)

    def forward(self, input: TensorLike) -> Tensor:
        rows = as_tensor(input)
        if rows.shape[1:] != (self.width,):
            raise ShapeError(
                f"{type(self).__name__} expects rows [batch, {self.width}], but got shape "
                f"{rows.shape}. Flatten each example."
            )
        return rows[:, : self.count]
