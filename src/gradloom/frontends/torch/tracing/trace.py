"""One call of a module on fake tensors, which gives a program."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm

from gradloom.frontends.torch.calls import Call, as_nest, from_nest
from gradloom.frontends.torch.idioms import with_idioms_whole
from gradloom.frontends.torch.program import (
    Instruction,
    Nest,
    Program,
    references,
    without_dead_code,
)
from gradloom.frontends.torch.tracing.dispatch import Dispatcher
from gradloom.frontends.torch.tracing.functions import Functions
from gradloom.frontends.torch.tracing.numbers import KnownValues, Site
from gradloom.frontends.torch.tracing.patches import refusing_host_draws
from gradloom.frontends.torch.tracing.recorder import Recorder, Slot
from gradloom.frontends.torch.tracing.symbols import SYMBOLIC, Symbols
from gradloom.frontends.torch.tracing.values import TORCH_TYPES, Unsupported, our_type

_PYTORCHS_OWN = frozenset({"_parameters", "_buffers", "_flat_weights"})  # attributes of a module


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied one comes under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether their shapes are always equal. Comparing symbolic lengths would add guards."""
    return str(a.shape) == str(b.shape)


def _memory_in(attribute: str) -> Unsupported:
    return Unsupported(
        f"it remembers earlier calls in the attribute {attribute!r}",
        "Keep that in a buffer of a fixed shape, or pass it in and return it.",
    )


class Trace:
    """It leaves fake tensors in the module, which the caller restores."""

    def __init__(
        self,
        module: torch.nn.Module,
        names: Sequence[str],
        recorder: Recorder,
        answers: Mapping[Site, bool],
    ) -> None:
        """`names` are those of the arguments that `forward` takes by position."""
        self._module, self._names, self._recorder = module, names, recorder
        self._parts = dict(module.named_modules(remove_duplicate=False))
        self._symbols = Symbols()
        self._fake_mode = FakeTensorMode(shape_env=self._symbols.environment, static_shapes=True)
        self._dispatcher = Dispatcher(
            recorder, self._symbols, self._fake_mode, KnownValues(answers)
        )

    def program(self, call: Call, free_axes: Sequence[int]) -> Program:
        """`free_axes` says for each input how many of its leading lengths are symbols."""
        recorder, functions = self._recorder, Functions(self._dispatcher)
        shapes = [self._symbols.shape(at, x, free_axes[at]) for at, x in enumerate(call.shapes)]
        for part, mode in reversed(list(zip(self._parts.values(), call.modes, strict=True))):
            part.training = mode == "1"
            if isinstance(part, _BatchNorm) and part.momentum is None and part.track_running_stats:
                part.momentum = math.nan  # PyTorch would read the count of batches in Python
        states = self._fake_states()
        before = self._attributes()
        inputs = [{"value": number} for number in range(len(shapes))]
        # Setting `data` is no operator, so the dispatcher would not see it.
        data = mock.patch.object(
            FakeTensor, "data", property(torch.detach, self._set_data), create=True
        )
        with self._fake_mode, self._dispatcher.recording(), functions.intercepting(), data:
            outputs = self._outputs(call, shapes, inputs)
            self._assign_replaced(states)
            instructions = list(self._with_cumulative_means(recorder.instructions))
            instructions = without_dead_code(with_idioms_whole(instructions), outputs)
            guards, backwards = self._symbols.guards(), list(functions.backwards)
            for (name, _), value in before.items():
                if isinstance(value, torch.Tensor) and self._dispatcher.was_written(value):
                    raise _memory_in(name)
            if changed := self._changed_since(before):
                self._refuse_memory(call, shapes, changed)
        sizes, places = self._symbols.formulas, list(recorder.places)
        return Program(
            call.modes,
            call.inputs,
            call.types,
            sizes,
            guards,
            instructions,
            outputs,
            places,
            backwards,
        )

    def _with_cumulative_means(self, instructions: list[Instruction]) -> Iterator[Instruction]:
        """Gives each BatchNorm that has `momentum=None` one over its count of batches."""
        places, unknown = list(self._recorder.places), {"float": "nan"}
        for instruction in instructions:
            if instruction.operator == "batch_norm" and unknown in instruction.arguments:
                name = f"{places[instruction.place].module}.num_batches_tracked".lstrip(".")
                share = self._recorder.new_value()
                results = [(share["value"], "float32")]
                yield Instruction(
                    "reciprocal", [{"state": name}], results, instruction.place, False
                )
                arguments = [share if x == unknown else x for x in instruction.arguments]
                instruction = instruction._replace(arguments=arguments)
            yield instruction

    def _fake_states(self) -> dict[str, torch.Tensor]:
        """Puts fake tensors in the places of the parameters and buffers."""
        dispatcher, states = self._dispatcher, {}
        made: dict[int, torch.Tensor] = {}
        for name, tensor in list(named_tensors(self._module)):
            if id(tensor) not in made:
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                fake = made[id(tensor)] = dispatcher.empty(tensor.shape, dtype)
                if isinstance(tensor, torch.nn.Parameter):
                    fake._is_param = True  # so that isinstance takes it for a Parameter
                    fake.requires_grad_(tensor.requires_grad)
                dispatcher.bind(fake, Slot({"state": name}, our_type(dtype), state=name))
                dispatcher.stand_in(tensor, fake)
            states[name] = made[id(tensor)]
            self._put(name, states[name])
        return states

    def _outputs(self, call: Call, shapes: Sequence[Any], values: Sequence[Any]) -> Nest:
        tensors = []
        for (dtype, _), shape, value in zip(call.types, shapes, values, strict=True):
            tensors.append(self._dispatcher.empty(shape, TORCH_TYPES[dtype]))
            self._dispatcher.bind(tensors[-1], Slot(value, dtype))
        with refusing_host_draws():
            returned = self._call_module(from_nest(call.inputs, lambda _, at: tensors[at]))
        outputs = as_nest(returned, self._output)
        if outputs is None and returned is not None:
            raise Unsupported(
                f"it returns a {type(returned).__name__}", "Return tensors, in tuples or dicts."
            )
        return outputs

    def _call_module(self, arguments: dict[str, Any]) -> Any:
        extra = (f"*{number}" for number in itertools.count())
        names = itertools.takewhile(arguments.__contains__, itertools.chain(self._names, extra))
        positional = [arguments.pop(name) for name in names]
        return self._module(*positional, **arguments)

    def _output(self, value: Any) -> Nest:
        """An object that is no tensor and no container, such as a cache of keys, becomes None."""
        if isinstance(value, torch.Tensor) and self._dispatcher.slot(value).state is not None:
            value = value.clone()  # The buffer may yet be replaced.
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return self._dispatcher.argument(value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return as_nest(fields, self._output)
        return None

    def _assign_replaced(self, states: dict[str, torch.Tensor]) -> None:
        """As in `self.mean = 0.9 * self.mean + ...`. A buffer that gets a new shape is a cache."""
        replaced = [
            (name, states[name], tensor.clone())  # a copy, since it may be another old buffer
            for name, tensor in named_tensors(self._module)
            if states.get(name, tensor) is not tensor and _is_alike(states[name], tensor)
        ]
        for name, old, new in replaced:
            self._set_data(old, new)
            self._put(name, old)

    def _set_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not _is_alike(tensor, value):
            raise Unsupported("it gives a tensor's `data` another shape", "Make a new tensor.")
        with torch.no_grad():
            self._dispatcher.assign(tensor, value)

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        owner = self._parts[path]
        (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = (
            tensor
        )

    def _attributes(self) -> dict[tuple[str, int], Any]:
        """The numbers and tensors that the modules hold, directly or in a list, tuple or dict."""
        found = {}
        for path, part in self._parts.items():
            for name, value in (vars(part) | part._buffers).items():
                items = value.values() if isinstance(value, dict) else value
                for at, x in enumerate(
                    items if isinstance(value, dict | list | tuple) else [value]
                ):
                    if isinstance(x, torch.Tensor | int | float) and name not in _PYTORCHS_OWN:
                        found[f"{path}.{name}".lstrip("."), at] = x
        return found

    def _changed_since(self, before: dict[Any, Any]) -> dict[str, Any]:
        return {
            key[0]: value
            for key, value in self._attributes().items()
            if (old := before.get(key)) is not value
            and (isinstance(value, torch.Tensor) or isinstance(old, torch.Tensor) or old != value)
        }

    def _refuse_memory(self, call: Call, shapes: Sequence[Any], changed: dict[str, Any]) -> None:
        """A call has changed attributes. A second call shows whether the module remembers by them.

        A cache of constants, or a note that is never read, does no harm.
        """
        recorder, before = self._recorder, self._attributes()
        first_call = len(recorder.instructions)
        outputs = self._outputs(call, shapes, [recorder.new_value() for _ in shapes])
        from_data = set(range(len(shapes)))  # what the first call made from its inputs
        for instruction in recorder.instructions[:first_call]:
            if not from_data.isdisjoint(references(instruction.arguments, "value")):
                from_data.update(number for number, _ in instruction.results)
        second = without_dead_code(recorder.instructions[first_call:], outputs)
        used = references([outputs, *(x.arguments for x in second)], "value")
        again = self._changed_since(before).items()
        counters = [name for name, value in again if not isinstance(value, torch.Tensor)]
        if counters or not from_data.isdisjoint(used):
            raise _memory_in([*counters, *changed][0])
