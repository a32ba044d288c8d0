"""A neurex model as a Sequential that takes and gives the same flat rows."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError
from gradloom.formats.predecessors import nrx
from gradloom.formats.predecessors.chain import Chain, in_layer, with_weights
from gradloom.formats.predecessors.layers import NeurexFirstValues, NeurexIds
from gradloom.formats.untrusted import require_shallow, whole_number

_ACTIVATIONS = ("linear", "relu", "sigmoid", "softmax", "tanh")
_FIELDS_KEPT = ("task", "loss_function", "miscellaneous")


def is_mark(start: bytes) -> bool:
    return nrx.MARK.match(start) is not None


def read(data: bytes) -> nn.Sequential:
    contents = nrx.unpack_file(data)
    fields = contents.fields
    layers = _first_version_layers(fields) if contents.version == 1 else _layers(fields)
    if not layers:
        raise DataError("it has no layers")
    if len(contents.weights) != len(contents.biases):
        raise DataError(f"it has {len(contents.weights)} weights but {len(contents.biases)} biases")
    reader = _Reader(contents, _input_shape(fields, layers[0]))
    for number, layer in enumerate(layers, 1):
        with in_layer(number):
            reader.add(layer)
    if reader.unused:
        raise DataError("it has more weights than layers to hold them")
    model = reader.chain.finish()
    model.metadata = {"imported_from": f"neurex NRX{contents.version}"}
    model.metadata |= {name: fields[name] for name in _FIELDS_KEPT if name in fields}
    require_shallow(model.metadata)
    return model


class _Layer:
    """One layer's JSON. neurex fills the fields that do not apply with 0, null or []."""

    def __init__(self, fields: object) -> None:
        if not isinstance(fields, dict) or not isinstance(fields.get("layer_name"), str):
            raise DataError(f"{reprlib.repr(fields)} does not describe a layer")
        self.fields: dict[str, Any] = fields
        self.name: str = fields["layer_name"]

    def number(self, name: str, default: int | None = None) -> int:
        return whole_number(f"its {name}", self.fields.get(name) or default)

    def shape(self, name: str, axes: int | None = None, default: Shape | None = None) -> Shape:
        return _as_shape(name, self.fields.get(name) or default, axes)

    @property
    def activation(self) -> str:
        name = self.fields.get("activation_function_name")
        if not isinstance(name, str) or name.lower() not in _ACTIVATIONS:
            raise DataError(f"its activation {reprlib.repr(name)} is unknown")
        return name.lower()

    @property
    def padding(self) -> str:
        padding = self.fields.get("padding")
        if not isinstance(padding, str) or padding.lower() not in ("same", "valid"):
            raise DataError(f"its padding {reprlib.repr(padding)} is unknown")
        return padding.lower()


def _as_shape(name: str, value: object, axes: int | None = None) -> Shape:
    if (
        not isinstance(value, list | tuple)
        or not 0 < len(value) <= 8
        or axes not in (None, len(value))
    ):
        raise DataError(f"its {name} is {reprlib.repr(value)}")
    return tuple(whole_number(f"a length in its {name}", length) for length in value)


def _layers(fields: dict[str, Any]) -> list[_Layer]:
    return [_Layer(layer) for layer in nrx.list_field(fields, "layers")]


def _first_version_layers(fields: dict[str, Any]) -> list[_Layer]:
    sizes = nrx.list_field(fields, "number_of_neurons")
    activations = nrx.list_field(fields, "activation_functions")
    if len(sizes) != len(activations):
        raise DataError(f"it has {len(sizes)} layers but {len(activations)} activations")
    return [
        _Layer({"layer_name": "connected_layer", "layer_size": n, "activation_function_name": name})
        for n, name in zip(sizes, activations, strict=True)
    ]


def _input_shape(fields: dict[str, Any], first: _Layer) -> Shape:
    """The earliest files have only a size, and an embedding overrides what a file says."""
    if _LAYERS.get(first.name) is _Reader.embedding and first.fields.get("maxSequenceLength"):
        return (1, 1, first.number("maxSequenceLength"))
    if fields.get("input_shape"):
        shape = _as_shape("input_shape", fields["input_shape"])
        if fields.get("input_size") in (None, 0, math.prod(shape)):
            return shape
    return (1, 1, whole_number("its input_size", fields.get("input_size")))


def _extent_after_window(extent: Shape, size: Shape, stride: int, padding: str) -> Shape:
    spans = (1, 1) if padding == "same" else size
    return tuple((length - span) // stride + 1 for length, span in zip(extent, spans, strict=True))


def _extent_before_window(extent: Shape, size: Shape, stride: int, padding: str) -> Shape:
    spans = (stride, stride) if padding == "same" else size
    return tuple((length - 1) * stride + span for length, span in zip(extent, spans, strict=True))


class _Reader:
    def __init__(self, contents: nrx.Contents, input_shape: Shape) -> None:
        self.chain = Chain(math.prod(input_shape))
        self.unused = list(zip(contents.weights, contents.biases, strict=True))
        # What neurex takes the flat values for, where a layer does not store its input's shape.
        self._shape = input_shape

    def add(self, layer: _Layer) -> None:
        if layer.name not in _LAYERS:
            raise DataError(
                f"its type {reprlib.repr(layer.name)} is not one that a release of neurex runs"
            )
        self._shape = _LAYERS[layer.name](self, layer)

    def _parameters(self, shape: Shape) -> tuple[Array, Array]:
        """The next weight, in `shape`, and its bias."""
        if not self.unused:
            raise DataError("the file has no weights left for it")
        weight, bias = self.unused.pop(0)
        if weight.shape not in (shape, (math.prod(shape),)):
            raise DataError(f"it needs weights of shape {shape}, but has {weight.shape}")
        return weight.reshape(shape), bias

    def _image_shape(self, layer: _Layer) -> Shape:
        return layer.shape("inputShape", 3, self._shape[:3])

    def _take_first(self, shape: Shape) -> None:
        """Dense, pooling and recurrent layers read the values they need, and drop the others."""
        if (count := math.prod(shape)) < self.chain.width:
            self.chain.flatten()
            self.chain.add(NeurexFirstValues(self.chain.width, count), (count,))
        self.chain.reshape(shape)

    # Each of these adds one neurex layer, and returns the shape that neurex gives its result.

    def dense(self, layer: _Layer) -> Shape:
        outputs = layer.number("layer_size")
        match layer.fields.get("weightShape"):
            # After an input of several steps, neurex sizes the layer for the first step alone.
            case [int(rows), columns] if columns == outputs and 0 < rows < self.chain.width:
                inputs = rows
            case _:
                inputs = self.chain.width
        weight, bias = self._parameters((inputs, outputs))
        self._take_first((inputs,))
        self.chain.dense(weight, bias)
        self.chain.activate(layer.activation)
        return (1, 1, outputs)

    def convolution(self, layer: _Layer) -> Shape:
        return self._convolve(layer, nn.Conv2d, _extent_after_window)

    def transposed_convolution(self, layer: _Layer) -> Shape:
        return self._convolve(layer, nn.ConvTranspose2d, _extent_before_window)

    def _convolve(
        self, layer: _Layer, kind: Callable[..., nn.Module], new_extent: Callable[..., Shape]
    ) -> Shape:
        shape = self._image_shape(layer)
        extent, channels = shape[:2], shape[2]
        filters, size = layer.number("filters"), layer.shape("kernel_size", 2)
        stride, padding = layer.number("strides", 1), layer.padding
        weight, bias = self._parameters((filters, *size, channels))
        convolution = with_weights(
            lambda: kind(channels, filters, size, stride, padding), weight=weight, bias=bias
        )
        result = (*new_extent(extent, size, stride, padding), filters)
        self.chain.reshape(shape)
        self.chain.add(convolution, result)
        self.chain.activate(layer.activation)
        return result

    def max_pool(self, layer: _Layer) -> Shape:
        shape = self._image_shape(layer)
        extent, channels = shape[:2], shape[2]
        size, stride = layer.shape("poolSize", 2), layer.number("strides", 1)
        same, valid = (
            (*_extent_after_window(extent, size, stride, padding), channels)
            for padding in ("same", "valid")
        )
        # "Same" is stored as it was typed but acts as "valid", so the stored shape decides.
        result = layer.shape(
            "outputShape", 3, same if layer.fields.get("padding") == "same" else valid
        )
        if result not in (same, valid):
            raise DataError(f"no pooling by {size} turns the shape {shape} into {result}")
        # Windows are cut off at the bottom and right edges; nothing is padded before.
        size = tuple(map(min, size, extent))
        padding = [
            (0, max(0, (windows - 1) * stride + window - length))
            for windows, window, length in zip(result[:2], size, extent, strict=True)
        ]
        self._take_first(shape)
        self.chain.add(nn.MaxPool2d(size, stride, padding), result)
        return result

    def embedding(self, layer: _Layer) -> Shape:
        stored = layer.fields.get("weightShape")
        sizes = stored or [layer.fields.get("vocabSize"), layer.fields.get("embeddingDim")]
        rows, width = _as_shape("weightShape", sizes, 2)
        weight, _ = self._parameters((rows, width))  # the bias is a filler
        length = self.chain.width
        self.chain.flatten()
        self.chain.add(NeurexIds(length), (length,))
        # neurex never trains the row of its padding.
        table = with_weights(lambda: nn.Embedding(rows, width, padding_idx=0), weight=weight)
        self.chain.add(table, (length, width))
        return (1, 1, width, length)

    def recurrent(self, layer: _Layer) -> Shape:
        features, units, *_ = layer.shape("weightShape", 4)
        # Without return_sequence neurex stores 1 here, and so reads the first step alone.
        steps = layer.number("maxSequenceLength", 1)
        weight, bias = self._parameters((features + units, units))
        cell = with_weights(
            lambda: nn.RNN(features, units, nonlinearity=layer.activation),
            weight_ih_l0=weight[:features].T,
            weight_hh_l0=weight[features:].T,
            bias_ih_l0=bias,
            bias_hh_l0=np.zeros(units, np.float32),
        )
        self._take_first((steps, features))
        self.chain.add(cell, (steps, units))
        if layer.fields.get("return_sequence"):
            self.chain.add(nn.EveryStep())
        else:
            self.chain.add(nn.LastStep(), (units,))
        return (1, 1, self.chain.width)

    def reshape(self, layer: _Layer) -> Shape:
        """The flat values stay as they are. A layer that needs them as an image reshapes them."""
        shape = layer.shape("targetShape")
        if math.prod(shape) != self.chain.width:
            raise DataError(f"{self.chain.width:,} values do not make the shape {shape}")
        return shape


# neurex renamed its layers without a new version of its format.
_LAYERS: dict[str, Callable[[_Reader, _Layer], Shape]] = {
    "Connected Layer": _Reader.dense,
    "connected_layer": _Reader.dense,
    "Convolutional Layer": _Reader.convolution,
    "convolutionalLayer": _Reader.convolution,
    "Trans Convolution": _Reader.transposed_convolution,
    "transConvLayer": _Reader.transposed_convolution,
    "transConv": _Reader.transposed_convolution,
    "Max Pooling": _Reader.max_pool,
    "maxPooling": _Reader.max_pool,
    "Embedding Layer": _Reader.embedding,
    "EmbeddingLayer": _Reader.embedding,
    "Recurrent Cell": _Reader.recurrent,
    "recurrent_cell": _Reader.recurrent,
    "Reshape": _Reader.reshape,
}
