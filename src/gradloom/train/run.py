"""A training run as callbacks see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gradloom.dtypes import Array
from gradloom.optim import Optimizer
from gradloom.train.history import History


@dataclass(frozen=True)
class KeptEpoch:
    """The epoch whose weights a run ends with, and what was measured of them."""

    number: int  # counted from 1; 0 stands for the weights that the run started from
    results: Mapping[str, float]


@dataclass(eq=False, repr=False)
class Run:
    """What is being trained, and how far it has come. A callback may set `optimizer` and `kept`."""

    model: Callable[..., Any]
    loss: Callable[..., Any]
    optimizer: Optimizer
    data: Any
    validation: Any
    batch_size: int
    precision: str
    result_names: list[str]  # the keys of each epoch's results
    total_steps: int | None  # None where the data does not tell its length
    total_epochs: int | None
    step: int = 0  # how many are done
    epoch: int = 0
    history: History = field(default_factory=History)
    stop_reason: str | None = None
    error: BaseException | None = None
    kept: KeptEpoch | None = None  # set in `on_end` by a callback that puts earlier weights back

    def stop(self, reason: str = "A callback has stopped the run.") -> None:
        """Take no further step. An epoch under way is validated and recorded as it stands."""
        self.stop_reason = self.stop_reason or reason or "Stopped."


@dataclass(frozen=True, eq=False)
class Steps:
    """The steps since the device was last read."""

    losses: Array
    learning_rates: Array
    seconds: float

    def __len__(self) -> int:
        return len(self.losses)

    @property
    def speed(self) -> float:
        """In steps a second."""
        return len(self) / self.seconds


class Callback:
    """Watches or steers a run. A subclass overrides what it needs."""

    # Under mpiexec, a callback that changes the run must be called in every process, and one
    # that shows or writes something in one. The latter kind is also called after the former.
    first_process_only: ClassVar[bool] = False

    def on_start(self, run: Run) -> None:
        """A resumed run has its step, epoch and history by now, and gets its weights next."""

    def on_steps(self, run: Run, steps: Steps) -> None:
        """Called about four times a second, so which steps come together depends on the clock."""

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        """Called after validation. `run.epoch` and `run.history` include this epoch."""

    def on_end(self, run: Run) -> None:
        """Also called after an error or Ctrl-C, which is then in `run.error`."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: tensors, arrays, numbers and strings, in lists and dicts."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Called after `on_start` in a resumed run. Tensors come back as arrays."""

    def _settings(self) -> dict[str, Any]:
        """The arguments that the state depends on, which a resumed run must share."""
        return {}
