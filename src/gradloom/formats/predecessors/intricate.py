"""An intricate model as a Sequential that takes and gives the same flat rows."""

import reprlib
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.formats.predecessors import savefile
from gradloom.formats.predecessors.chain import MOST_LAYERS, Chain, in_layer, with_weights
from gradloom.formats.predecessors.savefile import (
    FLOAT,
    SIZE,
    STRING,
    Enum,
    Schema,
    Sequence,
    Struct,
)
from gradloom.formats.untrusted import require_within, whole_number

_ACTIVATIONS = ("TanH", "SoftMax", "ReLU", "Sigmoid")


def is_mark(start: bytes) -> bool:
    return start.startswith(savefile.MARK)


def read(data: bytes) -> nn.Sequential:
    match _in_order(savefile.read(data, _schema_of_0_7())):
        case [list(layers), *_] if layers:
            require_within("the number of its layers", len(layers), MOST_LAYERS)
        case _:
            raise DataError("it is a savefile, but holds no model with layers")
    chain = None
    for number, layer in enumerate(layers, 1):
        with in_layer(number):
            chain = _add(chain, layer)
    assert chain is not None
    model = chain.finish()
    model.metadata = {"imported_from": "intricate"}
    return model


def _add(chain: Chain | None, layer: Any) -> Chain:
    """Layers go by their names, since releases number them differently. The first makes `chain`."""
    if not isinstance(layer, tuple):
        raise DataError("it does not describe a layer")
    name, fields = layer
    match name, _in_order(fields):
        case "Dense", [inputs, outputs, weights, biases, *_]:
            weight, bias = _parameters(weights, biases, inputs, outputs)
            chain = chain or Chain(inputs)
            chain.dense(weight, bias)
        case "Conv2D", [width, height, columns, rows, weights, biases, *_]:
            weight, bias = _parameters(weights, biases, rows, columns)
            image = (whole_number("its height", height), whole_number("its width", width), 1)
            layer = with_weights(lambda: nn.Conv2d(1, 1, (rows, columns)), weight=weight, bias=bias)
            chain = chain or Chain(height * width)
            chain.reshape(image)
            chain.add(layer, (height - rows + 1, width - columns + 1, 1))
        case _, [inputs, *_] if name in _ACTIVATIONS:
            chain = chain or Chain(whole_number("its width", inputs))
            chain.require_width(whole_number("its width", inputs))
            chain.activate(name.lower())
        case _:
            raise DataError(f"its type {reprlib.repr(name)} or its fields are unknown")
    return chain


def _in_order(value: Any) -> list[Any]:
    """The fields of nested structs. Their order is the format; their names are Rust's own."""
    if isinstance(value, dict):
        return [inner for field in value.values() for inner in _in_order(field)]
    return [value]


def _parameters(
    weights: object, biases: object, rows: object, columns: object
) -> tuple[Array, Array]:
    rows, columns = whole_number("a size", rows), whole_number("a size", columns)
    if not (isinstance(weights, list) and isinstance(biases, np.ndarray)):
        raise DataError("it lacks weights or biases")
    if not weights:
        raise DataError(
            "it has no weights, as it was saved before init() or sync_data_from_buffers_to_host()"
        )
    is_even = all(isinstance(row, np.ndarray) and len(row) == columns for row in weights)
    if len(weights) != rows or not is_even:
        raise DataError(f"its weights are not {rows:,} rows of {columns:,} numbers")
    return np.stack(weights), biases


def _schema_of_0_7() -> Schema:
    def struct(**fields: Schema) -> Struct:
        return Struct(fields)

    def enum(**variants: Schema) -> Enum:
        named = ((name, Struct({"0": content})) for name, content in variants.items())
        return Enum(dict(enumerate(named)))

    two_floats, two_sizes = Sequence(FLOAT, 2), Struct({"0": SIZE, "1": SIZE})
    initializer = enum(
        Constant=FLOAT,
        LimitedRandom=two_floats,
        UniformRandom=two_floats,
        NormalRandom=two_floats,
        GlorotNormal=struct(),
        GlorotUniform=struct(),
    )
    parameters: dict[str, Schema] = {
        "weights": Sequence(Sequence(FLOAT)),
        "biases": Sequence(FLOAT),
        "initializers": Sequence(struct(key=STRING, value=initializer)),
    }
    layer = enum(
        Dense=struct(inputs_amount=SIZE, outputs_amount=SIZE, **parameters),
        Conv2D=struct(inputs_size=two_sizes, filter_size=two_sizes, **parameters),
        **dict.fromkeys(_ACTIVATIONS, struct(inputs_amount=SIZE)),
    )
    return struct(layers=Sequence(layer))
