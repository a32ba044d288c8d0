"""The PyTorch module behind an imported model, from which its programs are traced."""

import copy
import dis
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from gradloom.dtypes import Array, as_array
from gradloom.errors import UsageError
from gradloom.frontends.torch.calls import Call, by_name, host_value, input_names, take_apart
from gradloom.frontends.torch.program import Program
from gradloom.frontends.torch.stored import Outline
from gradloom.frontends.torch.tracing.numbers import Site, UnknownValue
from gradloom.frontends.torch.tracing.patches import restoring, tracing_settings
from gradloom.frontends.torch.tracing.recorder import Recorder, place_of
from gradloom.frontends.torch.tracing.trace import Trace, named_tensors
from gradloom.frontends.torch.tracing.values import OUR_TYPES, Unsupported
from gradloom.nn import initial
from gradloom.tensors.state import Buffer, Parameter, State


def copied_states(module: torch.nn.Module) -> dict[str, State]:
    """The parameters and buffers as ours, with floats as float32. A tied one has several names."""
    made: dict[int, State] = {}
    states = {}
    for name, tensor in named_tensors(module):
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


def _is_raised_in(code: CodeType, outcome: object) -> bool:
    """Whether a trace ended at a `raise` or an `assert` of this very function."""
    if not isinstance(outcome, Exception) or (last := outcome.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    is_there = last.tb_frame.f_code is code
    return is_there and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


class Source:
    """A copy of the module without its weights, so that the user may change the original."""

    def __init__(self, module: torch.nn.Module) -> None:
        memo: dict[int, Any] = {}
        for _, tensor in named_tensors(module):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            empty = torch.zeros((), dtype=dtype, device="cpu").expand(
                tensor.shape
            )  # takes no memory
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            memo[id(tensor)] = (
                torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            )
        for path, part in module.named_modules():
            if part._backward_hooks or part._backward_pre_hooks:
                raise UsageError(
                    f"{path or type(module).__name__} has a backward hook, which an imported model "
                    "would not run. Remove it, or write it as a torch.autograd.Function."
                )
            # deepcopy refuses a tensor with history, such as the weight that weight_norm leaves.
            tensors = [x for x in vars(part).values() if isinstance(x, torch.Tensor)]
            memo.update((id(x), x) for x in tensors if not x.is_leaf)
        try:
            self._module = copy.deepcopy(module, memo)
        except Exception:  # It holds a lock, a file or the like. A trace leaves it as it was.
            self._module = module
        # transformers may have swapped layers for compiled extensions, which we cannot trace.
        for part in self._module.modules() if self._module is not module else ():
            if getattr(part, "use_kernels", False) is True and hasattr(part, "reset_kernels"):
                part.reset_kernels()
        self._parts = list(self._module.named_modules(remove_duplicate=False))
        self._paths = {id(part): path for path, part in reversed(self._parts)}
        self._answers: dict[Site, bool] = {}
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = inspect.signature(self._module.forward).parameters.values()
        self._arguments = [x.name for x in parameters if x.kind in positional]
        with restoring([part for _, part in self._parts]):
            self._module.train()
            self.train_modes = self.modes()

    def modes(self) -> str:
        return "".join("01"[part.training] for _, part in self._parts)

    def outline(self, states: Mapping[str, State], inputs: Any, keywords: Any) -> Outline:
        """`inputs` and `keywords` are the example's."""
        call, _ = take_apart("", by_name(self._arguments, inputs, keywords))
        names = input_names(call.inputs)
        return Outline(
            [(path, type(part).__name__) for path, part in self._parts],
            [(name, isinstance(x, Parameter), x.dtype.name, x.shape) for name, x in states.items()],
            [
                f"{path}.{name}" if path else name
                for path, part in self._parts
                for name in sorted(part._non_persistent_buffers_set)
            ],
            self._arguments,
            self.train_modes,
            [
                (name, dtype, x)
                for name, (dtype, _), x in zip(names, call.types, call.shapes, strict=True)
            ],
        )

    def trace(self, call: Call, constants: dict[str, Array], *, is_general: bool) -> Program:
        """With every length free if the module's code allows; else only the batch's, or none."""
        ranks = [len(shape) for shape in call.shapes]
        free = tuple(rank if is_general or rank <= 3 else 1 for rank in ranks)
        attempts = list(dict.fromkeys([free, tuple(min(n, 1) for n in ranks), (0,) * len(ranks)]))
        while True:
            attempt = functools.partial(self._attempt, call, constants, attempts[0])
            outcome = attempt(self._answers)
            if isinstance(outcome, Program):
                return outcome
            if isinstance(outcome, UnknownValue):
                if not self._answer_check(outcome.site, attempt):
                    raise self._refusal(outcome) from None
            elif len(attempts) == 1:
                raise self._refusal(outcome) from outcome
            else:
                del attempts[0]

    def _attempt(
        self,
        call: Call,
        constants: dict[str, Array],
        free_axes: Sequence[int],
        answers: Mapping[Site, bool],
    ) -> Program | BaseException:
        parts = [part for _, part in self._parts]
        recorder = Recorder(len(call.shapes), self._paths, constants)
        try:
            with tracing_settings(parts), restoring(parts):
                trace = Trace(self._module, self._arguments, recorder, answers)
                return trace.program(call, free_axes)
        except (Exception, Unsupported) as error:
            return error

    def _answer_check(self, site: Site | None, attempt: Callable[[Any], Any]) -> bool:
        """Whether a condition is a check, such as an `assert`: one answer makes its function raise.

        Later traces get the other answer.
        """
        if site is None:
            return False
        passing = [
            x
            for x in (False, True)
            if not _is_raised_in(site.code, attempt(self._answers | {site: x}))
        ]
        if len(passing) == 1 or (passing and site.is_asserted):
            self._answers[site] = passing[0]
        return site in self._answers

    def _refusal(self, error: BaseException) -> UsageError:
        module, line = place_of(list(traceback.walk_tb(error.__traceback__))[::-1], self._paths)
        start = f"{type(self._module).__name__} cannot be imported"
        place = f"in {module or 'its own forward'}" + (f", at {line}" if line else "")
        if isinstance(error, Unsupported):
            return UsageError(f"{start}: {place}, {error.cause}. {error.remedy}")
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return UsageError(
            f"{start} with these arguments: {place}, PyTorch raised {type(error).__name__}: "
            f"{cause}. Check that the module itself takes them."
        )
