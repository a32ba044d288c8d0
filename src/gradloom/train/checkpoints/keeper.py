"""Keeps a run in a file, and takes it up again from there."""

import os
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gradloom.backends.choice import current_device
from gradloom.data.tables.learning import AS_OLDER_RUN
from gradloom.errors import DataError, DTypeError, GradloomError, UsageError
from gradloom.nn.loading import upgraded
from gradloom.nn.module import Module, earlier_forms
from gradloom.optim import Optimizer
from gradloom.outputs import claiming
from gradloom.tensors.ops.randomness import last_seed, random_state, set_random_state
from gradloom.tensors.state import Parameter
from gradloom.train.checkpoints import file as checkpoint_file
from gradloom.train.checkpoints import fingerprint
from gradloom.train.checkpoints.fingerprint import LENGTH, SCHEDULE, Settings
from gradloom.train.distributed.processes import Processes
from gradloom.train.epochs import Training
from gradloom.train.finite import require_finite_weights
from gradloom.train.run import Callback, Run
from gradloom.train.weights import assign_all, is_of_model, states_of

# The generation of the readers in `gl.data`. A checkpoint without this field is from the first.
_READERS = 2
_EARLIER_READERS = (
    " It is from gradloom 0.1.0, which read tables and pictures in another way. If the data is "
    f"unchanged and comes from gl.data.table, pass that split={AS_OLDER_RUN!r}. If it comes from "
    "gl.data.images, pass that the preprocessing of a model which 0.1.0 saved from the folder."
)


class Checkpoint:
    """Where `fit` keeps a run, and how often. A path alone stands for Checkpoint(path).

    With `resume`, a run goes on from the file if there is one. `settings` are plain values of
    your own that must not have changed since.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        seconds: float = 60.0,
        resume: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise DTypeError(f"checkpoint is a path or a gl.Checkpoint, but got {path!r}.")
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise UsageError(f"seconds is a number from 0 up, but got {seconds!r}.")
        self.path, self.seconds, self.resume = Path(path), seconds, resume
        self.settings: Settings = fingerprint.plain(dict(settings or {}))

    def load_weights(self, model: Module) -> None:
        """Give `model` the file's weights, to use them or to start another run from them."""
        state = checkpoint_file.read(self.path)
        with _reading(self.path):
            weights = {name: x for name, x in state["weights"].items() if is_of_model(name)}
        model.load_state_dict(weights)

    def _on_failure(self, error: DataError) -> None:
        """A save in the middle of a run has failed. If this returns, the run goes on."""
        raise error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except GradloomError:
        raise
    except checkpoint_file.MALFORMED as error:
        raise checkpoint_file.damaged(path, error) from error


# By optimizer: the changing settings when its last run began, and as that run left them. A rate
# that the run itself has lowered is no change by the user, who calls fit with the same objects.
_last_runs: weakref.WeakKeyDictionary[Optimizer, tuple[Settings, Settings]]
_last_runs = weakref.WeakKeyDictionary()


class Keeper:
    """One run's use of a checkpoint. Only the first process touches the file."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        run: Run,
        training: Training,
        callbacks: Sequence[Callback],
        processes: Processes,
        fixed_settings: Settings,
    ) -> None:
        self._checkpoint, self._run, self._training = checkpoint, run, training
        self._callbacks, self._processes = callbacks, processes
        self.name = checkpoint.path
        self._path = Path(os.path.abspath(checkpoint.path))  # a callback may change directory
        self._first_optimizer = run.optimizer
        began, left = _last_runs.get(run.optimizer, ({}, {}))
        self._changing = {
            name: began[name] if name in began and left.get(name) == value else value
            for name, value in self._changing_settings().items()
        }
        self._settings = {"the seed": last_seed(), **fixed_settings, **self._changing}
        self._found: Any = None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None  # Of the file that is on the disk or on its way there.
        self._step_on_disk: int | None = None
        self._claim = ExitStack()

    def _changing_settings(self) -> Settings:
        return fingerprint.changing_settings(self._run, self._first_optimizer, self._callbacks)

    # Resuming.

    def resume_progress(self) -> None:
        """Set the run's step, epoch and history, which callbacks see when they start."""
        self._found = state = self._processes.on_first(self._open)
        if state is None:
            return
        run = self._run
        with _reading(self._path):
            run.step, run.epoch = int(state["step"]), int(state["epoch"])
            run.stop_reason = state["stop_reason"]
            run.history.update(state["history"])
            run.history._add_steps(state["steps"]["loss"], state["steps"]["lr"])
            # Before any step is traced, since the choices may decide what "mixed" means.
            current_device().adopt_choices(state.get("timed_choices", {}))
        self.saved_step = self._step_on_disk = run.step

    def resume_state(self) -> None:
        """Set all else, once callbacks have started and chosen the optimizer."""
        state, self._found, run = self._found, None, self._run
        if state is None:
            # A state that no file can hold is found now, rather than a minute into the run.
            checkpoint_file.take_snapshot(self._callback_states())
            return
        with _reading(self._path):
            for name, callback in fingerprint.with_state(self._callbacks).items():
                if name in state["callbacks"]:
                    callback.load_state_dict(state["callbacks"][name])
            run.optimizer.load_state_dict(state["optimizer"])
            states, frozen = states_of(run), set(state["frozen"])
            forms = earlier_forms(run.model) if isinstance(run.model, Module) else {}
            assign_all(states, upgraded(state["weights"], forms))
            for name, weight in states.items():
                if isinstance(weight, Parameter):
                    weight.requires_grad = name not in frozen
            self._training.load_state_dict(state["data"])
            set_random_state(state["random"])

    def _open(self) -> Any:
        state = None
        with ExitStack() as claim:
            kind, role = checkpoint_file.CHECKPOINT, checkpoint_file.ROLE
            # Reading a file for resuming is the stricter test of it, and says more when it fails.
            resumes = self._checkpoint.resume and self._path.exists()
            claim.enter_context(claiming(self._path, kind, force=resumes, role=role))
            if resumes:
                state = checkpoint_file.read(self._path)
                with _reading(self._path):
                    self._compare(state["own_settings"], state["settings"], "readers" in state)
            self._claim = claim.pop_all()
        return state

    def _compare(self, saved_own: Settings, saved: Settings, has_same_readers: bool) -> None:
        own = self._checkpoint.settings
        unset = dict.fromkeys([*own, *saved_own])
        then, now = unset | saved_own | saved, unset | own | self._settings
        changed = fingerprint.differences(then, now)
        # A run may be made longer or shorter, and its schedule then stretches with it.
        allowed = [name for name in (LENGTH, SCHEDULE) if name in changed and LENGTH in changed]
        wording = "{} was {} and is now {}"
        if refused := [name for name in changed if name not in allowed]:
            is_read_anew = not has_same_readers and any(x.endswith("data") for x in refused)
            raise UsageError(
                f"Cannot resume from {self.name}: "
                f"{fingerprint.describe(refused, then, now, wording)}. Change that back, or delete "
                f"the checkpoint to start afresh.{_EARLIER_READERS * is_read_anew}"
            )
        if allowed:
            warnings.warn(
                f"Resuming from {self.name}, although "
                f"{fingerprint.describe(allowed, then, now, wording)}.",
                stacklevel=1,
            )

    # Saving.

    def save_if_due(self) -> None:
        if self._writing is None or self._writing.done():
            self._wait_for_earlier_save()
            if time.monotonic() - self._saved_at >= self._checkpoint.seconds:
                self.save()

    def save(self, stop_reason: str | None = None) -> None:
        """The device waits while its state is copied, but not for the disk."""
        run = self._run
        if self._processes.rank or (self.saved_step == run.step and stop_reason is None):
            return
        self._wait_for_earlier_save()
        state = {
            "settings": self._settings,
            "own_settings": self._checkpoint.settings,
            "readers": _READERS,
            "step": run.step,
            "epoch": run.epoch,
            "stop_reason": stop_reason,
            "history": run.history,
            "steps": run.history.steps,
            "weights": states_of(run),
            "frozen": fingerprint.frozen(run),
            "optimizer": run.optimizer.state_dict(),
            "callbacks": self._callback_states(),
            "data": self._training.state_dict(),
            "random": random_state(),
            "timed_choices": current_device().timed_choices(),
        }
        snapshot = checkpoint_file.take_snapshot(state)
        require_finite_weights(run, snapshot.state()["weights"])
        self._writing = self._writer.submit(checkpoint_file.write, self._path, snapshot)
        self.saved_step, self._saved_at = run.step, time.monotonic()

    def _callback_states(self) -> dict[str, Any]:
        return {name: x.state_dict() for name, x in fingerprint.with_state(self._callbacks).items()}

    def wait(self) -> None:
        """Until the file is on the disk. This raises what the writing has raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            if writing.exception() is not None:
                self.saved_step = self._step_on_disk
            writing.result()
            self._step_on_disk = self.saved_step

    def _wait_for_earlier_save(self) -> None:
        try:
            self.wait()
        except DataError as error:
            self._checkpoint._on_failure(error)

    def finish(self) -> None:
        """Wait for the last save. Its failure must not keep the caller from saving the model."""
        try:
            self.wait()
        except DataError as error:
            warnings.warn(f"The run has ended without its last checkpoint. {error}", stacklevel=1)

    def close(self) -> None:
        self._writer.shutdown()
        self._claim.close()
        _last_runs[self._first_optimizer] = self._changing, self._changing_settings()
