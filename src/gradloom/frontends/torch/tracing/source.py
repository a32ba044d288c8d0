"""The PyTorch module behind an imported model, and a trace of one call of it."""

import copy
import inspect
import itertools
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as symbolic_settings

from gradloom.dtypes import Array, as_array
from gradloom.errors import UsageError
from gradloom.frontends.torch.calls import Call, as_nest, from_nest, host_value
from gradloom.frontends.torch.idioms import with_idioms_whole
from gradloom.frontends.torch.program import Nest, Program, without_dead_code
from gradloom.frontends.torch.stored import Outline
from gradloom.frontends.torch.tracing.dispatch import Dispatcher
from gradloom.frontends.torch.tracing.functions import Functions
from gradloom.frontends.torch.tracing.recorder import Recorder, Slot
from gradloom.frontends.torch.tracing.symbols import SYMBOLIC, Symbols
from gradloom.frontends.torch.tracing.values import OUR_TYPES, TORCH_TYPES, Unsupported, our_type
from gradloom.nn import initial
from gradloom.tensors.state import Buffer, Parameter, State


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    return module


def _named_modules(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return list(module.named_modules(remove_duplicate=False))


def _named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def copied_states(module: torch.nn.Module) -> dict[str, State]:
    """The parameters and buffers as ours, with floats as float32. A tied one has several names."""
    made: dict[int, State] = {}
    states = {}
    for name, tensor in _named_tensors(module):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.dtype not in OUR_TYPES:
            raise UsageError(
                f"{name!r} has no values yet, or a type that we lack ({tensor.dtype}). Load the "
                "weights, call a lazy module once, and use real numbers that are not quantised."
            )
        if id(tensor) not in made:
            values = as_array(host_value(tensor))
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                made[id(tensor)] = Parameter(values, tensor.requires_grad)
            else:
                made[id(tensor)] = initial.holding(Buffer, values)
        states[name] = made[id(tensor)]
    return states


class Source:
    """A copy of the module without its weights, so that the user may change the original."""

    def __init__(self, module: torch.nn.Module) -> None:
        memo: dict[int, Any] = {}
        for _, tensor in _named_tensors(module):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            memo[id(tensor)] = (
                torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            )
        for _, part in _named_modules(module):
            # deepcopy refuses a tensor with history, such as the weight that weight_norm leaves.
            tensors = [x for x in vars(part).values() if isinstance(x, torch.Tensor)]
            memo.update((id(x), x) for x in tensors if not x.is_leaf)
        try:
            self._module = copy.deepcopy(module, memo)
        except Exception:  # It holds a lock, a file or the like. A trace leaves it as it was.
            self._module = module
        self._parts = _named_modules(self._module)
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = inspect.signature(self._module.forward).parameters.values()
        self._arguments = [x.name for x in parameters if x.kind in positional]

    def modes(self) -> str:
        return "".join("01"[part.training] for _, part in self._parts)

    def outline(self, states: Mapping[str, State]) -> Outline:
        with self._restoring():
            self._module.train()
            train_modes = self.modes()
        return Outline(
            [(path, type(part).__name__) for path, part in self._parts],
            [(name, isinstance(x, Parameter), x.dtype.name, x.shape) for name, x in states.items()],
            [
                f"{path}.{name}" if path else name
                for path, part in self._parts
                for name in sorted(part._non_persistent_buffers_set)
            ],
            self._arguments,
            train_modes,
        )

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """Afterwards each module has its attributes again, and its lists and dicts their items."""
        holders = [vars(part) for _, part in self._parts]
        holders += [x for holder in holders for x in holder.values() if isinstance(x, dict | list)]
        contents = [holder.copy() for holder in holders]
        try:
            yield
        finally:
            for holder, content in zip(holders, contents, strict=True):
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(content)

    def trace(self, call: Call, constants: dict[str, Array]) -> Program:
        """With every length free if the module's code allows; else only the batch's, or none."""
        for free_axes in (max((len(shape) for shape in call.shapes), default=0), 1, 0):
            paths = {id(part): path for path, part in reversed(self._parts)}
            recorder = Recorder(len(call.shapes), paths, constants)
            try:
                with self._restoring():
                    return self._trace(call, recorder, free_axes)
            except (Exception, Unsupported) as error:
                if free_axes == 0:
                    raise self._refusal(error, recorder) from error
                if __import__("os").environ.get("DBG"):
                    traceback.print_exc(-5)
        raise AssertionError

    def _refusal(self, error: BaseException, recorder: Recorder) -> UsageError:
        module, line = recorder.place(list(traceback.walk_tb(error.__traceback__))[::-1])
        start = f"{type(self._module).__name__} cannot be imported"
        place = f"in {module or 'its own forward'}, at {line}"
        if isinstance(error, Unsupported):
            return UsageError(f"{start}: {place}, {error.cause}. {error.remedy}")
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return UsageError(
            f"{start} with these arguments: {place}, PyTorch raised {type(error).__name__}: "
            f"{cause}. Check that the module itself takes them."
        )

    def _trace(self, call: Call, recorder: Recorder, free_axes: int) -> Program:
        symbols = Symbols()
        fake_mode = FakeTensorMode(shape_env=symbols.environment, static_shapes=True)
        dispatcher = Dispatcher(recorder, symbols, fake_mode)
        functions = Functions(dispatcher)
        with _tracing_settings(), self._symbolic_len():
            tensors = []
            for number, ((dtype, _), shape) in enumerate(zip(call.types, call.shapes, strict=True)):
                lengths = symbols.shape(number, shape, free_axes)
                tensors.append(dispatcher.empty(lengths, TORCH_TYPES[dtype]))
                dispatcher.bind(tensors[-1], Slot({"value": number}, dtype))
            for (_, part), mode in reversed(list(zip(self._parts, call.modes, strict=True))):
                part.training = mode == "1"
            fakes = self._fake_states(dispatcher)
            arguments = from_nest(call.inputs, lambda _, number: tensors[number])
            with fake_mode, dispatcher.recording(), functions.intercepting():
                returned = self._call_module(arguments)
                outputs = _output_nest(returned, dispatcher)
                for name, tensor in _named_tensors(self._module):
                    if name in fakes and tensor is not fakes[name]:  # as in self.mean = ...
                        with torch.no_grad():
                            dispatcher.assign(fakes[name], tensor)
        guards = symbols.guards()
        return Program(
            call.modes,
            call.inputs,
            call.types,
            symbols.formulas,
            guards,
            without_dead_code(with_idioms_whole(recorder.instructions), outputs),
            outputs,
            list(recorder.places),
            functions.backwards,
        )

    @contextmanager
    def _symbolic_len(self) -> Iterator[None]:
        """Python's `len` makes a plain integer, which would fix the program to one batch size.

        So the files that define the modules get a `len` of their own for a while.
        """
        forwards = (inspect.unwrap(type(part).forward) for _, part in self._parts)
        spaces = {id(x): x for forward in forwards if (x := getattr(forward, "__globals__", None))}
        changed = [space for space in spaces.values() if "len" not in space]
        for space in changed:
            space["len"] = _length
        try:
            yield
        finally:
            for space in changed:
                del space["len"]

    def _fake_states(self, dispatcher: Dispatcher) -> dict[str, torch.Tensor]:
        """Puts fake tensors in the places of the parameters and buffers."""
        made: dict[int, torch.Tensor] = {}
        fakes = {}
        parts = dict(self._parts)
        for name, tensor in list(_named_tensors(self._module)):
            if id(tensor) not in made:
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                fake = made[id(tensor)] = dispatcher.empty(tensor.shape, dtype)
                if isinstance(tensor, torch.nn.Parameter):
                    fake._is_param = True  # so that isinstance takes it for a Parameter
                    fake.requires_grad_(tensor.requires_grad)
                dispatcher.bind(fake, Slot({"state": name}, our_type(dtype), state=name))
                dispatcher.stand_in(tensor, fake)
            path, _, attribute = name.rpartition(".")
            owner = parts[path]
            holder = owner._parameters if attribute in owner._parameters else owner._buffers
            holder[attribute] = fakes[name] = made[id(tensor)]
        return fakes

    def _call_module(self, arguments: dict[str, Any]) -> Any:
        extra = (f"*{number}" for number in itertools.count())
        names = itertools.takewhile(arguments.__contains__, itertools.chain(self._arguments, extra))
        positional = [arguments.pop(name) for name in names]
        return self._module(*positional, **arguments)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextmanager
def _tracing_settings() -> Iterator[None]:
    with ExitStack() as stack:
        # Libraries such as transformers ask these, and then skip shortcuts that read the data.
        for flag in "_is_compiling_flag", "_is_exporting_flag":
            stack.enter_context(mock.patch.object(torch.compiler, flag, True))
        # Like torch._assert_async, this check of a tensor's values is left out.
        stack.enter_context(mock.patch.object(torch, "_check_tensor_all_with", lambda *_: None))
        # PyTorch's choice among its own kernels would add guards, or fuse whole layers.
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        stack.enter_context(mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        stack.enter_context(symbolic_settings.patch(backed_size_oblivious=True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        yield


def _output_nest(returned: Any, dispatcher: Dispatcher) -> Nest:
    """An object that is no tensor and no container, such as a cache of keys, becomes None."""

    def leaf(value: Any) -> Nest:
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return dispatcher.argument(value)
        return None

    return as_nest(returned, leaf)
