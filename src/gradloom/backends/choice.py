"""Which device is in use, and which one is picked when the user names none."""

import json
import os
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradloom import settings
from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import KIND_ORDER, Device, DeviceInfo
from gradloom.backends.host import boot_time
from gradloom.backends.opening import GPU_BACKENDS, find_devices, full_name, open_device
from gradloom.backends.probe import BrokenDriver, Probe, SilentDriver
from gradloom.backends.reference import HOST
from gradloom.backends.selfcheck import remembered_fault
from gradloom.backends.speed import why_slower_than_cpu
from gradloom.errors import DeviceError

# Probing takes a second or so. Its choice is reused this long, unless one of these has changed.
_CHOICE_SECONDS = 3600
_DRIVER_VARIABLES = (
    *("CUDA_", "NVIDIA_", "VK_", "OCL_", "OPENCL_", "WGPU_", "MESA_", "RUSTICL_"),
    *("LD_", "DYLD_"),
)
_DRIVER_LISTS = ("/etc/ld.so.cache", "/etc/OpenCL/vendors", "/usr/share/vulkan/icd.d")

_lock = threading.RLock()
_opened: dict[str, Device] = {}
_current: Device | None = None


@dataclass
class Survey:
    found: list[DeviceInfo] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by back end or device
    # the problems that are more than an absent driver
    broken: list[str] = field(default_factory=list)
    slower: dict[str, str] = field(default_factory=dict)  # GPUs that work, but lose to `cpu`
    chosen: str = "cpu"
    has_timed_out: bool = False  # whether any driver gave no answer

    def add_problem(self, name: str, error: DeviceError, *, is_broken: bool) -> None:
        self.problems[name] = str(error)
        self.has_timed_out |= isinstance(error, SilentDriver)
        if is_broken:
            self.broken.append(name)


class _Choice(NamedTuple):
    made_at: float
    name: str
    is_tentative: bool = False  # the next process chooses again


def _preference(info: DeviceInfo) -> tuple[bool, int, int]:
    backend = info.name.partition(":")[0]
    return backend != "cuda", KIND_ORDER.index(info.kind), GPU_BACKENDS.index(backend)


def _choose(result: Survey) -> bool:
    """Pick the best real GPU that passes its check and is not known to be slower than `cpu`.

    Those that fail move to the problems.
    """
    for info in sorted((x for x in result.found if x.kind != "software"), key=_preference):
        try:
            if fault := remembered_fault(info):
                raise DeviceError(fault)
            if not why_slower_than_cpu(info):
                Probe(info.name).result()  # even one that has passed may be unable to start today
        except DeviceError as error:
            result.add_problem(info.name, error, is_broken=True)
            result.found.remove(info)
            continue
        if reason := why_slower_than_cpu(info):
            result.slower[info.name] = reason
        else:
            result.chosen = info.name
            return True
    return False


def _survey_gpus(*, stops_at_cuda: bool) -> Survey:
    result, earlier = Survey(), _recent_choice()
    probes = {backend: Probe(backend) for backend in GPU_BACKENDS}
    while probes:
        backend = next(iter(probes))
        try:
            result.found += probes.pop(backend).result()
        except DeviceError as error:
            result.add_problem(backend, error, is_broken=isinstance(error, BrokenDriver))
        if stops_at_cuda and backend == "cuda" and _choose(result):
            for probe in probes.values():
                probe.cancel()
            break
    else:
        _choose(result)
    # One slow wake must not hide a GPU, and a driver that always hangs must not delay every start.
    is_tentative = result.has_timed_out and not (earlier and earlier.is_tentative)
    choice = _Choice(time.time(), result.chosen, is_tentative)
    write_entry("choices", _machine_key(), json.dumps(choice).encode())
    return result


def _recent_choice() -> _Choice | None:
    if (entry := read_entry("choices", _machine_key())) is None:
        return None
    choice = _Choice(*json.loads(entry))
    return choice if 0 <= time.time() - choice.made_at < _CHOICE_SECONDS else None


def _machine_key() -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DRIVER_VARIABLES))
    changes = [path.stat().st_mtime for path in map(Path, _DRIVER_LISTS) if path.exists()]
    return digest(repr([sys.prefix, boot_time(), variables, changes]))


def survey() -> Survey:
    """Try every back end afresh."""
    result = _survey_gpus(stops_at_cuda=False)
    result.found += [*find_devices("cpu"), HOST.info]
    return result


def devices() -> list[DeviceInfo]:
    """The devices that can be used on this machine."""
    return survey().found


def _own_among_equals(name: str) -> str:
    """Processes that mpiexec started on one machine are spread over the GPUs of `name`'s kind."""
    backend, place = name.partition(":")[0], settings.launch().local_rank
    if backend not in GPU_BACKENDS or not place:
        return name
    kinds = {info.name: info.kind for info in find_devices(backend)}
    equals = [other for other, kind in kinds.items() if kind == kinds.get(name)]
    return equals[(equals.index(name) + place) % len(equals)] if equals else name


def _use_best_device() -> None:
    if (choice := _recent_choice()) and not choice.is_tentative:
        try:
            use_device(_own_among_equals(choice.name))
            return
        except DeviceError:
            pass  # the survey finds out why
    result = _survey_gpus(stops_at_cuda=True)
    for name in result.broken:
        problem = result.problems[name]
        warnings.warn(f"Passing over {name} for {result.chosen}. {problem}", stacklevel=1)
    use_device(_own_among_equals(result.chosen))


def current_device() -> Device:
    if _current is None:
        with _lock:
            if _current is None and (name := settings.device_name()):
                use_device(name)
            elif _current is None:
                _use_best_device()
    assert _current is not None
    return _current


def use_device(name: str) -> DeviceInfo:
    """Run every later operation on this device. Tensors move there when they are next used."""
    global _current
    name = full_name(name) if ":" in str(name) else _own_among_equals(full_name(name))
    with _lock:
        if name not in _opened:
            _opened[name] = open_device(name)
        _current = _opened[name]
        return _current.info
