"""The model that `gl.import_torch` makes: PyTorch's tree of modules, run by traced programs."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from gradloom.dtypes import DType, Shape
from gradloom.errors import DataError, UsageError
from gradloom.frontends.imported import ImportedModel
from gradloom.frontends.torch import calls, stored
from gradloom.frontends.torch.interpreter import Run
from gradloom.frontends.torch.library import Library
from gradloom.frontends.torch.stored import Outline
from gradloom.nn import initial
from gradloom.nn.loading import UnmatchedKeys, load_states
from gradloom.nn.module import Module, named_states, walk
from gradloom.tensors.context import Flag
from gradloom.tensors.record import TensorLike
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.watched import attributes_of


class TorchPart(Module):
    """Holds the weights and the mode of one of PyTorch's modules, under PyTorch's names."""

    _kind = ""  # the name of PyTorch's class

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        raise UsageError(
            f"This {self._kind} is a part of an imported model, which runs only as a whole. Import "
            "the PyTorch part by itself."
        )

    def __getitem__(self, key: int | str) -> Module:
        """A layer of a Sequential, a ModuleList or a ModuleDict."""
        children = dict(self.named_children())
        return children[key] if isinstance(key, str) else list(children.values())[key]

    def __setattr__(self, name: str, value: Any) -> None:
        held = attributes_of(self).get(name)
        is_alike = isinstance(held, State) and getattr(value, "shape", None) == held.shape
        if isinstance(held, Module | State) and not is_alike:
            raise UsageError(
                f"{name!r} is a part of an imported model, whose graph is fixed. Replace it in the "
                "PyTorch module, and import that again."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return self._kind + super().__repr__().removeprefix(type(self).__name__)


class TorchBatchNorm(TorchPart):
    """A part with running statistics, which `freeze` keeps."""

    def __init__(self) -> None:
        self._statistics_frozen = Flag(False)

    @property
    def statistics_frozen(self) -> bool:
        return self._statistics_frozen.get()

    @statistics_frozen.setter
    def statistics_frozen(self, frozen: bool) -> None:
        self._statistics_frozen.set(bool(frozen))

    def _keep_statistics(self, keep: bool) -> None:
        self.statistics_frozen = keep


class TorchWeight(Tensor):
    """A value in a state dict, which PyTorch's `load_state_dict` takes as it is."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        from gradloom.frontends.torch.tracing.values import with_torch_tensors

        arguments, keywords = with_torch_tensors((arguments, keywords or {}))
        return function(*arguments, **keywords)


class TorchModel(TorchPart, ImportedModel):
    """Computes what a PyTorch module does. It is called as that module is."""

    def __init__(self, outline: Outline, states: Mapping[str, State], library: Library) -> None:
        self._outline, self._library = outline, library
        parts: dict[str, TorchPart] = {}
        for path, kind in outline.modules:
            has_statistics = f"{path}.running_mean" in states
            part = (TorchBatchNorm() if has_statistics else TorchPart()) if path else self
            part._kind = kind
            if path:
                _attach(parts, path, part)
            parts[path] = part
        for path, state in states.items():
            _attach(parts, path, state)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        members = dict(walk(self))
        parts = {path: members[path] for path, _ in self._outline.modules}
        modes = "".join("01"[part.training] for part in parts.values() if isinstance(part, Module))
        arguments = calls.by_name(self._outline.arguments, inputs, keywords)
        call, tensors = calls.take_apart(modes, arguments)
        program, sizes = self._library.program_for(call)
        frozen = {
            path
            for path, part in parts.items()
            if isinstance(part, TorchBatchNorm) and part.statistics_frozen
        }
        states = {name: member for name, member in members.items() if isinstance(member, State)}
        return Run(program, sizes, states, self._library.constants, frozen).outputs(tensors)

    @property
    def input_names(self) -> list[str]:
        """The arguments of the PyTorch module's `forward`, in order."""
        return list(self._outline.arguments)

    def _example_forms(self) -> dict[str, tuple[Shape, DType]]:
        """Of one row of each input in the example, in `forward`'s order and without the labels.

        It is empty unless each argument was a batch of its own.
        """
        example, order = self._outline.example, self._outline.arguments
        forms = {name: (shape[1:], DType(dtype)) for name, dtype, shape in example if shape}
        names = sorted(
            forms.keys() - {"labels"}, key=lambda x: order.index(x) if x in order else len(order)
        )
        return {name: forms[name] for name in names} if len(forms) == len(example) else {}

    def train(self, mode: bool = True) -> Self:
        """A part that PyTorch's `train` leaves in eval mode stays in it here too."""
        super().train(mode)
        if mode:
            self._set_modes(self._outline.train_modes)
        return self

    def _set_modes(self, modes: str) -> None:
        members = dict(walk(self))
        for (path, _), mode in zip(self._outline.modules, modes, strict=True):
            if isinstance(part := members[path], Module):
                part.training = mode == "1"

    def _persistent_states(self) -> dict[str, State]:
        hidden = set(self._outline.not_persistent)
        return {name: x for name, x in named_states(self).items() if name not in hidden}

    def state_dict(self) -> dict[str, Tensor]:
        """The values under PyTorch's keys and in its shapes. Its `load_state_dict` takes them."""
        states = self._persistent_states().items()
        return {name: TorchWeight._of(state.detach()._node) for name, state in states}

    def load_state_dict(
        self, state_dict: Mapping[str, TensorLike], strict: bool = True
    ) -> UnmatchedKeys:
        """Assign all the values, which may be PyTorch's own, or none if one does not fit."""
        if isinstance(state_dict, Mapping):
            # As arrays, since convolutions' weights need no warning of their layout here.
            state_dict = {name: calls.host_value(x) for name, x in state_dict.items()}
        return load_states(self._kind, self._persistent_states(), {}, state_dict, strict)

    def _graph(self) -> dict[str, Any]:
        self._library.complete()
        return stored.to_json(self._outline, self._library.programs, self._library.constants)

    @classmethod
    def _from_graph(cls, graph: dict[str, Any]) -> Self:
        outline, programs, constants = stored.from_json(graph)
        states = {
            name: initial.constant(shape, 0)
            if is_parameter
            else initial.buffer(shape, 0, DType(dtype))
            for name, is_parameter, dtype, shape in outline.states
        }
        try:
            return cls(outline, states, Library(programs, constants))
        except UsageError as error:
            raise DataError(str(error).partition(". ")[0]) from None


def _attach(parts: Mapping[str, TorchPart], path: str, member: Module | State) -> None:
    owner, _, name = path.rpartition(".")
    is_note = owner and name in ("metadata", "preprocessing")  # only a whole model uses these
    if owner not in parts or not name or (hasattr(parts[owner], name) and not is_note):
        raise UsageError(
            f"{reprlib.repr(path)} cannot be the name of a part, since our modules use that name "
            "themselves. Rename it in the PyTorch module."
        )
    setattr(parts[owner], name, member)
