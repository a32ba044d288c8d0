"""What an optimizer keeps on the device for each parameter."""

import numpy as np

from gradloom.dtypes import Array, Shape, as_dtype
from gradloom.tensors import deferred
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor

STEP = "step"  # the count of a parameter's updates
GRADIENT_SUM = "gradient_sum"  # its accumulated gradients
SUMMED_FOR = "summed_for"  # the number of the optimizer's update that they are for, from 1


def state_shape(parameter: Parameter, name: str) -> Shape:
    return () if name in (STEP, SUMMED_FOR) else parameter.shape


def state_dtype(name: str) -> type[np.generic]:
    return np.int32 if name == SUMMED_FOR else np.float32


class StateTable:
    """Buffers by a parameter's position and by name.

    Each is made at its first use, so a frozen parameter takes no memory. None is ever replaced,
    because compiled steps hold them.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, dict[str, Buffer]] = {}

    def buffer(self, position: int, parameter: Parameter, name: str) -> Buffer:
        buffers = self._buffers.setdefault(position, {})
        if name not in buffers:
            zeros = deferred.zeros(state_shape(parameter, name), as_dtype(state_dtype(name)))
            buffers[name] = Buffer.starting_as(zeros)
        return buffers[name]

    def snapshot(self) -> dict[int, dict[str, Tensor]]:
        return {
            position: {name: buffers[name].detach() for name in sorted(buffers)}
            for position, buffers in sorted(self._buffers.items())
        }

    def restore(self, parameters: list[Parameter], state: dict[int, dict[str, Array]]) -> None:
        """What `state` lacks goes back to zeros."""
        for position, parameter in enumerate(parameters):
            values = state.get(position, {})
            for name in {**self._buffers.get(position, {}), **values}:
                self.buffer(position, parameter, name).assign(values.get(name, 0))
