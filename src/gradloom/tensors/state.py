"""Parameters and buffers: the only values that change."""

import traceback
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from gradloom.backends.device import Device
from gradloom.backends.reference import move
from gradloom.dtypes import FLOATS, Array, DType, as_array, is_assignable
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.tensors.context import Flag, context
from gradloom.tensors.eager import Data, compute, data_node, download
from gradloom.tensors.ops.creation import full, tensor
from gradloom.tensors.ops.promotion import promote
from gradloom.tensors.record import TensorLike, as_tensor, holds_tensors
from gradloom.tensors.shortcuts import TENSOR_TYPES
from gradloom.tensors.tensor import Tensor


def to_state(gradient: Tensor, value: Tensor) -> Tensor:
    """The gradient rule of reading a parameter or buffer."""
    if context.trace is not None and isinstance(value._node.attribute, Data):
        raise UsageError(
            "The compiled function takes a gradient through a tensor that was computed from an "
            "nn.Parameter outside it. That tensor keeps its values while the parameter moves. "
            "Compute it inside the function, or detach() it."
        )
    return gradient


def _is_in_constructor() -> bool:
    """A module may store what its constructor makes of a frozen parameter.

    So there that keeps its history too, by which tracing/stored_views.py notices when it is stale.
    """
    if context.trace is not None or context.stored_reads is not None:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None))
    owners = (x.f_locals.get("self") for x in frames if x.f_code.co_name == "__init__")
    return hasattr(type(next(owners, None)), "forward")


class State(Tensor):
    """A named place for a value. Using it in an operation reads the value that it holds then."""

    # Compiled functions overwrite the storage in place, which is safe only while no tensor shares
    # it. `_is_shared` says that one may, and the storage is then copied before the next write.
    __slots__ = ("_is_shared",)

    def __init__(self, value: TensorLike, dtype: DTypeLike | None = None) -> None:
        initial = as_tensor(value) if dtype is None else tensor(value, dtype)
        (self._node,) = compute([initial._node])
        self._links = ()
        self._is_shared = isinstance(value, Tensor)

    @classmethod
    def starting_as(cls, node: Node) -> Self:
        """State with the value of an input node that no tensor has."""
        state = cls(0.0)
        state._node = node
        return state

    def _current_node(self) -> Node:
        trace = context.trace
        if trace is None:
            return self._node
        if self not in trace.initial:
            trace.initial[self] = build.leaf(self.shape, self._node.dtype, self)
        return trace.assigned.get(self) or trace.initial[self]

    def _snapshot(self) -> Tensor:
        if context.trace is None:
            self._is_shared = True
        value = Tensor._of(self._current_node())
        if context.grad_enabled and (self._takes_gradients() or _is_in_constructor()):
            value._links = ((self, to_state),)
        return value

    def _takes_gradients(self) -> bool:
        return self._node.dtype in FLOATS

    def _unshare(self, device: Device) -> None:
        """Move to a storage that no tensor has seen."""
        data = Data(move(self._node.attribute.storage, device))
        self._node = build.leaf(self.shape, self._node.dtype, data)
        self._is_shared = False

    def numpy(self) -> Array:
        return download(self._current_node())

    def assign(self, value: TensorLike) -> Self:
        """Hold `value` from now on, without its history. Values already read stay as they were."""
        name, dtype = type(self).__name__, self._node.dtype
        if context.is_scanning:
            raise UsageError(
                "A step of gl.scan cannot draw random numbers or assign to state. Draw them for "
                "all steps at once and pass them as a sequence, and keep what changes in the carry."
            )
        if isinstance(value, int | float):
            # The number takes this type if it can, and is refused below if it cannot.
            _, number = promote(Tensor._of(self._node), value)
            node = full(self.shape, value, number.dtype)._node
        elif isinstance(value, Tensor) or holds_tensors(value):
            node = as_tensor(value)._node
        else:
            node = data_node(as_array(value, keeping=dtype))
        if node.shape != self.shape:
            raise ShapeError(
                f"This {name} has shape {self.shape}, but was assigned shape {node.shape}. "
                f"Reshape the value, or make a new {name}."
            )
        if not is_assignable(node.dtype, dtype):
            raise DTypeError(
                f"This {name} holds {dtype}, but was assigned {node.dtype}. "
                f"Convert the value with .astype('{dtype}')."
            )
        if context.trace is not None:
            self._current_node()
            context.trace.assigned[self] = build.cast(node, dtype)
        else:
            (self._node,) = compute([build.cast(node, dtype)])
            self._is_shared = isinstance(value, Tensor)
        return self

    def __iadd__(self, other: TensorLike) -> Self:
        return self.assign(self + other)

    def __isub__(self, other: TensorLike) -> Self:
        return self.assign(self - other)

    def __imul__(self, other: TensorLike) -> Self:
        return self.assign(self * other)

    def __itruediv__(self, other: TensorLike) -> Self:
        return self.assign(self / other)

    def __ifloordiv__(self, other: TensorLike) -> Self:
        return self.assign(self // other)

    def __imod__(self, other: TensorLike) -> Self:
        return self.assign(self % other)

    def __ipow__(self, other: TensorLike) -> Self:
        return self.assign(self**other)

    def __iand__(self, other: TensorLike) -> Self:
        return self.assign(self & other)

    def __ior__(self, other: TensorLike) -> Self:
        return self.assign(self | other)

    def __ixor__(self, other: TensorLike) -> Self:
        return self.assign(self ^ other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self.dtype)


class Buffer(State):
    """State that no optimizer moves, such as a running mean or a counter."""

    __slots__ = ()


class Parameter(State):
    """State that training moves. It is always float32, since 16 bits round small steps away."""

    __slots__ = ("_requires_grad",)

    def __init__(self, value: TensorLike, requires_grad: bool = True) -> None:
        super().__init__(value)
        if self._node.dtype is not DType.FLOAT32:
            self._node = data_node(download(self._node).astype(np.float32))
        self._requires_grad = Flag(bool(requires_grad))

    @property
    def requires_grad(self) -> bool:
        """False freezes the parameter: no gradient reaches it, and optimizers leave it alone."""
        return self._requires_grad.get()

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._requires_grad.set(bool(value))

    def _takes_gradients(self) -> bool:
        return self.requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self.requires_grad)


TENSOR_TYPES.update((Buffer, Parameter))
