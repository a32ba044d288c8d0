"""Walks an ONNX graph, and calls the function registered for each node."""

import functools
import inspect

import numpy as np
import onnx

import gradloom as gl

OPERATORS = {}

# float64 and int64 are taken as float32 and int32, as they are from any user.
_NARROWED = {"float64": "float32", "int64": "int32"}
_OUR_TYPES = {"float32", "int32", "uint8", "bool"}


class LeftOut(Exception):
    """The case needs something that gradloom does not have. The message is the reason."""


class Static:
    """Marks an operand, such as a shape or an axis, that gradloom takes as Python numbers."""


def operator(*names):
    """Register a function of a node's inputs, with its attributes as keywords.

    A parameter named `outputs` gets the number of outputs, and one named `run` runs a subgraph.
    """

    def register(function):
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def our_type(dtype):
    """The type that stands for a NumPy type, or for ONNX's number of one."""
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    name = _NARROWED.get(dtype.name, dtype.name)
    if name not in _OUR_TYPES:
        raise LeftOut("a type other than float32, float64, int32, int64, uint8 and bool")
    return name


def as_tensor(value):
    if isinstance(value, np.ndarray):
        our_type(value.dtype)
        return gl.tensor(value)
    return value


def _attribute(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def _parameters(function):
    return inspect.signature(function).parameters


def run_graph(graph, inputs, read_static, outer=None):
    """The graph's outputs as tensors. `read_static` turns a static operand into Python numbers."""
    values = {"": None, **(outer or {})}
    values.update(zip((entry.name for entry in graph.input), inputs, strict=True))
    for node in graph.node:
        function = OPERATORS[node.op_type]
        parameters = _parameters(function)
        is_static = [parameter.annotation is Static for parameter in parameters.values()]
        operands = [
            read_static(value)
            if value is not None and place < len(is_static) and is_static[place]
            else as_tensor(value)
            for place, value in enumerate(values[name] for name in node.input)
        ]
        keywords = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if "outputs" in parameters:
            keywords["outputs"] = len(node.output)
        if "run" in parameters:
            keywords["run"] = lambda body, *given: run_graph(body, given, read_static, values)
        results = function(*operands, **keywords)
        results = results if isinstance(results, list | tuple) else [results]
        named = zip(node.output, results[: len(node.output)], strict=True)
        values.update((name, result) for name, result in named if name)
    return [as_tensor(values[entry.name]) for entry in graph.output]


def operators_in(graph):
    names = set()
    for node in graph.node:
        names.add(node.op_type)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                names |= operators_in(attribute.g)
    return names
