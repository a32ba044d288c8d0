"""Writes a program's instructions, and turns writes to tensors into new values.

Our tensors never change, so a write is recorded as the value that the tensor has from then on. A
write to a view also gives a new value to the tensor that it views, and other views of that tensor
are taken again when they are next read. PyTorch calls this functionalisation.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from gradloom.dtypes import Array
from gradloom.frontends.torch.program import Argument, Instruction, Place

_NOT_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


def users_frame() -> FrameType:
    """The innermost running function that is neither PyTorch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_USERS):
        frame = frame.f_back
    return frame


def place_of(frames: Sequence[tuple[FrameType, int]], paths: Mapping[int, str]) -> tuple[str, str]:
    """The innermost module that is running, and the innermost line that is not PyTorch's."""
    line, fallback, module = None, None, None
    for frame, number in frames:
        file = frame.f_code.co_filename
        if line is None and not file.startswith(_NOT_USERS):
            line = f"{file}:{number}"
        if fallback is None and frame.f_code.co_name == "forward":
            fallback = f"{file}:{number}"
        if module is None and frame.f_code.co_name == "_call_impl":
            module = paths.get(id(frame.f_locals["self"]))
        if module is not None and line is not None:
            break
    return module or "", line or fallback or ""


@dataclasses.dataclass
class View:
    """How a tensor was taken from another, whose memory it shares."""

    base: "Slot"
    operator: str
    arguments: list[Argument]  # those after the base
    result: int | None  # which one it is, if the operator gives several
    has_gradient: bool


@dataclasses.dataclass(eq=False)
class Slot:
    """One of PyTorch's tensors, and the value that it holds now."""

    value: Argument
    dtype: str
    view: View | None = None
    state: str | None = None  # the name of the parameter or buffer that it is
    version: int = 0  # the number of writes to its memory that `value` reflects

    @property
    def root(self) -> "Slot":
        slot = self
        while slot.view is not None:
            slot = slot.view.base
        return slot


class Recorder:
    def __init__(self, inputs: int, paths: Mapping[int, str], constants: dict[str, Array]) -> None:
        """`paths` has the dotted name of each module, by its id."""
        self.instructions: list[Instruction] = []
        self.places: dict[Place, int] = {}
        self.constants = constants
        self._paths = paths
        self._numbers = itertools.count(inputs)

    def new_value(self) -> Argument:
        return {"value": next(self._numbers)}

    def constant(self, array: Array) -> Argument:
        content = repr((array.dtype, array.shape)).encode() + array.tobytes()
        key = hashlib.sha256(content).hexdigest()[:24]
        self.constants.setdefault(key, array)
        return {"constant": key}

    def _place_now(self) -> int:
        frames, frame = [], sys._getframe(2)
        while frame.f_back is not None and frame.f_code.co_name != "_call_module":
            frames.append((frame, frame.f_lineno))
            frame = frame.f_back
        module, line = place_of(frames, self._paths)
        # A file that is shared says nothing of its author's folders.
        return self.places.setdefault(Place(module, os.path.basename(line)), len(self.places))

    def emit(
        self,
        operator: str,
        arguments: list[Argument],
        dtypes: Sequence[str],
        has_gradient: bool | None = None,
    ) -> list[Argument]:
        values = [self.new_value() for _ in dtypes]
        results = [(value["value"], dtype) for value, dtype in zip(values, dtypes, strict=True)]
        if has_gradient is None:
            has_gradient = torch.is_grad_enabled()
        instruction = Instruction(operator, arguments, results, self._place_now(), has_gradient)
        self.instructions.append(instruction)
        return values

    def read(self, slot: Slot) -> Argument:
        view, version = slot.view, slot.root.version
        if view is not None and slot.version != version:
            arguments = [self.read(view.base), view.operator, view.arguments, view.result]
            (slot.value,) = self.emit("read_view", arguments, [slot.dtype], view.has_gradient)
            slot.version = version
        return slot.value

    def write(self, slot: Slot, value: Argument, keeps_history: bool) -> None:
        """With `keeps_history`, as under no_grad, the gradient flows on to the old value."""
        view = slot.view
        if keeps_history and slot.state is None:
            (value,) = self.emit("replace_value", [self.read(slot), value], [slot.dtype], True)
        if view is None:
            slot.version += 1
        elif view.operator == "detach":
            self.write(view.base, value, keeps_history=True)
        else:
            base = self.read(view.base)
            arguments: list[Any] = [base, value, view.operator, view.arguments, view.result]
            (whole,) = self.emit("write_view", arguments, [view.base.dtype], True)
            self.write(view.base, whole, keeps_history=False)
        slot.value, slot.version = value, slot.root.version
        if slot.state is not None:
            self.emit("assign", [{"state": slot.state}, value], [])
            slot.value = {"state": slot.state}
