"""Runs the jobs in a child process, and starts another after one that fails, crashes or hangs."""

import collections
import contextlib
import json
import queue
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradloom.backends.host import start_python
from gradloom.diagnosis.worker import MARK, Outcome
from gradloom.errors import DeviceError, UsageError

_PATIENCE_SECONDS = 180  # for one job, with its compiling
_MOST_HANGS = 2  # after which the rest is left, or a dead GPU would take hours
_PROGRAM = "from gradloom.diagnosis.worker import work; work(*sys.argv[1:])"


@dataclass
class Findings:
    info: dict[str, Any] = field(default_factory=dict)  # the fields of a DeviceInfo
    capabilities: dict[str, Any] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    # The faults that belong to no job: failed self-checks, and a device that would not start.
    faults: list[str] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return not self.faults and all(x.status in ("passed", "timed") for x in self.outcomes)


class _Stopped(Exception):
    """The child has crashed."""


class _Hung(_Stopped):
    """The child has gone silent."""


class _Child:
    def __init__(self, *arguments: str) -> None:
        if (process := start_python(_PROGRAM, *arguments)) is None:
            raise UsageError(
                "The check runs in a child process, and this program has no Python to start. "
                "Install gradloom with pip, and run the check from there."
            )
        self._process = process
        # Windows cannot wait for a pipe with a time limit, so a thread reads it.
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self._lines.put(line.decode(errors="replace").strip())
        self._lines.put(None)

    def message(self) -> dict[str, Any]:
        last_words: collections.deque[str] = collections.deque(maxlen=3)
        try:
            while (line := self._lines.get(timeout=_PATIENCE_SECONDS)) is not None:
                if line.startswith(MARK):
                    return dict(json.loads(line.removeprefix(MARK)))
                last_words.extend(filter(None, [line]))
        except queue.Empty:
            raise _Hung(f"no answer in {_PATIENCE_SECONDS} s") from None
        after = f", after: {' / '.join(last_words)}" if last_words else ""
        raise _Stopped(f"the process ended with exit code {self._process.wait()}{after}")

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._process.wait(5)


def examine(device: str, only: str, on_job: Callable[[int, int], None]) -> Findings:
    """Run the jobs whose names contain `only`. `on_job` gets the number done, and the total."""
    findings, hangs = Findings(), 0
    outcomes, jobs = findings.outcomes, []
    while hangs < _MOST_HANGS:
        with contextlib.closing(_Child(device, only, str(len(outcomes)))) as child:
            try:
                opening = child.message()
            except _Stopped as stop:
                opening = {"problem": f"{device} did not start: {stop}"}
            else:
                if "problem" in opening and not outcomes:
                    raise DeviceError(opening["problem"])
            if "problem" in opening:
                findings.faults.append(opening["problem"])
                break
            findings.info, findings.capabilities = opening["info"], opening["capabilities"]
            jobs = opening["jobs"]
            for name, precision in jobs[len(outcomes) :]:
                on_job(len(outcomes), len(jobs))
                try:
                    message = child.message()
                except _Stopped as stop:
                    outcomes.append(Outcome(name, precision, "crashed", str(stop)))
                    hangs += isinstance(stop, _Hung)
                    break
                outcomes.append(Outcome(*message["outcome"]))
                findings.faults += [x for x in message["refusals"] if x not in findings.faults]
                if outcomes[-1].status == "error":
                    break
        if len(outcomes) >= len(jobs):
            break
    outcomes += [Outcome(name, precision, "not run") for name, precision in jobs[len(outcomes) :]]
    return findings
