"""An ONNX graph as a module."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from gradloom.dtypes import FLOATS, Array, DType, as_array, is_float
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError, printable
from gradloom.frontends.imported import ImportedModel
from gradloom.frontends.onnx import batches, storing
from gradloom.frontends.onnx.checks import check_graph
from gradloom.frontends.onnx.elements import host_type, tensor_type
from gradloom.frontends.onnx.graph import MOST_HOST_NUMBERS, Declared, Graph, Weight
from gradloom.frontends.onnx.interpreter import Program
from gradloom.frontends.onnx.operators.table import Value, on_device
from gradloom.nn import initial
from gradloom.nn.module import Module, named_states
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.state import Buffer, Parameter, State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.watched import attributes_of

_LONGEST_KEY, _DEEPEST_KEY = 300, 16  # characters, and parts between dots


class Weights(Module):
    """Holds the weights whose dotted names start alike. It computes nothing."""


class OnnxModel(ImportedModel):
    """What `gl.load` makes of an ONNX file. It takes the inputs in order or by name.

    It returns the graph's one output, or a tuple of them.
    """

    _onnx: Graph = None  # type: ignore[assignment]
    _program: Program = None  # type: ignore[assignment]

    def __init__(self, graph: Graph, values: Mapping[str, Array | State] | None = None) -> None:
        """`values` are the weights', by their names in the graph. A model file's come later."""
        self._onnx, self._program = graph, Program(graph.body)
        for name, weight in graph.weights.items():
            self._hold(weight.key, _state(weight, None if values is None else values[name]))

    def _hold(self, key: str, state: State) -> None:
        *path, last = key.split(".")
        holder: Module = self
        for part in path:
            if part not in attributes_of(holder) and _is_free(part):
                setattr(holder, part, Weights())
            holder = attributes_of(holder).get(part, self)
            if not isinstance(holder, Weights):
                break
        else:
            if last not in attributes_of(holder) and _is_free(last):
                setattr(holder, last, state)
                return
        raise DataError(f"{reprlib.repr(key)} cannot be the name of a weight")

    def _graph(self) -> dict[str, Any]:
        return storing.to_json(self._onnx)

    @classmethod
    def _from_graph(cls, graph: dict[str, Any]) -> Self:
        read = storing.from_json(graph)
        check_graph(read)
        return cls(read)

    @property
    def inputs(self) -> dict[str, Declared]:
        """By name and in order, each input's type and shape. A free length is a string."""
        return {name: self._onnx.declared[name] for name in self._onnx.body.inputs}

    @property
    def _input_count(self) -> int:
        """`gl.predict` tells two inputs from inputs and targets by it."""
        return len(self._onnx.body.inputs)

    @property
    def outputs(self) -> dict[str, Declared | None]:
        """The same for the outputs, as far as the file says."""
        return {name: self._onnx.declared.get(name) for name in self._onnx.body.outputs}

    @property
    def operators(self) -> dict[str, int]:
        """How many nodes of each operator the graph has, the commonest first."""
        return dict(Counter(node.operator for node in self._onnx.body.walk()).most_common())

    def with_outputs(self, *names: str) -> "OnnxModel":
        """A model that shares these weights, and computes only these outputs or inner values."""
        known = {name for node in self._onnx.body.nodes for name in node.outputs if name}
        known.update(self.outputs)
        if not names or not known.issuperset(names):
            raise UsageError(
                f"with_outputs takes names of the graph's values, such as "
                f"{_listed(self.outputs)}, but got {names!r}."
            )
        graph, states = self._onnx.computing(names), named_states(self)
        model = OnnxModel(graph, {name: states[x.key] for name, x in graph.weights.items()})
        model.metadata = self.metadata
        return model.train(self.training)

    def forward(self, /, *inputs: TensorLike, **named: TensorLike) -> Any:
        graph, given = self._onnx, self._in_order(inputs, named)
        states = named_states(self)
        weights = {
            name: as_tensor(states[weight.key]).astype(tensor_type(weight.type).numpy)
            for name, weight in graph.weights.items()
        }

        def run(values: list[Value], constants: dict[str, Array] = graph.constants) -> list[Tensor]:
            results = self._program.run(constants | weights, values, self.training)
            return [on_device(result) for result in results]

        exported = batches.exported_batch(graph)
        counts = {x.shape[0] for x in given if x.ndim}
        takes_other_batch = exported is not None and len(counts) == 1 and counts != {exported}
        for (name, declared), value in zip(self.inputs.items(), given, strict=True):
            _require_shape(name, declared, value.shape, takes_other_batch)
        if not takes_other_batch:
            outputs = run(given)
        elif (constants := batches.constants_for_any_batch(graph)) is not None:
            outputs = run(given, constants)
        elif exported == 1:
            outputs = batches.one_by_one(graph, run, list(map(on_device, given)), self.training)
        else:
            raise ShapeError(
                f"The file was exported for a first axis of exactly {exported}, but got "
                f"{counts.pop()}. Export it again with that axis free, or with a batch of 1."
            )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _in_order(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> list[Value]:
        names = list(self.inputs)
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            by_name = f" and {_listed(named)}" if named else ""
            raise UsageError(
                f"The model takes {_listed(names)}, in that order or by name, but got "
                f"{len(inputs)} in order{by_name}."
            )
        given = dict(zip(names, inputs, strict=False)) | named
        return [self._as_input(name, given[name]) for name in names]

    def _as_input(self, name: str, given: TensorLike) -> Value:
        declared = self._onnx.declared[name].type
        dtype = tensor_type(declared)
        # An array that decides a shape stays on the host, where it may need all 64 bits.
        is_static = isinstance(given, np.ndarray) and name in self._program.static
        value = given if is_static and given.size <= MOST_HOST_NUMBERS else as_tensor(given)
        if is_float(value.dtype) and dtype not in FLOATS:
            raise DTypeError(
                f"The input {reprlib.repr(name)} takes {declared}, but got {value.dtype}. Check "
                f"the order of the inputs, {_listed(self.inputs)}, or convert it with astype()."
            )
        return value.astype(dtype.numpy if isinstance(value, Tensor) else host_type(declared))

    def __repr__(self) -> str:
        nodes = sum(self.operators.values())
        return f"OnnxModel({_listed(self.inputs)} -> {_listed(self.outputs)}; {nodes:,} nodes)"


def _state(weight: Weight, value: Array | State | None) -> State:
    dtype = DType.FLOAT32 if weight.trains else tensor_type(weight.type)
    if isinstance(value, State):
        return value
    if value is not None:
        return initial.holding(Parameter if weight.trains else Buffer, as_array(value, dtype))
    return (
        initial.constant(weight.shape, 0)
        if weight.trains
        else initial.buffer(weight.shape, 0, dtype)
    )


def _require_shape(name: str, declared: Declared, shape: tuple[int, ...], any_batch: bool) -> None:
    if declared.shape is None:
        return
    pairs = list(zip(declared.shape, shape, strict=False))[any_batch:]
    if len(shape) != len(declared.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        wanted = ", ".join(printable(length, 30) or "any" for length in declared.shape)
        remedy = "Reshape it, or export the model with those axes free."
        if len(shape) > 2 and declared.shape[1:] == (shape[-1], *shape[1:-1]):
            remedy = "This file has channels first: pass gl.moveaxis(x, -1, 1)."
        raise ShapeError(
            f"The input {reprlib.repr(name)} has shape ({wanted}), but got {shape}. {remedy}"
        )


def _listed(names: Iterable[str]) -> str:
    return printable(", ".join(names)) or "no input"


def _is_free(part: str) -> bool:
    return bool(part) and not hasattr(OnnxModel, part) and part not in ("_training", "context")


def free_keys(names: Iterable[str]) -> dict[str, str]:
    """For each name of a weight, its key in the state_dict: the same, wherever that is possible."""
    keys: dict[str, str] = {}
    leaves: set[str] = set()
    folders: set[str] = set()
    for name in names:
        *path, last = printable(name, _LONGEST_KEY).split(".", _DEEPEST_KEY)
        prefix = ""
        for part in path:
            while not _is_free(part) or prefix + part in leaves:
                part += "_"
            folders.add(prefix + part)
            prefix += f"{part}."
        last = last.replace(".", "_")
        if not _is_free(last) or prefix + last in leaves or prefix + last in folders:
            last += f"_{len(keys)}"
        keys[name] = prefix + last
        leaves.add(keys[name])
    return keys
