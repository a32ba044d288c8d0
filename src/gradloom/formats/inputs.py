"""What a model takes, found from its preprocessing, its training or its first layers."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradloom import models, nn
from gradloom.data import ImagePreprocessing, TablePreprocessing
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.dtypes import DType, Shape
from gradloom.errors import GradloomError
from gradloom.formats.predecessors.layers import NeurexFirstValues, NeurexIds
from gradloom.formats.tracing import trace
from gradloom.formats.trained_inputs import trained_inputs
from gradloom.frontends.onnx.elements import tensor_type
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.frontends.torch.model import TorchModel

# A network rarely says how large its pictures are. Of the sizes that it accepts, the first counts.
_SIDES = (32, 28, 64, 96, 128, 224, 256, *range(1, 300))
_LENGTHS = (32, *range(1, 513))
# Tracing some layers takes memory in proportion to their input, whose size a stranger's file sets.
_MOST_VALUES = 2**22


class InputForm(NamedTuple):
    shape: Shape  # of one example
    dtype: DType = DType.FLOAT32
    is_sequence: bool = False  # its first axis counts steps, and another length may do as well
    is_guess: bool = False  # the model accepts this size, but may have been trained on another


def input_form(model: object, may_guess: bool = False) -> InputForm | None:
    """A form that the model accepts, if one can be found."""
    if isinstance(model, nn.Module):
        for form in _candidates(model):
            if (form.is_guess and not may_guess) or math.prod(form.shape) > _MOST_VALUES:
                break
            if _accepts(model, form):
                return form
    return None


def example_forms(model: TorchModel) -> dict[str, InputForm]:
    """By name, those of the example that it was imported with. Rows of ids are sequences."""
    return {
        name: InputForm(shape, dtype, is_sequence=len(shape) == 1 and dtype is DType.INT32)
        for name, (shape, dtype) in model._example_forms().items()
    }


def declared_forms(model: object) -> list[InputForm]:
    """For each input of an imported model, if it takes them by position.

    An ONNX file must leave no axis free but the first two.
    """
    if isinstance(model, TorchModel):
        named = example_forms(model)
        is_positional = list(named) == model.input_names[: len(named)] or "*0" in named
        return list(named.values()) if is_positional else []
    forms = []
    for kind, shape in model.inputs.values() if isinstance(model, OnnxModel) else ():
        if not shape or any(isinstance(length, str) for length in shape[2:]):
            return []
        lengths = tuple(_LENGTHS[0] if isinstance(n, str) else n for n in shape[1:])
        is_free = lengths != shape[1:]
        forms.append(InputForm(lengths, tensor_type(kind), is_sequence=is_free, is_guess=is_free))
    return forms


def takes_ids(model: nn.Module) -> bool:
    form = next(_candidates(model), None)
    return form is not None and form.dtype is DType.INT32


def _accepts(model: nn.Module, form: InputForm) -> bool:
    try:
        trace(model, [((2, *form.shape), form.dtype)])
    except (GradloomError, TypeError):  # a TypeError if it has several inputs
        return False
    return True


def _candidates(model: nn.Module) -> Iterator[InputForm]:
    if isinstance(model.preprocessing, ImagePreprocessing):
        yield InputForm(model.preprocessing.shape)
    if isinstance(model.preprocessing, TablePreprocessing):
        yield InputForm((model.preprocessing.features,))
    if isinstance(model.preprocessing, ArrayPreprocessing):
        yield InputForm(tuple(model.preprocessing.shape))
    if isinstance(context := getattr(model, "context", None), int):
        yield InputForm((context,), DType.INT32, is_sequence=True)
    of_layers = _of_first_layer(model)
    if len(trained := trained_inputs(model)) == 1:
        yield InputForm(*trained[0], is_sequence=any(form.is_sequence for form in of_layers))
    if isinstance(model, TorchModel) and len(declared := declared_forms(model)) == 1:
        yield declared[0]
    yield from of_layers


def _of_first_layer(model: nn.Module) -> list[InputForm]:
    for module in model.modules():
        # In a class of the user's, the first layer that was made need not be the first that runs.
        if not type(module).__module__.startswith("gradloom."):
            break
        if forms := _taken_by(module):
            return forms
    return []


def _taken_by(module: nn.Module) -> list[InputForm]:
    """Nothing for a container, or for a layer that takes any shape."""

    def sequences(*step: int, dtype: DType = DType.FLOAT32) -> list[InputForm]:
        return [InputForm((n, *step), dtype, is_sequence=True, is_guess=True) for n in _LENGTHS]

    match module:
        case OnnxModel() if len(module.inputs) == 1:
            return declared_forms(module)
        case models.CNN() | models.Autoencoder():
            return [InputForm(module.input_shape)]
        case nn.Linear(in_features=width) | NeurexFirstValues(width=width):
            return [InputForm((width,))]
        case nn.Reshape() if -1 not in module.shape:
            return [InputForm((math.prod(module.shape),))]
        case NeurexIds():
            return [InputForm((module.length,), DType.INT32)]
        case nn.Embedding():
            return sequences(dtype=DType.INT32)
        case nn.RNN() | nn.LSTM() | nn.GRU():
            return sequences(module.input_size)
        case nn.MultiheadAttention():
            return sequences(module.embed_dim)
        case nn.Conv1d() | nn.ConvTranspose1d():
            return sequences(module.in_channels)
        case nn.Conv2d() | nn.ConvTranspose2d():
            return [InputForm((n, n, module.in_channels), is_guess=True) for n in _SIDES]
        case nn.Conv3d() | nn.ConvTranspose3d():
            return [InputForm((n, n, n, module.in_channels), is_guess=True) for n in _SIDES]
        case nn.RNNCell() | nn.LSTMCell() | nn.GRUCell():
            return [InputForm((module.input_size,))]
    return []
