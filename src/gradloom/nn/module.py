"""Module: the base of every layer and model."""

import textwrap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar

from gradloom.errors import UsageError
from gradloom.nn.display import module_html
from gradloom.nn.initial import announce_part
from gradloom.nn.loading import EarlierForm, UnmatchedKeys, load_states
from gradloom.tensors.context import Flag, context
from gradloom.tensors.pytorch_hints import OF_MODULES, ForeignHabit
from gradloom.tensors.record import TensorLike
from gradloom.tensors.state import Buffer, Parameter, State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.attributes import follow
from gradloom.tensors.tracing.stored_views import refuse_stale_reads
from gradloom.tensors.tracing.watched import PARTS, Watched, attributes_of

Member: TypeAlias = "Module | State"
Kind = TypeVar("Kind")

# It is told of a module, its positional inputs and its output.
Observer: TypeAlias = Callable[["Module", tuple[Any, ...], Any], None]


class _Watching(threading.local):
    observer: Observer | None = None


_watching = _Watching()


class Module(Watched):
    """A layer or a model. Keep its parts in attributes, and write `forward`.

    Modules, parameters and buffers are found in its attributes, and in lists, tuples and dicts
    held there.
    """

    # What turns raw input into tensors and outputs into answers. It is saved with the model.
    preprocessing: Any = None
    # Notes of your own, as JSON values. They are saved with the model.
    metadata: Any = None

    # A built-in layer's constructor arguments, each kept in an attribute of the same name.
    # `repr` shows them and model files store them, so none may ever be renamed.
    _argument_names: ClassVar[tuple[str, ...]] = ()

    _training: Flag

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        announce_part()
        # Here and not in __init__, so that a subclass works without super().__init__().
        module = super().__new__(cls)
        module._training = Flag(True)
        return module

    def __init__(self) -> None:
        """Takes no arguments, so that a stray one is an error."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """What the module computes. Calling the module runs it."""
        raise UsageError(
            f"{type(self).__name__} has no forward method, so it cannot be called. Define "
            "forward(self, x), or use nn.Sequential to run layers one after another."
        )

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if context.stored_reads is not None:  # another module is calling this one
            output = self.forward(*inputs, **keywords)
        else:
            reads = context.stored_reads = {}
            try:
                output = self.forward(*inputs, **keywords)
            finally:
                context.stored_reads = None
            refuse_stale_reads(reads)
        if _watching.observer is not None:
            _watching.observer(self, inputs, output)
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        held = attributes_of(self).get(name)
        if isinstance(held, State) and not isinstance(value, State | None):
            kind = type(held).__name__
            raise UsageError(
                f"{type(self).__name__}.{name} is a {kind}, and setting it to a "
                f"{type(value).__name__} would take it out of the model. Change its value with "
                f"{name}.assign(value), or replace it with nn.{kind}(value)."
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # or the type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name in OF_MODULES:
                raise ForeignHabit(f"A module has no `{name}`. {OF_MODULES[name]}")
            # Fails again, with the first error: that of a property, if one raised it.
            return object.__getattribute__(self, name)

    # Its parts. Something that is held under several names is listed once, under the first.

    def _parts(self) -> tuple[tuple[str, Any], ...]:
        attributes = attributes_of(self).items()
        return tuple((name, value) for name, value in attributes if any(_found_in(name, value)))

    def named_children(self) -> list[tuple[str, "Module"]]:
        """The modules that it holds itself, each with its name."""
        return _distinct(members(self), Module)

    def children(self) -> list["Module"]:
        """The modules that it holds itself."""
        return [child for _, child in self.named_children()]

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, named "", and every module inside it."""
        return _distinct(walk(self), Module)

    def modules(self) -> list["Module"]:
        """This module and every module inside it."""
        return [module for _, module in self.named_modules()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters inside it, each with its dotted name."""
        return _distinct(walk(self), Parameter)

    def parameters(self) -> list[Parameter]:
        """The parameters inside it, frozen ones included."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Buffer]]:
        """The buffers inside it, each with its dotted name."""
        return _distinct(walk(self), Buffer)

    def buffers(self) -> list[Buffer]:
        """The buffers inside it."""
        return [buffer for _, buffer in self.named_buffers()]

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call `function` on each module inside, innermost first, and then on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    # Its state.

    def state_dict(self) -> dict[str, Tensor]:
        """The value of each parameter and buffer now, under each of its names."""
        return {name: state.detach() for name, state in named_states(self).items()}

    def load_state_dict(
        self, state_dict: Mapping[str, TensorLike], strict: bool = True
    ) -> UnmatchedKeys:
        """Assign all the values, or none if one does not fit.

        With `strict=False`, names may be missing or unknown; they are returned.
        """
        states, forms = named_states(self), earlier_forms(self)
        return load_states(type(self).__name__, states, forms, state_dict, strict)

    def _earlier_forms(self) -> dict[str, EarlierForm]:
        """By attribute, for a built-in layer whose state an earlier release stored differently."""
        return {}

    # Its modes. Compiled functions follow them.

    @property
    def training(self) -> bool:
        return self._training.get()

    @training.setter
    def training(self, mode: bool) -> None:
        self._training.value = bool(mode)

    def train(self, mode: bool = True) -> Self:
        """Put this module and those inside it in train mode, in which dropout is on."""
        if not isinstance(mode, bool):
            raise UsageError(
                f"train() only switches the mode, with True or False, but got "
                f"{type(mode).__name__}. To train on data, call gl.fit(model, data, ...)."
            )
        self.training = mode
        for child in self.children():
            child.train(mode)  # a subclass may override it, to keep a part in eval mode
        return self

    def eval(self) -> Self:
        """Put this module and those inside it in eval mode, in which dropout is off."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter with False, or let it train again with True."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        """Keep training from changing it: its parameters, and BatchNorm's running statistics."""
        return self.requires_grad_(False).apply(lambda module: module._keep_statistics(True))

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self.requires_grad_(True).apply(lambda module: module._keep_statistics(False))

    def _keep_statistics(self, keep: bool) -> None:
        """For a layer that gathers statistics in train mode."""

    def _arguments(self) -> dict[str, Any]:
        """The keywords that build this layer again."""
        arguments = {name: getattr(self, name) for name in self._argument_names}
        if "bias" in arguments:  # the argument is a switch, but the attribute is the parameter
            arguments["bias"] = arguments["bias"] is not None
        return arguments

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return module_html(self)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        lines = [f"({name}): {part!r}" for name, part in members(self) if isinstance(part, Module)]
        if not lines:
            return f"{type(self).__name__}({arguments})"
        body = textwrap.indent("\n".join([arguments, *lines] if arguments else lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def members(module: Module) -> Iterator[tuple[str, Member]]:
    """The modules, parameters and buffers that `module` holds itself, under each of their names."""
    follow(module, PARTS)
    for name, value in attributes_of(module).items():
        yield from _found_in(name, value)


def _found_in(name: str, value: Any) -> Iterator[tuple[str, Member]]:
    if isinstance(value, Module | State):
        yield name, value
    elif isinstance(value, list | tuple | deque | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, str | int | float):  # a vocabulary may be long
                yield from _found_in(f"{name}.{key}", item)
    elif isinstance(value, set | frozenset) and any(isinstance(x, Module | State) for x in value):
        raise UsageError(
            f"The attribute {name!r} keeps layers or parameters in a set, where they have no "
            "order and no names. Use a list or a dict."
        )


def walk(
    module: Module, path: str = "", holders: tuple[Module, ...] = ()
) -> Iterator[tuple[str, Member]]:
    """`module` and all that is inside it, under each dotted name, in PyTorch's order."""
    if any(holder is module for holder in holders):
        raise UsageError(
            f"{type(holders[0]).__name__} holds a module inside itself, at {path!r}. Pass that "
            "module to forward instead, or keep it with weakref.ref."
        )
    yield path, module
    found = [(f"{path}.{name}" if path else name, member) for name, member in members(module)]
    for kind in Parameter, Buffer:
        yield from ((name, member) for name, member in found if isinstance(member, kind))
    for name, member in found:
        if isinstance(member, Module):
            yield from walk(member, name, (*holders, module))


def named_states(module: Module) -> dict[str, State]:
    """Every parameter and buffer inside `module`; a tied one under each of its names."""
    return {name: member for name, member in walk(module) if isinstance(member, State)}


def earlier_forms(module: Module) -> dict[str, EarlierForm]:
    """Those of all the layers inside `module`. Today's names and the earlier ones are dotted."""
    forms = {}
    for path, member in walk(module):
        if isinstance(member, Module):
            prefix = f"{path}." if path else ""
            for name, form in member._earlier_forms().items():
                forms[prefix + name] = form._replace(name=prefix + form.name)
    return forms


def _distinct(named: Iterator[tuple[str, Member]], kind: type[Kind]) -> list[tuple[str, Kind]]:
    first: dict[int, tuple[str, Kind]] = {}
    for name, member in named:
        if isinstance(member, kind):
            first.setdefault(id(member), (name, member))
    return list(first.values())


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Eval mode for a while. Afterwards each module inside has the mode that it had before."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Tell `observer` of each call of a module that this thread finishes."""
    before, _watching.observer = _watching.observer, observer
    try:
        yield
    finally:
        _watching.observer = before
