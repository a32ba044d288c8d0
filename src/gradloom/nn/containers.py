"""Modules that hold other modules in order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.nn.module import Module
from gradloom.tensors.tracing.attributes import follow
from gradloom.tensors.tracing.watched import PARTS, attributes_of

_UNPACK = " After an RNN, LSTM or GRU, put nn.LastStep() or nn.EveryStep()."


class Assembly(Module):
    """A module that is built from other modules. A model file describes it by those."""

    @classmethod
    def _empty(cls) -> Self:
        """One to which `_put` can give its layers."""
        return cls()

    def _layers(self) -> dict[str, Module]:
        follow(self, PARTS)
        attributes = attributes_of(self).items()
        return {name: value for name, value in attributes if isinstance(value, Module)}

    def _put(self, name: str, layer: Module) -> None:
        container = type(self).__name__
        if not isinstance(layer, Module):
            if isinstance(layer, type):
                remedy = f"Build it first: {layer.__name__}(...)."
            elif isinstance(layer, Iterable):
                remedy = "Spread a list of layers with *layers."
            else:
                remedy = "Wrap a function in a subclass of nn.Module."
            raise DTypeError(
                f"{container} holds modules, but layer {name} is a {type(layer).__name__}. {remedy}"
            )
        if not isinstance(name, str) or not name or "." in name:
            raise UsageError(f"A layer's name is a string without dots, but got {name!r}.")
        if hasattr(self, name) and not isinstance(getattr(self, name), Module):
            raise UsageError(f"{container} uses the name {name!r} itself. Give the layer another.")
        setattr(self, name, layer)


class Container(Assembly):
    """Its layers are its attributes, named "0", "1" and so on unless they were given names."""

    def _name_at(self, index: int) -> str:
        names = list(self._layers())
        if not -len(names) <= index < len(names):
            raise RangeError(
                f"This {type(self).__name__} has {len(names)} layers, numbered from 0, so it has "
                f"no layer {index}."
            )
        return names[index]

    def append(self, module: Module) -> Self:
        """Add a layer at the end."""
        number = len(self)
        while str(number) in attributes_of(self):  # a slice of a Sequential keeps its names
            number += 1
        self._put(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add layers at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def _places(self) -> list[tuple[str, Module]]:
        return list(self._layers().items())

    def _renumber(self, places: list[tuple[str, Module]]) -> None:
        """Hold these layers. Those that have a number for a name get that of their new place."""
        for name in self._layers():
            delattr(self, name)
        for number, (name, layer) in enumerate(places):
            self._put(str(number) if name.isdigit() else name, layer)

    def insert(self, index: int, module: Module) -> Self:
        """Add a layer before the one at `index`."""
        places = self.append(module)._places()
        places.insert(index, places.pop())
        self._renumber(places)
        return self

    def pop(self, index: int = -1) -> Module:
        """Remove a layer, and return it."""
        layer = self._layers()[self._name_at(index)]
        del self[index]
        return layer

    def __delitem__(self, index: int | slice) -> None:
        if not isinstance(index, slice):
            self._name_at(index)  # refuses a place that is not there
        places = self._places()
        del places[index]
        self._renumber(places)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __len__(self) -> int:
        return len(self._layers())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers().values())

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(self._name_at(index), module)


class ModuleList(Container):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> "ModuleList": ...
    def __getitem__(self, index: int | slice) -> Module:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return self._layers()[self._name_at(index)]


class Sequential(Container):
    """Runs its layers one after another. It takes layers, or one dict of layers by name."""

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named: Mapping[str, Any] = {str(number): layer for number, layer in enumerate(layers)}
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        for name, layer in named.items():
            self._put(name, layer)

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Module:
        if isinstance(index, slice):
            return Sequential(dict(self._places()[index]))
        return self._layers()[self._name_at(index)]

    def __add__(self, other: "Sequential") -> "Sequential":
        """The layers of both, numbered afresh. They are shared, not copied."""
        if not isinstance(other, Sequential):
            raise DTypeError(
                f"+ joins a Sequential to another, but got {type(other).__name__}. Add one layer "
                "with append()."
            )
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for name, layer in self._layers().items():
            try:
                input = layer(input)
            except (ShapeError, DTypeError) as error:
                place = f"(layer {name} of {type(self).__name__})"
                message = _with_place(str(error), type(layer).__name__, place)
                error.args = (message + _UNPACK * isinstance(input, tuple),)
                raise
        return input


def last_layer(model: object) -> object:
    """What makes the output of Sequentials, however they are nested. Any other model is its own."""
    while isinstance(model, Sequential) and len(model):
        model = model[-1]
    return model


def _with_place(message: str, layer_name: str, place: str) -> str:
    if message.startswith(f"{layer_name} expects"):
        return message.replace(layer_name, f"{layer_name} {place}", 1)
    return f"In {layer_name} {place}: {message}"
