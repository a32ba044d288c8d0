"""What the tensor layer needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradloom.dtypes import Array, DType, Precision
from gradloom.graph.node import Graph

DeviceKind = Literal["discrete", "integrated", "software", "cpu"]
KIND_ORDER: tuple[DeviceKind, ...] = ("discrete", "integrated", "cpu", "software")  # best first


@dataclass(frozen=True)
class DeviceInfo:
    """A device as `gl.devices()` lists it."""

    name: str  # what `gl.use_device` takes
    description: str  # the hardware, in its maker's words
    kind: DeviceKind
    memory: int | None = None  # bytes; None where the driver does not say
    driver: str = ""
    features: tuple[str, ...] = ()


class Storage:
    """The elements of one tensor on one device, in row-major order."""

    __slots__ = ("device",)

    def __init__(self, device: "Device") -> None:
        self.device = device


class Deferred(Storage):
    """Elements that do not exist yet. `make` computes them on any device, always the same."""

    __slots__ = ("make",)

    def __init__(self, device: "Device", make: Callable[["Device"], Storage]) -> None:
        self.device, self.make = device, make


class Executable(ABC):
    """A graph that is ready to run on one device."""

    @abstractmethod
    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        """Start the work, overwrite the updated inputs, and return fresh outputs."""


class Device(ABC):
    info: DeviceInfo

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that the device computes in. The first is what "mixed" means here."""
        return ("f32",)

    def timed_choices(self) -> dict[str, bool]:
        """What timing has decided that affects results' bits, by names that include the card's."""
        return {}

    def adopt_choices(self, choices: Mapping[str, bool]) -> None:  # noqa: B027 - most have none
        """Compile from now on as in the process that had these `timed_choices`."""

    @abstractmethod
    def upload(self, array: Array) -> Storage:
        """A copy of `array`, which the caller may change as soon as this returns."""

    def zeros(self, dtype: DType, size: int) -> Storage:
        return self.upload(np.zeros(size, dtype.numpy))

    @abstractmethod
    def download(self, storage: Storage) -> Array:
        """A flat copy. It waits for the device, and raises what kernels have reported."""

    @abstractmethod
    def copy(self, storage: Storage) -> Storage: ...

    @abstractmethod
    def prepare(self, graph: Graph, *, replayed: bool, precision: Precision = "f32") -> Executable:
        """Compile `graph`.

        A `replayed` graph keeps its working memory and never waits for the device. Any other
        gives the memory back after each run, and reports a bad index at once.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all work has ended, and raise what kernels have reported."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that can still be allocated, as far as they can be known."""
