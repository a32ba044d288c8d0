"""Answers a module that reads a tensor's value in Python, where the data cannot change the answer.

That is so for a tensor that is made from lengths and constants alone, which is then computed for
real, and for a uniform draw that is compared with 0, as LayerDrop does when it is switched off. A
condition that only guards a `raise` gets the answer that lets the call go on: see source.py.
"""

import dataclasses
import linecache
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from gradloom.frontends.torch.tracing.recorder import users_frame
from gradloom.frontends.torch.tracing.symbols import SYMBOLIC
from gradloom.frontends.torch.tracing.values import Unsupported

READERS = frozenset({"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"})
_NUMBER_READERS = ("aten.item", "aten._local_scalar_dense")


class Site(NamedTuple):
    """Where a condition reads a tensor."""

    code: CodeType
    instruction: int  # of the bytecode
    is_asserted: bool  # the value serves only an `assert`, so any that passes will do


class UnknownValue(Unsupported):
    def __init__(self, site: Site | None, cause: str, remedy: str) -> None:
        """`site` is where the value is read, if it is a condition."""
        super().__init__(cause, remedy)
        self.site = site


@dataclasses.dataclass(eq=False)
class Recipe:
    """How to compute a tensor that does not depend on the data."""

    function: Any
    arguments: Any = ()  # in which recipes stand for tensors
    keywords: Any = None
    result: int | None = None  # which one it is, if the function gives several
    _value: torch.Tensor | None = None

    def value(self) -> torch.Tensor:
        if self._value is None:
            arguments, keywords = _pytree.tree_map(_real, (self.arguments, self.keywords or {}))
            made = self.function(*arguments, **keywords)
            self._value = made if self.result is None else made[self.result]
        return self._value


def _real(value: Any) -> Any:
    if isinstance(value, Recipe):
        return value.value()
    # The guard keeps the program to the lengths that give this answer.
    return guard_scalar(value) if isinstance(value, SYMBOLIC) else value


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class KnownValues:
    def __init__(self, answers: Mapping[Site, bool]) -> None:
        self._answers = answers
        # By a tensor's memory, and then by its id. The dispatcher keeps every tensor alive.
        self._recipes: dict[int, dict[int, Recipe]] = {}
        self._uniform_draws: set[int] = set()

    def _recipe(self, tensor: torch.Tensor) -> Recipe | None:
        return self._recipes.get(_memory(tensor), {}).get(id(tensor))

    def _learn(self, tensor: torch.Tensor, recipe: Recipe) -> None:
        self._recipes.setdefault(_memory(tensor), {})[id(tensor)] = recipe

    def note_constant(self, fake: torch.Tensor, real: torch.Tensor) -> None:
        self._learn(fake, Recipe(real.cpu))

    def note(self, operator: Any, given: Any, keywords: Any, made: Any) -> None:
        aten = torch.ops.aten
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if operator.overloadpacket is aten.rand:
                self._uniform_draws.add(id(made))
            return
        if operator is aten.detach.default and id(given[0]) in self._uniform_draws:
            self._uniform_draws.add(id(made))
        if operator is aten.lt.Scalar and id(given[0]) in self._uniform_draws and given[1] == 0:
            self._learn(made, Recipe(torch.zeros, [list(made.shape)], {"dtype": torch.bool}))
            return
        leaves, structure = _pytree.tree_flatten((given, keywords))
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                if (recipe := self._recipe(leaf)) is None:
                    return
                leaves[at] = recipe
        arguments, keywords = _pytree.tree_unflatten(leaves, structure)
        is_single = isinstance(made, torch.Tensor)
        for at, result in enumerate([made] if is_single else made):
            self._learn(result, Recipe(operator, arguments, keywords, None if is_single else at))

    def note_write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Other views of the target's memory are unknown from now on."""
        recipe = self._recipe(source)
        self._recipes.pop(_memory(target), None)
        self._uniform_draws.discard(id(target))
        if recipe is not None:
            self._learn(target, Recipe(torch.Tensor.to, [recipe, target.dtype]))

    def read(self, operator: Any, arguments: Sequence[Any]) -> Any:
        recipes = [self._recipe(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        if any(recipe is None for recipe in recipes):
            name, site = str(operator).removesuffix(".default"), None
            frame = users_frame()
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            is_asserted = line.lstrip().startswith("assert ") and ":=" not in line
            if is_asserted or arguments[0].dtype == torch.bool or name not in _NUMBER_READERS:
                site = Site(frame.f_code, frame.f_lasti, is_asserted)
            if site is not None and site in self._answers:
                return self._answers[site]
            raise UnknownValue(
                site,
                f"it reads a tensor's value in Python ({name}), so its path depends on the data",
                "Choose between values with torch.where(condition, a, b), and keep numbers in "
                "tensors.",
            )
        with _disable_current_modes():
            return operator(*map(_real, recipes))
