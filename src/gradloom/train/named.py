"""Batches that are dicts, and models that return a dict or their own loss, as in transformers."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from gradloom.data.examples import Batch, Rows
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.nn.module import Module
from gradloom.tensors.tensor import Tensor
from gradloom.train.arguments import accepts

LABELS = "labels"  # the key of a batch's targets


class Keywords(tuple[Any, ...]):
    """Inputs that the model takes by name. The class has the names, so a trace keeps them."""

    names: ClassVar[tuple[str, ...]]


@functools.cache
def _keywords(names: tuple[str, ...]) -> type[Keywords]:
    return type("Keywords", (Keywords,), {"names": names})


class NamedRows(Rows):
    """Without other targets, the input called "labels" is the targets too."""

    def __init__(self, inputs: Mapping[str, Array | Tensor], targets: Array | Tensor | None):
        self.names = tuple(sorted(inputs))
        super().__init__([inputs[name] for name in self.names], targets)

    def split(self, arrays: Sequence[Any]) -> Batch:
        inputs, targets = super().split(arrays)
        if targets is None and LABELS in self.names:
            targets = inputs[self.names.index(LABELS)]
        return _keywords(self.names)(inputs), targets


def call(model: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The model's output. A model gets "labels" only if it has an argument for them."""
    if not isinstance(inputs, Keywords):
        return model(*inputs)
    named = dict(zip(inputs.names, inputs, strict=True))
    if LABELS in named and not _takes_labels(model):
        del named[LABELS]
    return model(**named)


def with_targets(model: Callable[..., Any], inputs: Sequence[Any], targets: Any) -> Sequence[Any]:
    """The inputs of a model that returns its own loss, whose last argument is the targets."""
    if targets is None:
        return inputs
    if isinstance(inputs, Keywords):
        is_there = LABELS in inputs.names
        return inputs if is_there else _keywords((*inputs.names, LABELS))((*inputs, targets))
    names = getattr(model, "input_names", None)
    has_room = accepts(model, len(inputs) + 1) if names is None else len(names) > len(inputs)
    return (*inputs, targets) if has_room else inputs


def _takes_labels(model: Callable[..., Any]) -> bool:
    if (names := getattr(model, "input_names", None)) is not None:  # of an imported model
        return LABELS in names
    parameters = inspect.signature(model.forward if isinstance(model, Module) else model).parameters
    return LABELS in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def own_loss(output: Any) -> Tensor:
    """The loss that a model returns: alone, under "loss", or as the one number in a tuple."""
    found = [output.get("loss")] if isinstance(output, Mapping) else output
    candidates = found if isinstance(found, tuple | list) else [found]
    losses = [x for x in candidates if isinstance(x, Tensor) and x.ndim == 0]
    if len(losses) != 1:
        kind = f"the keys {list(output)}" if isinstance(output, Mapping) else "no single number"
        raise UsageError(
            f"Without loss=, the model must return a loss, but its output has {kind}, so there "
            f"is nothing to measure. Pass loss=, or give the model its {LABELS!r} in the batch."
        )
    return losses[0]


def main_output(output: Any) -> Any:
    """Of a dict, what a built-in loss or metric measures: "logits", or its only other value."""
    if not isinstance(output, Mapping):
        return output
    others = {key: x for key, x in output.items() if key != "loss" and x is not None}
    if "logits" in others or len(others) == 1:
        return others.get("logits", next(iter(others.values())))
    raise UsageError(
        f"The model returns a dict with the keys {list(others)}, none of which is 'logits'. Pass a "
        "function that picks one, such as lambda **batch: model(**batch)[key]."
    )
