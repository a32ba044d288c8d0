"""What is measured on each batch: the loss, and metrics by name or as functions."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from gradloom.errors import ShapeError, UsageError
from gradloom.tensors.tensor import Tensor
from gradloom.train.arguments import accepts

# (output, target) -> the mean over the batch, as a tensor with one element.
MeanFunction: TypeAlias = Callable[..., Any]


class Measure(NamedTuple):
    """One batch's share of a mean: over many batches it is sum(total) / sum(weight)."""

    total: Tensor
    weight: Tensor | int


# (output, target, rows) -> the batch's measure.
Metric: TypeAlias = Callable[[Any, Any, int], Measure]


def accuracy(output: Tensor, target: Tensor | None, rows: int) -> Measure:
    """The share of labels that have the largest logit. Negative labels are padding."""
    if target is None:
        raise UsageError("Accuracy needs targets, but the data is (x, None).")
    has_classes = output.ndim >= 2 and output.shape[-1] >= 2
    if not has_classes or target.shape not in (output.shape[:-1], output.shape):
        raise ShapeError(
            "Accuracy takes logits [rows, ..., classes] of two classes or more, with class ids "
            f"[rows, ...] or one-hot targets, but got shapes {output.shape} and {target.shape}."
        )
    labels = target.argmax(-1) if target.shape == output.shape else target
    return Measure((output.argmax(-1) == labels).sum(), (labels >= 0).sum())


_BY_NAME: dict[str, Metric] = {"accuracy": accuracy}


def resolve_metrics(metrics: Iterable[str | MeanFunction] | None) -> dict[str, Metric]:
    resolved: dict[str, Metric] = {}
    for entry in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ():
        if callable(entry):
            name, metric = getattr(entry, "__name__", type(entry).__name__), _of_means(entry)
        elif isinstance(entry, str) and entry in _BY_NAME:
            name, metric = entry, _BY_NAME[entry]
        else:
            raise UsageError(
                f"A metric is {', '.join(map(repr, _BY_NAME))} or a function of (output, target), "
                f"but got {entry!r}."
            )
        if name in resolved or name == "loss":
            raise UsageError(
                f"Two results would be named {name!r}. Give each function its own name."
            )
        resolved[name] = metric
    return resolved


def _of_means(function: MeanFunction) -> Metric:
    return lambda output, target, rows: Measure(
        batch_mean("A metric", function, output, target) * rows, rows
    )


def require_loss(loss: object) -> None:
    if not callable(loss) or isinstance(loss, type):
        raise UsageError(
            f"loss is a function of (output, target), such as F.cross_entropy, but got {loss!r}."
        )


def batch_mean(role: str, function: MeanFunction, output: Any, target: Tensor | None) -> Tensor:
    """Call a loss or a metric. Without targets it may take (output) or (output, None)."""
    takes_output_alone = target is None and accepts(function, 1)
    value = function(output) if takes_output_alone else function(output, target)
    if not isinstance(value, Tensor) or value.size != 1:
        found = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise ShapeError(
            f"{role} must return a tensor with one number for the whole batch, but returned "
            f"{found}. End it with .mean()."
        )
    return value.reshape(())
