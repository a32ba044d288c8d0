"""What a trace changes in PyTorch and in the user's modules, each for as long as it runs."""

import inspect
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental import _config as symbolic_settings

from gradloom.frontends.torch.tracing.values import Unsupported

_lock = threading.RLock()  # most of these settings belong to the whole process


@contextmanager
def tracing_settings(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    with _lock, ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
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
        stack.enter_context(_symbolic_len(parts))
        yield


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextmanager
def _symbolic_len(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Python's `len` makes a plain integer, which would fix the program to one batch size.

    So the files that define the modules get a `len` of their own.
    """
    forwards = (inspect.unwrap(part.forward) for part in parts)
    spaces = {id(x): x for forward in forwards if (x := getattr(forward, "__globals__", None))}
    changed = [space for space in spaces.values() if "len" not in space]
    for space in changed:
        space["len"] = _length
    try:
        yield
    finally:
        for space in changed:
            del space["len"]


@contextmanager
def restoring(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Afterwards each module has its attributes again, and its containers have their items."""
    holders: list[Any] = [vars(part) for part in parts]
    holders += [x for own in holders for x in own.values() if isinstance(x, dict | list | set)]
    contents = [list(x.items() if isinstance(x, dict) else x) for x in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, contents, strict=True):
            now = list(holder.items() if isinstance(holder, dict) else holder)
            if _identities(now, holder) != _identities(content, holder):
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(content)


def _identities(items: list[Any], holder: object) -> list[Any]:
    return [(id(x[0]), id(x[1])) if isinstance(holder, dict) else id(x) for x in items]


@contextmanager
def refusing_host_draws() -> Iterator[None]:
    """A draw in Python happens once, in the trace, so every call would get the same number."""

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported(
            "it draws from Python's or NumPy's random numbers, which a traced call cannot repeat",
            "Draw with torch.rand, or switch that step off.",
        )

    with ExitStack() as stack:
        for library, owner in (random, random.random), (np.random, np.random.rand):
            for name, function in list(vars(library).items()):
                is_draw = getattr(function, "__self__", None) is owner.__self__  # type: ignore[attr-defined]
                if is_draw and "state" not in name:
                    stack.enter_context(
                        mock.patch.object(library, name, _guarded(function, refuse))
                    )
        yield


def _guarded(function: Any, refuse: Any) -> Any:
    """Other threads, such as a data loader's, may go on drawing."""
    tracer = threading.get_ident()
    return lambda *a, **k: (refuse if threading.get_ident() == tracer else function)(*a, **k)
