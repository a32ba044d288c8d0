"""The linear layer, the embedding, and changes of shape."""

import math
from collections.abc import Sequence

from gradloom.errors import ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_size
from gradloom.nn.functional.dense import padding_row
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


class Linear(Module):
    """[..., in_features] to [..., out_features], with a weight [out_features, in_features]."""

    _argument_names = ("in_features", "out_features", "bias")

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = checked_size(self, "in_features", in_features)
        self.out_features = checked_size(self, "out_features", out_features)
        bound = 1 / math.sqrt(self.in_features)
        self.weight = initial.uniform((self.out_features, self.in_features), bound)
        self.bias = initial.uniform((self.out_features,), bound) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        out_features, in_features = self.weight.shape
        if x.shape[-1:] != (in_features,):
            if x.ndim > 2 and math.prod(x.shape[1:]) == in_features:
                remedy = "Put nn.Flatten() before it."
            elif x.ndim == 0 or in_features == 1 == x.ndim:
                remedy = "Add an axis for the features with x[..., None]."
            else:
                remedy = f"Use nn.Linear({x.shape[-1]}, {out_features})."
            raise ShapeError(
                f"{type(self).__name__} expects {in_features} input features, but got shape "
                f"{x.shape}. {remedy}"
            )
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    """Integer ids [...] to their rows of the weight, [..., embedding_dim].

    The row `padding_idx` starts as zeros, and gets no gradient.
    """

    _argument_names = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = checked_size(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checked_size(self, "embedding_dim", embedding_dim)
        self.padding_idx = padding_row(padding_idx, self.num_embeddings)
        shape = (self.num_embeddings, self.embedding_dim)
        self.weight = initial.normal(shape, 1.0, zero_row=self.padding_idx)

    def forward(self, input: TensorLike) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`, both included."""

    _argument_names = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = whole_numbers("Flatten's axes", (start_dim, end_dim))

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        first, last = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < x.ndim:
            raise ShapeError(
                f"{type(self).__name__} expects an input with axes {self.start_dim} to "
                f"{self.end_dim}, but got shape {x.shape}. Add a batch axis with x[None], or "
                "change start_dim and end_dim."
            )
        joined = math.prod(x.shape[first : last + 1])
        return x.reshape((*x.shape[:first], joined, *x.shape[last + 1 :]))


class Reshape(Module):
    """Gives each example this shape, one of whose lengths may be -1. The batch axis stays."""

    _argument_names = ("shape",)

    def __init__(self, shape: int | Sequence[int], *more: int) -> None:
        self.shape = whole_numbers("Reshape's lengths", (shape, *more) if more else shape)
        if self.shape.count(-1) > 1 or any(length < 1 and length != -1 for length in self.shape):
            raise UsageError(
                f"Reshape takes lengths from 1 up, and at most one -1, but got {self.shape}. "
                "Leave out the batch axis."
            )

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        shape = [size // known if length == -1 else length for length in self.shape]
        if x.ndim == 0 or math.prod(shape) != size:
            raise ShapeError(
                f"{type(self).__name__} expects a batch of examples that fit {self.shape}, but "
                f"got shape {x.shape}, with {size} elements in each. Give lengths whose product "
                f"is {size}, and leave out the batch axis."
            )
        return x.reshape(len(x), *shape)
