"""`gl.export_onnx`: a model as an ONNX file."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from gradloom.dtypes import as_array, requested_dtype
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.formats.inputs import InputForm, declared_forms, example_forms, input_form
from gradloom.formats.onnx.sizes import SizeDependenceError
from gradloom.formats.paths import PathLike, as_path
from gradloom.formats.trained_inputs import trained_inputs
from gradloom.frontends.torch.model import TorchModel
from gradloom.outputs import Kind, writing
from gradloom.outputs.kinds import begins_with
from gradloom.tensors.tensor import Tensor

_AMPLE_LENGTH = 32
# After two bytes for the IR version comes `producer_name`: its field's tag, its length and itself.
ONNX_FILE = Kind(name="ONNX file", resembles=lambda path: begins_with(path, b"\x12\x08gradloom", 2))


def export_onnx(
    model: Callable[..., Any],
    path: PathLike,
    example: Any = None,
    *,
    free_length: bool = False,
    force: bool = False,
) -> None:
    """Write a model in eval mode, or any function that `gl.compile` can trace, as ONNX.

    `example` is a batch of its input, or a tuple or dict of batches; a built-in model rarely needs
    one. The file takes any batch size, and with `free_length` any length of the second axis too.
    Only an unchanged earlier export is replaced, unless `force` is given.
    """
    if not callable(model):
        raise DTypeError(
            f"gl.export_onnx takes a model and then a path, but got {type(model).__name__} first."
        )
    target = as_path(path)
    if importlib.util.find_spec("onnx") is None:
        raise UsageError("ONNX export needs the onnx package: pip install onnx.")
    named: dict[str, InputForm] = {}
    if isinstance(example, Mapping):
        named = dict(zip(example, _forms_of(tuple(example.values())), strict=True))
    elif example is None and isinstance(model, TorchModel) and len(example_forms(model)) > 1:
        named = {} if "*0" in example_forms(model) else example_forms(model)
    forms = [*named.values()] or (_found_forms(model) if example is None else _forms_of(example))
    try:
        serialized = _serialized(model, forms, free_length, list(named))
    except SizeDependenceError as error:
        free = "batch size and length" if free_length else "batch size"
        raise UsageError(
            f"The model cannot be exported to ONNX with a free {free}, because "
            f"{str(error).rstrip('.')}. Check the example's shape, and that the model treats every "
            f"{free} alike."
        ) from None
    with writing(target, ONNX_FILE, force=force) as temporary:
        temporary.write_bytes(serialized)


def _serialized(
    model: Callable[..., Any], forms: list[InputForm], free_length: bool, keywords: list[str]
) -> bytes:
    from gradloom.formats.onnx.model import as_onnx  # imports onnx, which is optional

    if forms[0].is_sequence and not free_length:
        # The sequences that a model was trained on may be too short to find a free length from.
        first = forms[0]
        for length in dict.fromkeys([first.shape[0], max(first.shape[0], _AMPLE_LENGTH)]):
            examples = [
                form._replace(shape=(length, *form.shape[1:])) if form.is_sequence else form
                for form in forms
            ]
            with suppress(SizeDependenceError):  # The model needs the length that was found.
                return as_onnx(model, examples, True, keywords)
    if forms[0].is_guess and not free_length:
        warnings.warn(
            f"The model does not record the size of its input. The file takes {forms[0].shape} for "
            "each example, which the model accepts. For another size, pass example=, or "
            "--input-shape to gradloom convert.",
            stacklevel=3,
        )
    return as_onnx(model, forms, free_length, keywords)


def _found_forms(model: object) -> list[InputForm]:
    if len(declared := declared_forms(model)) > 1:
        return declared
    if len(trained := trained_inputs(model)) > 1:
        return [InputForm(*entry) for entry in trained]
    form = input_form(model, may_guess=True)
    if form is None:
        raise UsageError(
            "The shape of this model's input is unknown. Pass example=, a batch of its input, or "
            "--input-shape to gradloom convert."
        )
    return [form]


def _forms_of(example: Any) -> list[InputForm]:
    parts = example if isinstance(example, tuple) else (example,)
    batches = [x if isinstance(x, Tensor) else as_array(x) for x in parts]
    if len({x.shape[:1] for x in batches}) != 1 or not batches[0].ndim:
        raise ShapeError(
            "example is a batch, or a tuple of batches with equally many rows, but got the shapes "
            f"{[x.shape for x in batches]}. Fix other arguments with a lambda."
        )
    return [InputForm(x.shape[1:], requested_dtype(x.dtype)) for x in batches]
