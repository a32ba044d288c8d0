"""What an exported model takes and gives: its preprocessing, as the JavaScript module has it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.text.characters import CharacterTokenizer
from gradloom.dtypes import Array, as_array
from gradloom.errors import ShapeError, UsageError
from gradloom.formats.inputs import declared_forms, input_form
from gradloom.formats.web.vocabulary import vocabulary
from gradloom.nn.activations import Softmax
from gradloom.nn.containers import last_layer
from gradloom.tensors.tensor import Tensor

Model = Callable[..., Any]

_WITHOUT_IT = (
    "To export the network alone, which takes numbers, set model.preprocessing = None and pass "
    "example=, a batch of its input."
)
_COLUMN_FIELDS = {
    "number": {"scale", "unit", "typical", "notations"},
    "date": {"scale", "periods", "order"},
    "category": {"values"},
    "text": {"terms", "weights"},
}


class Task(NamedTuple):
    description: dict[str, Any]
    function: Callable[..., Tensor]
    arguments: list[Array]  # of the function, for one example


def task_of(model: Model, example: Any) -> Task:
    preprocessing = getattr(model, "preprocessing", None)
    if preprocessing is None:
        return _numbers(model, example)
    if type(preprocessing) not in _TASKS:
        raise UsageError(
            "A web page can prepare tables, pictures, arrays and characters, but this model's "
            f"preprocessing is {type(preprocessing).__name__}. {_WITHOUT_IT}"
        )
    task = _TASKS[type(preprocessing)](model, preprocessing)
    if isinstance(last_layer(model), Softmax):
        task.description["ends_in_softmax"] = True
    if example is not None:
        given, needed = (
            [batch.shape[1:] for batch in _batches(example)],
            task.arguments[0].shape[1:],
        )
        if given != [needed]:
            raise ShapeError(
                f"The model's preprocessing makes examples of shape {needed}, but the example has "
                f"{', '.join(map(str, given))}. Leave out example=, or --input-shape."
            )
    return task


def _batches(example: Any) -> list[Array]:
    return [as_array(x) for x in (example if isinstance(example, tuple) else (example,))]


def _numbers(model: Model, example: Any) -> Task:
    if example is None:
        forms = [form] if (form := input_form(model)) else declared_forms(model)
        if not forms or any(form.is_guess for form in forms):
            raise UsageError(
                "The shape of this model's input is unknown. Pass example=, a batch of its input, "
                "or --input-shape to gradloom convert."
            )
        example = tuple(np.zeros((1, *form.shape), form.dtype.numpy) for form in forms)
    batches = _batches(example)
    if any(batch.ndim == 0 or batch.size == 0 for batch in batches):
        shapes = ", ".join(str(batch.shape) for batch in batches)
        raise ShapeError(f"example is a batch with at least one row, but got shape {shapes}.")
    description = {"kind": "numbers", "shapes": [batch.shape[1:] for batch in batches]}
    return Task(description, lambda *x: _one_tensor(model(*x)), [batch[:1] for batch in batches])


def _arrays(model: Model, preprocessing: ArrayPreprocessing) -> Task:
    fields = ["scaling", "labels", "target_scaling"]
    config = _known(preprocessing.to_config(), ["kind", "split", "shape"], fields)
    description = {"kind": "numbers", "shapes": [preprocessing.shape], **config}
    count = len(config["labels"] or config["target_scaling"]["mean"])
    return Task(description, _giving(count, model), [np.zeros((1, *preprocessing.shape), "f4")])


def _pictures(model: Model, preprocessing: ImagePreprocessing) -> Task:
    config = _known(
        preprocessing.to_config(),
        ["kind", "split"],
        ["shape", "labels", "mean", "std", "value_ranges"],
    )
    if config["shape"][-1] not in (1, 3, 4):
        raise UsageError(
            f"A browser's pictures have 1, 3 or 4 channels, but the model takes "
            f"{config['shape'][-1]}. {_WITHOUT_IT}"
        )
    picture = np.zeros((1, *config["shape"]), np.float32)
    return Task({"kind": "pictures", **config}, _giving(len(config["labels"]), model), [picture])


def _tables(model: Model, preprocessing: TablePreprocessing) -> Task:
    preprocessing.require_no_encoder("a web page")
    fields = ["columns", "target", "missing", "keep_case", "intervals"]
    config = _known(preprocessing.to_config(), ["kind", "split"], fields)
    for column in config["columns"]:
        if column["type"] not in _COLUMN_FIELDS:
            raise UsageError(
                f"A web page cannot prepare the column {column['name']!r}, which holds "
                f"{column['type']}. Train without it."
            )
        _known(column, ["type", "name"], _COLUMN_FIELDS[column["type"]])
    row = np.zeros((1, preprocessing.features), np.float32)
    description = {
        "kind": "tables",
        **config,
        "labels": preprocessing.labels,
        "vocabulary": vocabulary(),
    }
    return Task(description, _giving(preprocessing.outputs, model), [row])


def _characters(model: Model, tokenizer: CharacterTokenizer) -> Task:
    context = getattr(model, "context", None)
    if not isinstance(context, int):
        raise UsageError(
            "A model of characters needs an integer attribute `context`, the length of text that "
            f"it sees, but this {type(model).__name__} has none."
        )
    labels = list(_known(tokenizer.to_config(), ["kind", "split"], ["characters"])["characters"])

    def logits_at(window: Tensor, position: Tensor) -> Tensor:
        logits = _one_tensor(model(window))
        if logits.shape[:-1] != window.shape or logits.shape[-1] < len(labels):
            raise ShapeError(
                f"A language model gives logits [1, {context}, {len(labels)}] for a text of "
                f"{context} characters, but this one gives {logits.shape}. {_WITHOUT_IT}"
            )
        return logits[0][position][: len(labels)]  # the model's vocabulary may be padded

    description = {"kind": "characters", "labels": labels, "context": context}
    return Task(description, logits_at, [np.zeros((1, context), np.int32), np.zeros((), np.int32)])


# By exact type, because a subclass may do anything.
_TASKS: dict[type, Callable[[Model, Any], Task]] = {
    ArrayPreprocessing: _arrays,
    ImagePreprocessing: _pictures,
    TablePreprocessing: _tables,
    CharacterTokenizer: _characters,
}


def _known(config: dict[str, Any], ignored: Iterable[str], used: Iterable[str]) -> dict[str, Any]:
    """The fields that the JavaScript uses. Any other might change the answers, so it is refused."""
    if unknown := sorted(set(config) - {*ignored, *used}):
        raise UsageError(f"A web page cannot apply the preprocessing's {unknown[0]}. {_WITHOUT_IT}")
    return {name: config[name] for name in used if name in config}


def _giving(count: int, model: Model) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        output = _one_tensor(model(x))
        if output.size != count:
            raise ShapeError(
                f"The preprocessing needs {count} outputs for an example, but the model gives "
                f"shape {output.shape[1:]}. {_WITHOUT_IT}"
            )
        return output

    return forward


def _one_tensor(output: object) -> Tensor:
    if isinstance(output, dict):  # as a model of transformers returns
        output = output.get("logits", output)
    if not isinstance(output, Tensor):
        raise UsageError(
            f"A web page needs one tensor, but the model returns a {type(output).__name__}. Export "
            "a module that picks the output."
        )
    return output
