"""Processes that mpiexec has started. Nothing else imports mpi4py."""

import atexit
import faulthandler
import functools
import math
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from gradloom import settings
from gradloom.dtypes import Array
from gradloom.errors import GradloomError, UsageError
from gradloom.train.distributed.processes import Processes, Value

_SECONDS_FOR_ALL_TO_FAIL = 2.0
_SECONDS_TO_JOIN = 10.0
_OR_ALONE = "To let each process train on its own instead, set GRADLOOM_MPI=0."


@contextmanager
def processes_for_a_run() -> Iterator[Processes]:
    # A fit inside a callback belongs to its process, as the others may not come to it.
    if not settings.trains_together() or (world := _world()).is_training:
        yield Processes()
        return
    world.begin_run()
    try:
        yield world
    except BaseException as error:
        world.fail(error)
        raise
    finally:
        world.is_training = False


def announce_failure() -> None:
    """Call it before exiting with an error, once the message has been printed.

    MPICH's mpiexec overlooks a process that exits before it has started MPI, and the others would
    wait for it for ever. So it starts MPI now. If the others fail too, all meet and exit with
    their own codes; if they do not come, a timer ends this one in a way that ends them.
    """
    if settings.trains_together() and "mpi4py.MPI" not in sys.modules:
        sys.stderr.flush()
        with open(os.devnull, "w") as nowhere, suppress(UsageError):
            faulthandler.dump_traceback_later(_SECONDS_TO_JOIN, exit=True, file=nowhere)
            try:
                _world().call_roll(is_leaving=True)
            finally:
                faulthandler.cancel_dump_traceback_later()


@atexit.register
def _at_exit() -> None:
    if _world.cache_info().currsize:
        _world().call_roll(is_leaving=True)
    elif hasattr(sys, "last_value"):  # an exception that nothing has caught
        announce_failure()


@functools.cache
def _world() -> "_World":
    size = settings.launch().size
    if _is_mpich_under_open_mpi():
        raise _mismatch(
            "Open MPI's mpiexec has started this, but mpi4py would load the mpich package"
        )
    try:
        from mpi4py import MPI
        from mpi4py.util import pkl5
    except (ImportError, RuntimeError) as error:  # the latter when it finds no MPI library
        raise UsageError(
            f"mpiexec has started {size} processes, but mpi4py cannot be loaded ({error}). Install "
            f"it with: pip install mpi4py. {_OR_ALONE}"
        ) from None
    if MPI.COMM_WORLD.size != size:
        raise _mismatch(
            f"mpiexec has started {size} processes, but mpi4py sees {MPI.COMM_WORLD.size}"
        )
    # Communicators of our own, so that a user's messages cannot mix with ours. pkl5's carry
    # objects of more than 2 GiB.
    return _World(pkl5.Intracomm(MPI.COMM_WORLD.Dup()), MPI.COMM_WORLD.Dup(), MPI.IN_PLACE)


def _is_mpich_under_open_mpi() -> bool:
    """MPICH would abort the process, with a message about its internals."""
    from importlib.metadata import distributions

    is_chosen = "MPI4PY_LIBMPI" in os.environ or "mpi4py.MPI" in sys.modules
    is_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
    return is_open_mpi and not is_chosen and any(True for _ in distributions(name="mpich"))


def _mismatch(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, so the launcher and the library are of different MPIs. Use the mpiexec beside "
        f"{sys.executable}; or, for the system's MPI, run: pip uninstall mpich. {_OR_ALONE}"
    )


class _World(Processes):
    def __init__(self, messages: Any, failures: Any, in_place: Any) -> None:
        self._messages, self._failures, self._in_place = messages, failures, in_place
        self.rank, self.count = messages.rank, messages.size
        self.is_training = self._has_failed = False
        self._gone: list[int] = []

    def from_first(self, value: Value) -> Value:
        received: Value = self._messages.bcast(value)
        return received

    def gather(self, value: Value) -> list[Value]:
        return list(self._messages.allgather(value))

    def add_up(self, arrays: Iterable[Array]) -> list[Array]:
        # Each is on its way while the next is being read from the device.
        sums, requests = [], []
        for array in arrays:
            sums.append(np.ascontiguousarray(array))
            requests.append(self._messages.Iallreduce(self._in_place, sums[-1]))
        for request in requests:
            request.Wait()
        return sums

    # A process that ends must not leave the others waiting for it.

    def begin_run(self) -> None:
        self.call_roll(is_leaving=False)
        if self._gone:
            raise GradloomError(
                f"Process {self._gone[0]} of {self.count} has ended, so the others cannot train. "
                "If it has printed no error, see that every process calls fit equally often."
            )
        self.is_training, self._has_failed = True, False

    def call_roll(self, *, is_leaving: bool) -> None:
        """Every process answers, either when it starts a run or when it exits."""
        if not self._gone and not sys.modules["mpi4py.MPI"].Is_finalized():
            are_leaving = np.zeros(self.count, np.int32)
            are_leaving[self.rank] = is_leaving
            _has_ended(self._messages.Iallreduce(self._in_place, are_leaving), math.inf)
            self._gone = np.flatnonzero(are_leaving).tolist()

    def fail(self, error: BaseException) -> None:
        """An error that all processes have is raised as usual. Any other ends them all."""
        if self._has_failed or _has_ended(self._failures.Ibarrier(), _SECONDS_FOR_ALL_TO_FAIL):
            self._has_failed = True
            return
        is_ours = isinstance(error, GradloomError)
        report = f"{error}\n" if is_ours else "".join(traceback.format_exception(error))
        sys.stderr.write(f"Process {self.rank} of {self.count} failed, which ends all. {report}")
        sys.stderr.flush()
        time.sleep(0.1)  # mpiexec drops what it has not passed on when the abort reaches it
        self._messages.Abort(2 if is_ours else 1)


def _has_ended(request: Any, seconds: float) -> bool:
    """Wait without keeping a core busy, as MPI's own waiting would."""
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
