"""Every environment variable that gradloom reads. docs/devices.md describes them for users."""

import os
from pathlib import Path

from gradloom.errors import UsageError


def device_name() -> str | None:
    """The device picked from outside the program."""
    return os.environ.get("GRADLOOM_DEVICE") or None


def cache_folder() -> Path:
    """Where compiled kernels, device checks and downloaded data sets are kept."""
    if folder := os.environ.get("GRADLOOM_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("gradloom")


def thread_count() -> int | None:
    """How many threads the `cpu` device may use, if the user has said."""
    text = os.environ.get("GRADLOOM_THREADS")
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"GRADLOOM_THREADS must be a whole number from 1 up, but is {text!r}.")
    return int(text)


def uses_hopper_instructions() -> bool:
    """Without them, a Hopper card runs the tensor-core kernels of other cards."""
    return _is_on("GRADLOOM_HOPPER") or not os.environ.get("GRADLOOM_HOPPER")


def verbose() -> bool:
    """Whether each new plan is printed to standard error."""
    return _is_on("GRADLOOM_VERBOSE")


def kernel_folder() -> Path | None:
    """A folder that receives the source of every generated kernel."""
    folder = os.environ.get("GRADLOOM_KERNELS")
    return Path(folder) if folder else None


def compilation_off() -> bool:
    """Whether `gl.compile` runs its function eagerly, so that it can be stepped through."""
    return _is_on("GRADLOOM_EAGER")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")
