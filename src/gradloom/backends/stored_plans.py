"""Whole plans in the cache, so that a warm start neither plans nor renders.

A stale plan would be a wrong number, so the key holds all that planning and rendering read. An
entry has its kernels' source. Their machine code has entries of its own, under keys that add the
versions of LLVM and of the driver.
"""

import functools
import hashlib
import json
import os
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gradloom import settings, startup
from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.plain_data import decode, encode, graph_text
from gradloom.backends.tuning import Choices, still_hold
from gradloom.graph.node import Graph
from gradloom.kernel.plan import Plan

_PACKAGE = Path(__file__).parents[1]
# With the files at the top of the package, these hold all the code between a graph and its kernels.
_COMPILER_FOLDERS = ("graph", "kernel", "schedules", "render", "compiler", "backends")


def _compiler_files() -> list[str]:
    files = [*map(str, _PACKAGE.glob("*.py"))]
    for name in _COMPILER_FOLDERS:
        for folder, folders, names in os.walk(_PACKAGE / name):
            folders[:] = [x for x in folders if x != "__pycache__"]
            files += [os.path.join(folder, x) for x in names if x.endswith(".py")]
    return sorted(files)


@functools.cache
def _compiler_version(backend: str) -> str | None:
    """A digest of the compiler's source, since a release's number says nothing of a checkout.

    It is None if the source is absent, as in a frozen program. It is also None if a file has
    changed since gradloom was imported, because the code that runs may then differ from the files.
    Each `backend` asks afresh, since its renderer is imported only when it is opened.
    """
    total, files = hashlib.sha256(), _compiler_files()
    try:
        for name in files:
            with open(name, "rb", buffering=0) as file:
                total.update(b"%s\0%s\0" % (os.fsencode(name[len(str(_PACKAGE)) :]), file.read()))
                status = os.fstat(file.fileno())
            # An installer may keep a file's old modification time, but not its time of change.
            if any(startup.BEGAN <= x <= time.time() for x in (status.st_mtime, status.st_ctime)):
                return None
    except OSError:
        return None
    return total.hexdigest() if files else None


def plan_key(graph: Graph, backend: str, *target: Any) -> str | None:
    """The name of the graph's entry, or None if it cannot have one.

    `target` is plain data that describes the device and the precision.
    """
    if (version := _compiler_version(backend)) is None:
        return None
    context = json.dumps(encode((target, settings.of_the_compiler())))
    return digest(version, backend, sys.version, np.__version__, context, graph_text(graph))


def read_plan(key: str) -> Plan | None:
    """The plan's kernels have their source, and their routines have no statements."""
    if settings.watches_passes() or (entry := read_entry("plans", key)) is None:
        return None
    plan: Plan
    plan, choices = decode(json.loads(zlib.decompress(entry)))
    return plan if still_hold(choices) else None


def write_plan(key: str, plan: Plan, choices: Choices) -> None:
    """`choices` are the results of tuning that went into the plan."""
    text = json.dumps(encode((plan, choices)), separators=(",", ":"), check_circular=False)
    write_entry("plans", key, zlib.compress(text.encode(), 1))
