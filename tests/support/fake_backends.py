"""Back ends that do as a test tells them, in its process and in the children that probe them.

FAKE_BACKENDS maps a back end to a way of failing, or to its devices as "kind" or "kind:fault".
"""

import json
import os
import signal
import sys
import time
import types

from gradloom.backends import speed
from gradloom.backends.device import DeviceInfo
from gradloom.backends.opening import GPU_BACKENDS
from gradloom.backends.reference import ReferenceDevice
from gradloom.errors import DeviceError


def _fail(how):
    if how == "absent":
        raise DeviceError("No driver was found. Install one.")
    if how == "raises":
        raise RuntimeError("the driver is confused")
    if how == "crashes":
        signal.raise_signal(signal.SIGSEGV)
    if how == "hangs":
        time.sleep(600)


class FakeDevice(ReferenceDevice):
    def __init__(self, info, fault):
        _fail(fault)
        self.info, self._fault = info, fault

    def download(self, storage):
        if self._fault == "is lost":
            _fail("raises")
        errors = {"miscompiles": 1.01, "gives NaN": float("nan")}
        return super().download(storage) * errors.get(self._fault, 1)


def module(backend):
    def entries():
        wanted = json.loads(os.environ["FAKE_BACKENDS"]).get(backend, "absent")
        _fail(wanted)
        return [entry.partition(":")[::2] for entry in wanted]

    def find_devices():
        return [
            DeviceInfo(f"{backend}:{number}", f"Card {number}", kind, driver="1.0")
            for number, (kind, _) in enumerate(entries())
        ]

    def open_device(number):
        return FakeDevice(find_devices()[number], entries()[number][1])

    return types.SimpleNamespace(find_devices=find_devices, open_device=open_device)


MODULES = {f"gradloom.backends.{backend}": module(backend) for backend in GPU_BACKENDS}


def layer_seconds(device):
    """Declared rather than timed, so that no test depends on the machine's load."""
    if device.info.name == "cpu":
        return 0.02
    return 0.05 if device._fault == "is slow" else 0.01


def install():
    speed.layer_seconds = layer_seconds
    sys.modules.update(MODULES)
