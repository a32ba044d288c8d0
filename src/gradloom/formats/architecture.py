"""Describes a model of built-in layers as JSON values, and builds it again.

A description is one of these:

    {"type": "Linear", "arguments": {"in_features": 2, "out_features": 3, "bias": true}}
    {"type": "Sequential", "layers": {"0": description, "1": description}}
    {"type": "TorchModel", "graph": {...}}      an imported model, whose class checks the graph
    {"same_as": "0.1"}      the very layer that was described earlier under this dotted name

Files keep descriptions for ever. Types and arguments may be added, but none may change its meaning,
and an added argument needs a default that gives the earlier behaviour.
"""

import functools
import importlib
import inspect
import itertools
import json
import reprlib
from typing import Any, TypeGuard

from gradloom import models, nn
from gradloom.errors import DataError, GradloomError
from gradloom.formats.predecessors.layers import NeurexFirstValues, NeurexIds
from gradloom.formats.predecessors.tensorloop_model import TensorloopTransformer
from gradloom.frontends.imported import ImportedModel
from gradloom.nn import initial
from gradloom.nn.containers import Assembly
from gradloom.nn.module import Module, walk

# Limits on what a file can make us build. A shared layer counts once for each of its places.
MOST_PARTS = 30_000  # modules, parameters and buffers
DEEPEST_NESTING = 32
LONGEST_NAME = 500  # characters of a dotted name
LONGEST_ARGUMENT = 1_000  # characters of a string, or items of a list

# The models that hold a foreign graph, and where each is defined.
IMPORTED_TYPES = {
    "OnnxModel": "gradloom.frontends.onnx.model",
    "TorchModel": "gradloom.frontends.torch.model",
}


@functools.cache
def stored_types() -> dict[str, type[Module]]:
    """The only classes that a file can name: those that gradloom exports, and the importers'."""
    exported = {name: getattr(place, name) for place in (nn, models) for name in place.__all__}
    for kind in NeurexFirstValues, NeurexIds, TensorloopTransformer:
        exported[kind.__name__] = kind
    return {
        name: kind
        for name, kind in exported.items()
        if isinstance(kind, type) and issubclass(kind, Module) and kind is not Module
    }


def _is_described_by_layers(kind: type[Module] | None) -> TypeGuard[type[Assembly]]:
    """A ready-made model may be a Sequential too, but its arguments say what it holds."""
    return kind is not None and issubclass(kind, Assembly) and not kind._argument_names


def describe(model: Module) -> dict[str, Any]:
    """The description of `model`; or {"custom": reason} if no description would rebuild it."""
    for module in model.modules():
        if not type(module).__module__.startswith("gradloom."):
            return {"custom": f"the class {type(module).__name__}, which is not part of gradloom"}
    name = type(model).__name__
    try:
        description = _describe(model, "", {})
        # Parts and attributes can be changed after a model is built, so only trying can tell.
        if _outline(build(description)) == _outline(model):
            return description
    except DataError as error:
        return {"custom": f"a {name} that no file can describe ({error})"}
    return {"custom": f"a {name} whose parts were changed after it was built"}


def _describe(module: Module, path: str, paths: dict[int, str]) -> dict[str, Any]:
    if id(module) in paths:
        return {"same_as": paths[id(module)]}
    name = type(module).__name__
    if isinstance(module, ImportedModel):
        for inner_path, inner in module.named_modules():
            paths.setdefault(id(inner), _joined(path, inner_path))
        return {"type": name, "graph": json.loads(json.dumps(module._graph()))}
    if stored_types().get(name) is not type(module):
        raise DataError(f"{name} is not a layer of its own")
    if isinstance(module, Assembly) and _is_described_by_layers(type(module)):
        paths[id(module)] = path
        layers = module._layers().items()
        described = {key: _describe(layer, _joined(path, key), paths) for key, layer in layers}
        return {"type": name, "layers": described}
    for inner_path, inner in module.named_modules():
        paths.setdefault(id(inner), _joined(path, inner_path))
    arguments = module._arguments()
    _require_plain(name, arguments)
    return {"type": name, "arguments": json.loads(json.dumps(arguments))}  # as they will be read


def _outline(model: Module) -> dict[str, tuple[Any, ...]]:
    """All that decides what `model` computes, but for its weights."""
    return {
        path: (type(member), member._arguments(), "forward" in vars(member))
        if isinstance(member, Module)
        else (type(member), member.shape, member.dtype)
        for path, member in walk(model)
    }


def build(description: object) -> Module:
    """The model, with parameters that have shapes but no values. `description` is not trusted."""
    # Counted as they are made, since any argument may say how many a constructor makes.
    made = itertools.count(1)
    with initial.shapes_only(), initial.counting_parts(lambda: _require_few(next(made))):
        return _Builder().build(description, "")


def _require_few(parts: int) -> None:
    if parts > MOST_PARTS:
        raise DataError(f"it has more than the limit of {MOST_PARTS:,} modules and tensors")


class _Builder:
    def __init__(self) -> None:
        # By dotted name. A container joins once it is finished, so none can come to hold itself.
        self._built: dict[str, Module] = {}
        self._count = 0

    def build(self, description: object, path: str) -> Module:
        self._count_one(path)
        match description:
            case {"type": str(name), "layers": dict(layers), **others}:
                _refuse_unknown(f"{reprlib.repr(name)} has the fields", others)
                return self._container(name, layers, path)
            case {"type": str(name), "arguments": dict(arguments), **others}:
                _refuse_unknown(f"{reprlib.repr(name)} has the fields", others)
                module = _layer(name, arguments)
            case {"type": str(name), "graph": dict(graph), **others} if name in IMPORTED_TYPES:
                _refuse_unknown(f"{name} has the fields", others)
                kind = getattr(importlib.import_module(IMPORTED_TYPES[name]), name)
                module = kind._from_graph(graph)
            case {"same_as": str(earlier)} if earlier in self._built:
                module = self._built[earlier]
            case _:
                raise DataError(f"{reprlib.repr(description)} does not describe a layer")
        for inner_path, inner in walk(module, path):
            if isinstance(inner, Module):
                self._built[inner_path] = inner
            if inner is not module:
                self._count_one(inner_path)
        return module

    def _container(self, name: str, layers: dict[str, Any], path: str) -> Module:
        kind = stored_types().get(name)
        if not _is_described_by_layers(kind):
            raise DataError(f"it has a container of the unknown type {reprlib.repr(name)}")
        container = kind._empty()
        for key, description in layers.items():
            layer = self.build(description, _joined(path, key))
            try:
                container._put(key, layer)
            except GradloomError:
                raise DataError(f"{reprlib.repr(key)} cannot be the name of a layer") from None
        self._built[path] = container
        return container

    def _count_one(self, path: str) -> None:
        self._count += 1
        _require_few(self._count)
        if path.count(".") >= DEEPEST_NESTING:
            raise DataError(f"its modules are nested more than {DEEPEST_NESTING} deep")
        if len(path) > LONGEST_NAME:
            raise DataError(f"a module's name is longer than {LONGEST_NAME} characters")


def _layer(name: str, arguments: dict[str, Any]) -> Module:
    kind = stored_types().get(name)
    if kind is None:
        raise DataError(f"it has a layer of the unknown type {reprlib.repr(name)}")
    # Only what saving writes: another argument, such as one that names a file, is never passed on.
    known = set(kind._argument_names)
    if kind._arguments is not Module._arguments:
        known.update(inspect.signature(kind.__init__).parameters)
    _refuse_unknown(f"{name} has the arguments", [key for key in arguments if key not in known])
    _require_plain(name, arguments)
    try:
        return kind(**arguments)
    except (GradloomError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise DataError(f"{name} cannot be built: {str(error)[:300].rstrip('.')}") from None


def _require_plain(name: str, arguments: dict[str, Any]) -> None:
    for key, value in arguments.items():
        if not _is_plain(value):
            raise DataError(f"{name}'s {key} is {reprlib.repr(value)}")


def _is_plain(value: object, levels_of_lists: int = 2) -> bool:
    """Whether it is None, a number, a short string, or a short list of those or of such lists.

    A dict with strings for keys counts as a list.
    """
    if isinstance(value, dict):
        has_names = all(isinstance(key, str) for key in value)
        return has_names and _is_plain([*value, *value.values()], levels_of_lists)
    if isinstance(value, list | tuple):
        # Floats, such as a loss's class weights, are never sizes or counts.
        is_short = len(value) <= LONGEST_ARGUMENT or all(type(item) is float for item in value)
        fits = levels_of_lists > 0 and is_short
        return fits and all(_is_plain(item, levels_of_lists - 1) for item in value)
    if isinstance(value, str):
        return len(value) <= LONGEST_ARGUMENT
    return abs(value) < 2**63 if isinstance(value, int) else isinstance(value, float | None)


def _refuse_unknown(what: str, names: Any) -> None:
    # They come from a later version, and ignoring them would change the model's answers.
    if names:
        raise DataError(f"{what} {reprlib.repr(list(names))}, which are unknown")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
