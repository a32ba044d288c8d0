"""The linear map, the embedding, and one-hot rows."""

from gradloom.checks import checked_count
from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.tensors.ops.arithmetic import as_bias, where
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import checked_indices, gather_rows
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor


@in_float32("input", "weight", "bias")
@fused
def linear(input: TensorLike, weight: TensorLike, bias: TensorLike = None) -> Tensor:
    """[..., in] with weight [out, in] and bias [out]."""
    x, weight = as_tensor(input), as_tensor(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear takes input [..., in] and a weight [out, in], but got shapes {x.shape} and "
            f"{weight.shape}. Make their last axes equal."
        )
    product: Tensor = x @ weight.T
    if bias is None:
        return product
    shift = as_tensor(bias)
    # As in PyTorch, a bias may be stretched to fit the product, but never the reverse.
    lengths = zip(shift.shape[::-1], product.shape[::-1], strict=False)
    if shift.ndim > product.ndim or any(own not in (1, wanted) for own, wanted in lengths):
        raise ShapeError(
            f"linear takes a bias of shape {weight.shape[:1]} for a weight of shape "
            f"{weight.shape}, but got shape {shift.shape}. Give one value for each output, or None."
        )
    return product + as_bias(shift)


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx`, counted from the start."""
    if padding_idx is None:
        return None
    (row,) = whole_numbers("Padding ids", [padding_idx])
    if not -rows <= row < rows:
        raise UsageError(
            f"padding_idx names one of the embedding's {rows} rows, but got {row}. Use an id from "
            f"0 to {rows - 1}."
        )
    return row % rows


@fused
def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of weight [ids, width] that `input` names. Row `padding_idx` gets no gradient."""
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding takes a weight [ids, width], but got shape {weight.shape}.")
    ids = checked_indices(input, IndexKind.TOKEN, len(weight))
    rows, padding = gather_rows(weight, ids), padding_row(padding_idx, len(weight))
    if padding is None:
        return rows
    return with_gradient(
        rows, (rows, lambda gradient, _: where(ids[..., None] == padding, 0, gradient))
    )


@fused
def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """Class ids [...] as int32 rows [..., num_classes], with a 1 at each id.

    -1 stands for the largest id plus one, which a compiled function cannot know.
    """
    ids = as_tensor(tensor)
    classes = max(int(ids.max()), 0) + 1 if num_classes == -1 else num_classes
    ids = checked_indices(ids, IndexKind.LABEL, checked_count("num_classes", classes))
    return (ids[..., None] == arange(classes)).astype("int32")
