"""The system that this process runs on: its memory, its cores, and a Python for children."""

import json
import math
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

_CONTROL_GROUP = Path("/sys/fs/cgroup")


def _control_numbers(*files: str) -> list[int]:
    """The numbers in a container's limit files; empty if there is no such limit."""
    try:
        words = [word for name in files for word in (_CONTROL_GROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _container_memory() -> list[int]:
    return _control_numbers("memory.max") or _control_numbers("memory/memory.limit_in_bytes")


def total_host_memory() -> int:
    return min([int(psutil.virtual_memory().total), *_container_memory()])


def free_host_memory() -> int:
    free = [int(psutil.virtual_memory().available)]
    free += [limit - psutil.Process().memory_info().rss for limit in _container_memory()]
    return max(0, min(free))


def boot_time() -> int:
    return int(psutil.boot_time())


def with_system_drivers(driver: str) -> str:
    """A driver's name, made to change with each update on macOS, whose drivers are part of it."""
    return f"{driver} on macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else driver


def usable_cores() -> int:
    """Physical cores within the process's affinity and its container's quota.

    Two threads of one core share its multipliers, so a second thread only adds waiting.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _control_numbers("cpu.max") or _control_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2:
        limits.append(math.floor(quota[0] / quota[1]))
    return max(1, min(limits))


def python_executable() -> str | None:
    """None if `sys.executable` is the program itself, which a child would then run from its start.

    PyInstaller, cx_Freeze and py2exe set `sys.frozen`. Under Nuitka, or in a program that embeds
    Python, such as uWSGI, the executable has another name or does not exist.
    """
    path = Path(sys.executable or "")
    is_python = path.name.lower().startswith(("python", "pypy")) and path.is_file()
    return sys.executable if is_python and not getattr(sys, "frozen", False) else None


def start_python(program: str, *arguments: str) -> subprocess.Popen[bytes] | None:
    """A child that imports as this process does, with all of its output in one pipe.

    `program` finds `sys` imported, and the arguments in `sys.argv[1:]`. The result is None if there
    is no Python to start.
    """
    if (python := python_executable()) is None:
        return None
    program = f"import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); {program}"
    return subprocess.Popen(
        # -P keeps the working folder out of the path until the child has taken over ours.
        [python, "-P", "-c", program, json.dumps([*map(str, sys.path)]), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
