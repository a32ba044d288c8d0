"""Tries drivers in child processes, where a crash or a hang cannot take the program down.

A frozen program has no Python to start, so it tries them in its own process.
"""

import dataclasses
import json
import os
import subprocess
from typing import Any

from gradloom.backends.device import DeviceInfo
from gradloom.backends.host import start_python
from gradloom.backends.opening import find_devices, open_device
from gradloom.backends.speed import time_against_cpu_once
from gradloom.errors import DeviceError

_PATIENCE_SECONDS = 60
_REMEDY = "Update or reinstall that driver; the other devices are not affected."
_ANSWER = "gradloom-answer:"  # drivers print things too
_PROGRAM = "from gradloom.backends.probe import answer; answer(sys.argv[1])"


class BrokenDriver(DeviceError):
    """A driver crashed or hung. That deserves a warning, which an absent driver does not."""


class SilentDriver(BrokenDriver):
    """A driver gave no answer in time. It may have hung, or its card may be slow to wake."""


def _try(name: str) -> list[DeviceInfo]:
    """List a back end's devices, or open, check and time the one so named."""
    if ":" not in name:
        return find_devices(name)
    device = open_device(name)
    time_against_cpu_once(device)
    return [device.info]


def answer(name: str) -> None:
    """In the child: try the back end or device, and print what came of it."""
    reply: dict[str, Any]
    try:
        reply = {"devices": [dataclasses.asdict(info) for info in _try(name)]}
    except DeviceError as error:
        reply = {"problem": str(error)}
    print(f"\n{_ANSWER}{json.dumps(reply)}", flush=True)
    os._exit(0)  # some drivers crash while they shut down


def as_info(fields: dict[str, Any]) -> DeviceInfo:
    return DeviceInfo(**{**fields, "features": tuple(fields["features"])})


class Probe:
    """A child process that starts to try the back end or device `name` at once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._child = start_python(_PROGRAM, name)

    def cancel(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()

    def _try_here(self) -> list[DeviceInfo]:
        try:
            return _try(self._name)
        except DeviceError:
            raise
        except Exception as error:  # each driver's wrapper has errors of its own
            raise BrokenDriver(
                f"The driver of {self._name} failed while it was tried ({error}). {_REMEDY}"
            ) from error

    def result(self) -> list[DeviceInfo]:
        if self._child is None:
            return self._try_here()
        try:
            output, _ = self._child.communicate(timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            raise SilentDriver(
                f"The driver of {self._name} gave no answer in {_PATIENCE_SECONDS} s. {_REMEDY}"
            ) from None
        lines = output.decode(errors="replace").strip().splitlines()
        answers = [line.removeprefix(_ANSWER) for line in lines if line.startswith(_ANSWER)]
        if not answers:
            raise BrokenDriver(
                f"The driver of {self._name} crashed while it was tried (exit code "
                f"{self._child.returncode}{f', after: {lines[-1]}' if lines else ''}). {_REMEDY}"
            )
        reply = json.loads(answers[-1])
        if "problem" in reply:
            raise DeviceError(reply["problem"])
        return [as_info(fields) for fields in reply["devices"]]
