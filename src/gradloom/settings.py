"""Every environment variable that gradloom reads. docs/devices.md describes them for users."""

import os
from pathlib import Path
from typing import NamedTuple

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


def encoder_source() -> str | None:
    """The hub name or the folder of the encoder for a table's sentences. None turns it off."""
    if not _is_on_by_default("GRADLOOM_ENCODER"):
        return None
    source = os.environ.get("GRADLOOM_ENCODER", "")
    return "sentence-transformers/all-MiniLM-L6-v2" if source in ("", "1") else source


def thread_count() -> int | None:
    """How many threads the `cpu` device may use, if the user has said."""
    text = os.environ.get("GRADLOOM_THREADS")
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"GRADLOOM_THREADS must be a whole number from 1 up, but is {text!r}.")
    return int(text)


def instruction_limit() -> str | None:
    """The newest x86 instructions that the `cpu` device may use, if the user has said."""
    name = os.environ.get("GRADLOOM_INSTRUCTIONS") or None
    if name not in (None, "avx2", "sse2"):
        raise UsageError(f"GRADLOOM_INSTRUCTIONS must be avx2 or sse2, or unset, but is {name!r}.")
    return name


def uses_hopper_instructions() -> bool:
    """Without them, a Hopper card runs the tensor-core kernels of other cards."""
    return _is_on_by_default("GRADLOOM_HOPPER")


def uses_matrices() -> bool | None:
    """Whether products use matrix units, if the user has said.

    Otherwise they are used. Only those that may be emulated, which are cooperative matrices and
    Turing's, must first time faster than the ordinary schedule.
    """
    return _is_on("GRADLOOM_MATRICES") if os.environ.get("GRADLOOM_MATRICES") else None


def tunes() -> bool | None:
    """Whether tile sizes are found by timing them, if the user has said.

    Otherwise a short search runs on a GPU that the cost models were not fitted on.
    """
    return _is_on("GRADLOOM_TUNE") if os.environ.get("GRADLOOM_TUNE") else None


def start_tuning() -> None:
    os.environ["GRADLOOM_TUNE"] = "1"


class Launch(NamedTuple):
    """This process's place among those that mpiexec started: in all, and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


# In the order of Launch's fields: MPICH and its relatives, then Open MPI.
_LAUNCH_VARIABLES = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)


def launch() -> Launch:
    for names in _LAUNCH_VARIABLES:
        texts = [os.environ.get(name, "") for name in names]
        if texts[0].isdecimal() and texts[1].isdecimal():
            pairs = zip(texts, Launch(), strict=True)
            return Launch(*(int(text) if text.isdecimal() else usual for text, usual in pairs))
    return Launch()


def trains_together() -> bool:
    """Whether `fit` shares its batches with the other processes that mpiexec started."""
    return launch().size > 1 and _is_on_by_default("GRADLOOM_MPI")


def verbosity() -> int:
    """At 1, each new plan is printed to standard error. At 2, so is the graph after each pass."""
    return 2 if os.environ.get("GRADLOOM_VERBOSE") == "2" else int(_is_on("GRADLOOM_VERBOSE"))


def verifies() -> bool:
    """For tests: whether the compiler checks the graph before and after each pass."""
    return _is_on("GRADLOOM_VERIFY")


def watches_passes() -> bool:
    """Whether the compiler's passes must really run, even for a graph whose plan is stored."""
    return verifies() or verbosity() >= 2


# No plan depends on these variables. Any other may, even one that is added later.
_NOT_OF_THE_COMPILER = {f"GRADLOOM_{name}" for name in ("CACHE", "DEVICE", "KERNELS", "VERBOSE")}


def of_the_compiler() -> list[tuple[str, str]]:
    """The variables that are set and may change a plan, with their values."""
    names = {x for x in os.environ if x.startswith("GRADLOOM_")} - _NOT_OF_THE_COMPILER
    return [(name, os.environ[name]) for name in sorted(names)]


def kernel_folder() -> Path | None:
    """A folder that receives the source of every generated kernel."""
    folder = os.environ.get("GRADLOOM_KERNELS")
    return Path(folder) if folder else None


def compilation_off() -> bool:
    """Whether `gl.compile` runs its function eagerly, so that it can be stepped through."""
    return _is_on("GRADLOOM_EAGER") or finds_nan()


def finds_nan() -> bool:
    """Whether the first operation that makes a NaN or an infinity raises an error."""
    return _is_on("GRADLOOM_FIND_NAN")


def poisons_memory() -> bool:
    """For tests: whether a kernel finds NaN in its result's memory, and in a CPU's scratch."""
    return _is_on("GRADLOOM_POISON")


def least_limits() -> bool:
    """For tests: whether WebGPU and Vulkan get only what their specifications guarantee."""
    return _is_on("GRADLOOM_LEAST_LIMITS")


def _is_on_by_default(variable: str) -> bool:
    return _is_on(variable) or not os.environ.get(variable)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")
