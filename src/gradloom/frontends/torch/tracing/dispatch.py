"""The dispatch mode that sees each ATen operator of a trace.

An operator of our table becomes an instruction, and runs on fake tensors to find its results'
shapes. Any other is taken apart by PyTorch's own decompositions, whose operators come here in turn.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch._decomp
import torch._refs
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradloom.frontends.torch.aten import OPERATORS
from gradloom.frontends.torch.aten.complex import PREFIX
from gradloom.frontends.torch.calls import as_nest
from gradloom.frontends.torch.program import Argument
from gradloom.frontends.torch.tracing import numbers
from gradloom.frontends.torch.tracing.complex_numbers import (
    as_pairs,
    involves_complex,
    is_complex,
    stored_type,
)
from gradloom.frontends.torch.tracing.recorder import Recorder, Slot, View
from gradloom.frontends.torch.tracing.shape_rules import fake_results, like, run
from gradloom.frontends.torch.tracing.symbols import SYMBOLIC, Symbols
from gradloom.frontends.torch.tracing.values import Unsupported, our_array, our_type

aten = torch.ops.aten

# Arguments that say where or how a tensor is stored. Instructions leave them out.
_STORAGE_ARGUMENTS = frozenset(
    {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "copy"}
)
# They give their first argument's values, in its own memory or in a copy, and perhaps cast.
_CONVERSIONS = frozenset(
    {"to", "type_as", "_to_copy", "contiguous", "clone", "lift_fresh", "lift_fresh_copy", "alias"}
    | {"resolve_conj", "resolve_neg", "conj", "positive", "real"}
)
# They read shapes alone, or check what a fake tensor cannot show.
_QUERIES = frozenset(
    {"size", "sym_size", "stride", "sym_stride", "numel", "sym_numel", "dim", "storage_offset"}
    | {"sym_storage_offset", "is_contiguous", "sym_is_contiguous", "is_floating_point"}
    | {"is_complex", "is_same_size", "is_signed", "is_conj", "is_neg", "result_type", "can_cast"}
    | {"promote_types", "_has_compatible_shallow_copy_type", "_assert_tensor_metadata"}
)
_WITH_WINDOWS = ("conv", "max_pool", "avg_pool")
_MASKS = (torch.bool, torch.uint8)
_ASSERTIONS = frozenset({"_assert_async", "_assert_scalar", "_linalg_check_errors"})
# They are in-place, but change what a tensor views and none of its elements.
_RESHAPES_IN_PLACE = frozenset({"unsqueeze_", "squeeze_", "transpose_", "t_", "detach_"})
# The places of the running statistics, which these write although their schemas do not say so.
_STATISTICS = {"batch_norm": (3, 4), "instance_norm": (3, 4)}


def name_of(operator: Any) -> str:
    """As in the table: "add.Tensor", or "relu" for the default overload."""
    name = operator._schema.name.removeprefix("aten::")
    return f"{name}.{operator._schema.overload_name}" if operator._schema.overload_name else name


class Dispatcher(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self,
        recorder: Recorder,
        symbols: Symbols,
        fake_mode: FakeTensorMode,
        known: numbers.KnownValues,
    ) -> None:
        super().__init__()
        self.recorder, self.symbols, self.fake_mode = recorder, symbols, fake_mode
        # By id. Each entry holds its tensor, so that no other can get that id.
        self._slots: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._fakes: dict[int, tuple[torch.Tensor, FakeTensor]] = {}
        self._decomposing: list[Any] = []
        self.known = known

    # Tensors.

    def bind(self, tensor: torch.Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = tensor, slot

    def stand_in(self, real: torch.Tensor, fake: FakeTensor) -> None:
        self._fakes[id(real)] = real, fake

    def empty(self, shape: Sequence[Any], dtype: torch.dtype) -> FakeTensor:
        with _disable_current_modes(), self.fake_mode:
            return torch.empty(shape, dtype=dtype)

    def fake(self, tensor: torch.Tensor) -> FakeTensor:
        """A real tensor that is not state becomes a constant of the model."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._fakes:
            if tensor.requires_grad or tensor.is_meta or tensor.layout != torch.strided:
                raise Unsupported(
                    f"it uses a {tensor.layout} tensor of shape {tuple(tensor.shape)} that needs a "
                    "gradient or has no plain values, and that is none of its parameters",
                    "Register it as a parameter of the module, or detach it.",
                )
            with _disable_current_modes():
                array = our_array(as_pairs(tensor))
            fake = self.empty(tensor.shape, tensor.dtype)
            self.bind(fake, Slot(self.recorder.constant(array), array.dtype.name))
            self.stand_in(tensor, fake)
            self.known.note_constant(fake, tensor)
        return self._fakes[id(tensor)][1]

    def was_written(self, real: torch.Tensor) -> bool:
        return id(real) in self._fakes and self.slot(real).version > 0

    def slot(self, tensor: torch.Tensor) -> Slot:
        entry = self._slots.get(id(self.fake(tensor)))
        if entry is None:
            raise Unsupported(
                "it uses a tensor that no ATen operator made", "Make it with PyTorch's functions."
            )
        return entry[1]

    def argument(self, value: Any) -> Argument:
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        return as_nest(value, self._leaf)

    def _operand(self, value: Any) -> Argument:
        """An argument that may be complex, for an operator that knows how such a one is held."""
        if isinstance(value, list | tuple):
            return [self._operand(item) for item in value]
        if isinstance(value, complex):
            return self.recorder.constant(np.array([value.real, value.imag], np.float32))
        if isinstance(value, torch.Tensor):
            return self.recorder.read(self.slot(value))
        return self.argument(stored_type(value) if isinstance(value, torch.dtype) else value)

    def _leaf(self, value: Any) -> Argument:
        if isinstance(value, torch.Tensor):
            if value.is_complex():
                raise Unsupported(
                    "a complex tensor leaves it", "Return it through torch.view_as_real()."
                )
            return self.recorder.read(self.slot(value))
        if isinstance(value, SYMBOLIC):
            return self.symbols.argument(value)
        if isinstance(value, torch.dtype):
            return our_type(value)
        raise Unsupported(f"it passes {value!r} to an operator", "Pass tensors and real numbers.")

    # Operators.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = arguments
        arguments, keywords = _pytree.tree_map_only(
            torch.Tensor, self.fake, (arguments, keywords or {})
        )
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        name = name_of(operator)
        family = name.partition(".")[0]
        if operator.namespace in ("prim", "profiler") or family in _QUERIES:
            return run(operator, arguments, keywords)
        if family in _ASSERTIONS:
            return None
        if family in numbers.READERS:
            return self.known.read(operator, arguments)
        if family == "index" and any(x is not None and x.dtype in _MASKS for x in arguments[1]):
            raise _data_dependent(operator)
        is_on_complex = involves_complex(family, arguments, keywords)
        if is_on_complex and family in ("conj", "_conj"):  # a view that PyTorch would apply later
            return self._record(aten.conj_physical.default, f"{PREFIX}conj_physical", arguments, {})
        if family in _CONVERSIONS and not (is_on_complex and family == "real"):
            return self._convert(operator, arguments, keywords)
        entry = PREFIX + name if is_on_complex else name
        if (
            entry in OPERATORS
            and not operator._schema.is_mutable
            and family not in _RESHAPES_IN_PLACE
        ):
            return self._record(operator, entry, arguments, keywords)
        if operator._schema.is_mutable or family in _RESHAPES_IN_PLACE:
            written = self._write(operator, name, arguments, keywords)
            return given[0] if given and written is arguments[0] else written
        return self._decompose(operator, arguments, keywords)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Below autograd, where an operator such as `linear` has not yet been taken apart."""
        with torch._C._AutoDispatchBelowAutograd(), self:
            yield

    def _arguments(self, operator: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """All of them, in the order of the schema."""
        return [
            given[at] if at < len(given) else keywords.get(x.name, _default(x))
            for at, x in enumerate(operator._schema.arguments)
            if x.name not in _STORAGE_ARGUMENTS
        ]

    def _record(self, operator: Any, name: str, given: Any, keywords: Any) -> Any:
        listed = self._arguments(operator, given, keywords)
        arguments = self._operand(listed)
        made = fake_results(operator, name, given, keywords)
        if name.startswith(_WITH_WINDOWS) and isinstance(made, torch.Tensor):
            made = like(made, [*map(self.symbols.named, made.shape)])
        is_single = isinstance(made, torch.Tensor)
        results = [made] if is_single else list(made)
        first = given[0] if given and isinstance(given[0], torch.Tensor) else None
        if made is first and name != "detach":
            return made  # such as dropout in eval mode
        if name.startswith(PREFIX):
            arguments += [is_complex(listed), any(is_complex(results))]
        dtypes = [our_type(stored_type(x.dtype)) for x in results]
        values = self.recorder.emit(name, arguments, dtypes)
        self.known.note(operator, given, keywords, made)
        for at, (result, value, dtype) in enumerate(zip(results, values, dtypes, strict=True)):
            slot = Slot(value, dtype)
            if first is not None and _share_memory(first, result):
                base, which = self.slot(first), None if is_single else at
                slot.view = View(base, name, arguments[1:], which, torch.is_grad_enabled())
                slot.version = base.root.version
            self.bind(result, slot)
        for at in _STATISTICS.get(name, ()):
            if given[at] is not None:
                self.slot(given[at]).version += 1
        return made

    def _convert(self, operator: Any, given: Any, keywords: Any) -> Any:
        source = given[0]
        given = [torch.device("cpu") if isinstance(x, torch.device) else x for x in given]
        made = run(operator, given, keywords)
        if made is not source:
            base, dtype = self.slot(source), our_type(stored_type(made.dtype))
            name, marks = "alias", []
            if source.is_complex() or made.is_complex():
                name, marks = f"{PREFIX}alias", [[source.is_complex()], made.is_complex()]
            (value,) = self.recorder.emit(name, [self.recorder.read(base), *marks], [dtype])
            view = View(base, name, marks, None, torch.is_grad_enabled())
            is_shared = _share_memory(source, made)
            self.bind(
                made, Slot(value, dtype, *((view, None, base.root.version) if is_shared else ()))
            )
            self.known.note(operator, given, keywords, made)
        return made

    def _write(self, operator: Any, name: str, given: Any, keywords: Any) -> Any:
        """An in-place operator, or one with `out=`, as its plain twin and a write."""
        outs = [x.name for x in operator._schema.arguments if x.is_out]
        twin = _plain_twin(operator)
        if twin is None:
            return self._decompose(operator, given, keywords)
        targets = [keywords[out] for out in outs] or [given[0]]
        plain_keywords = {key: x for key, x in keywords.items() if key not in outs}
        # The twin may lack a default that the operator has.
        omitted = [
            _default(x) for x in operator._schema.arguments[len(given) :] if not x.kwarg_only
        ]
        with self.recording():
            made = twin(*given, *omitted, **plain_keywords)
        if name.partition(".")[0] in _RESHAPES_IN_PLACE:
            slot = copy.copy(self.slot(made))
            if name != "detach_":
                run(operator, given, keywords)
            self.bind(given[0], slot)
            self.known.note_write(given[0], made)
            return given[0]
        for target, result in zip(targets, _pytree.tree_leaves(made), strict=True):
            if outs and target.numel() == 0:
                target.resize_(result.shape)
            self.assign(target, result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_complex() != source.is_complex():
            raise Unsupported("it writes between real and complex tensors", "Convert with .to().")
        slot, value = self.slot(target), self._operand(source)
        if our_type(stored_type(source.dtype)) != slot.dtype or "state" in value:
            (value,) = self.recorder.emit("alias", [value], [slot.dtype])
        has_history = stored_type(target.dtype).is_floating_point and not torch.is_grad_enabled()
        self.recorder.write(slot, value, keeps_history=has_history)
        self.known.note_write(target, source)

    def _decompose(self, operator: Any, given: Any, keywords: Any) -> Any:
        rules: list[Callable[..., Any]] = []
        if torch._C._dispatch_has_kernel(operator.name()) and operator._can_decompose():
            rules.append(operator.decompose)
        if operator in torch._decomp.decomposition_table:
            rules.append(torch._decomp.decomposition_table[operator])
        if torch.Tag.dynamic_output_shape in operator.tags:
            raise _data_dependent(operator)
        self._decomposing.append(operator)
        try:
            for rule in rules if self._decomposing.count(operator) < 4 else ():
                with self.recording():
                    made = rule(*given, **keywords)
                if made is not NotImplemented:
                    return made
            raise Unsupported(
                f"gradloom has no operator {_spelled(self._decomposing[0])}",
                "Write that step with other operators.",
            )
        finally:
            self._decomposing.pop()


def _spelled(operator: Any) -> str:
    return str(operator).removesuffix(".default")


def _data_dependent(operator: Any) -> Unsupported:
    return Unsupported(
        f"the shape of the result of {_spelled(operator)} depends on the data",
        "Keep the shape fixed, for example with torch.where(mask, x, 0).",
    )


def _default(argument: Any) -> Any:
    return argument.default_value if argument.has_default_value() else None


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def _plain_twin(operator: Any) -> Any:
    """The overload that returns what `operator` writes, such as add.Tensor for add_.Tensor."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in overload._schema.arguments if not x.is_out]

    family = name_of(operator).partition(".")[0]
    plain = f"__{family[3:]}" if family.startswith("__i") else family.removesuffix("_")
    for packet in getattr(aten, plain, None), getattr(aten, f"{plain}_functional", None):
        for overload in (getattr(packet, name) for name in packet.overloads()) if packet else ():
            if not overload._schema.is_mutable and inputs(overload) == inputs(operator):
                return overload
    return None
