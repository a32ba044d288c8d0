"""Describes a model of built-in layers as JSON values, and builds it again.

A description is one of these:

    {"type": "Linear", "arguments": {"in_features": 2, "out_features": 3, "bias": true}}
    {"type": "Sequential", "layers": {"0": description, "1": description}}
    {"same_as": "0.1"}      the very layer that was described earlier under this dotted name

Files keep descriptions for ever. Types and arguments may be added, but none may change its meaning,
and an added argument needs a default that gives the earlier behaviour.
"""

import inspect
import reprlib
from typing import Any

from gradloom import models, nn
from gradloom.errors import DataError, GradloomError
from gradloom.nn import initial
from gradloom.nn.containers import Container
from gradloom.nn.module import Module, walk

# Limits on what a file can make us build. A shared layer counts once for each of its places.
MOST_MODULES = 20_000
DEEPEST_NESTING = 32
MOST_BLOCKS = 1_000
LONGEST_NAME = 500  # characters of a dotted name
_LONGEST_ARGUMENT = 16

# The only classes that a file can name.
_TYPES: dict[str, type[Module]] = {
    "Conv2d": nn.Conv2d,
    "CrossEntropyLoss": nn.CrossEntropyLoss,
    "Dropout": nn.Dropout,
    "Embedding": nn.Embedding,
    "Flatten": nn.Flatten,
    "GELU": nn.GELU,
    "GPT": models.GPT,
    "LayerNorm": nn.LayerNorm,
    "Linear": nn.Linear,
    "MSELoss": nn.MSELoss,
    "MaxPool2d": nn.MaxPool2d,
    "ModuleList": nn.ModuleList,
    "MultiheadAttention": nn.MultiheadAttention,
    "RMSNorm": nn.RMSNorm,
    "ReLU": nn.ReLU,
    "Sequential": nn.Sequential,
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}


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
    name = _TYPE_NAMES.get(type(module))
    if name is None:
        raise DataError(f"{type(module).__name__} is not a layer of its own")
    if isinstance(module, Container):
        paths[id(module)] = path
        layers = module._layers().items()
        described = {key: _describe(layer, _joined(path, key), paths) for key, layer in layers}
        return {"type": name, "layers": described}
    for inner_path, inner in module.named_modules():
        paths.setdefault(id(inner), _joined(path, inner_path))
    return {"type": name, "arguments": module._arguments()}


def _outline(model: Module) -> dict[str, tuple[Any, ...]]:
    """All that decides what `model` computes, but for its weights."""
    return {
        path: (type(member), member._arguments(), "forward" in vars(member))
        if isinstance(member, Module)
        else (type(member), member.shape)
        for path, member in walk(model)
    }


def build(description: object) -> Module:
    """The model, with parameters that have shapes but no values. `description` is not trusted."""
    with initial.shapes_only():
        return _Builder().build(description, "")


class _Builder:
    def __init__(self) -> None:
        # By dotted name. A container joins once it is finished, so none can come to hold itself.
        self._built: dict[str, Module] = {}
        self._count = 0

    def build(self, description: object, path: str) -> Module:
        self._count_one(path)
        match description:
            case {"type": "Sequential" | "ModuleList" as name, "layers": dict(layers), **others}:
                _refuse_unknown(f"{name} has the fields", others)
                return self._container(name, layers, path)
            case {"type": str(name), "arguments": dict(arguments), **others}:
                _refuse_unknown(f"{reprlib.repr(name)} has the fields", others)
                module = _layer(name, arguments)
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
        container = nn.Sequential() if name == "Sequential" else nn.ModuleList()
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
        if self._count > MOST_MODULES:
            raise DataError(f"it has more than {MOST_MODULES:,} modules")
        if path.count(".") >= DEEPEST_NESTING:
            raise DataError(f"its modules are nested more than {DEEPEST_NESTING} deep")
        if len(path) > LONGEST_NAME:
            raise DataError(f"a module's name is longer than {LONGEST_NAME} characters")


def _layer(name: str, arguments: dict[str, Any]) -> Module:
    if name not in _TYPES:
        raise DataError(f"it has a layer of the unknown type {reprlib.repr(name)}")
    kind = _TYPES[name]
    known = inspect.signature(kind.__init__).parameters
    _refuse_unknown(f"{name} has the arguments", [key for key in arguments if key not in known])
    for key, value in arguments.items():
        if not _is_plain(value):
            raise DataError(f"{name}'s {key} is {reprlib.repr(value)}")
    # The one argument whose size costs memory before any weight is read.
    blocks = arguments.get("layers")
    if isinstance(blocks, int) and blocks > MOST_BLOCKS:
        raise DataError(f"{name} has {blocks:,} layers, and the limit is {MOST_BLOCKS:,}")
    try:
        return kind(**arguments)
    except (GradloomError, TypeError) as error:
        raise DataError(f"{name} cannot be built: {str(error).rstrip('.')}") from None


def _is_plain(value: object) -> bool:
    """Whether it is None, a number, or a short string or list of integers."""
    if isinstance(value, list | tuple):
        are_integers = all(isinstance(item, int) and _is_plain(item) for item in value)
        return are_integers and len(value) <= _LONGEST_ARGUMENT
    if isinstance(value, str):
        return len(value) <= _LONGEST_ARGUMENT
    return abs(value) < 2**63 if isinstance(value, int) else isinstance(value, float | None)


def _refuse_unknown(what: str, names: Any) -> None:
    # They come from a later version, and ignoring them would change the model's answers.
    if names:
        raise DataError(f"{what} {reprlib.repr(list(names))}, which are unknown")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
