"""Starts the processes that are measured."""

import compileall
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gradloom
from gradloom.backends.host import usable_cores

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path(gradloom.__file__).resolve().parent

# Everywhere that a library or a driver keeps compiled code.
CACHE_VARIABLES = [
    "GRADLOOM_CACHE",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "XDG_CACHE_HOME",
    "POCL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
]
# These can hold a peer's BLAS to kernels for an older processor.
UNSET_VARIABLES = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]


def _environment():
    environment = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    paths = [ROOT, PACKAGE.parent, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    # PyTorch would otherwise start a thread for each core of the host, whatever the quota.
    environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(usable_cores())
    return environment


def preload(modules):
    """Import each side once, so that no start-up time includes a cold disk or making bytecode."""
    compileall.compile_dir(PACKAGE, quiet=2)
    commands = [[sys.executable, "-c", f"import benchmarks.{module}"] for module in modules]
    # A failure is left for the side's own row to report.
    options = {"env": _environment(), "stderr": subprocess.DEVNULL}
    for process in [subprocess.Popen(command, **options) for command in commands]:
        process.wait()


def run_worker(job, folder, timeout):
    """The figures of one process, and "error" if it failed. Its caches are those in `folder`."""
    environment = _environment()
    for variable in CACHE_VARIABLES:
        (folder / variable).mkdir(parents=True, exist_ok=True)
        environment[variable] = str(folder / variable)
    figures_file, log_file = folder / "figures.json", folder / "log.txt"
    figures_file.write_text("{}")
    with log_file.open("w") as log:
        job = {**job, "figures_file": str(figures_file), "spawned_at": time.time()}
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(job)]
        try:
            ended = subprocess.run(
                command, env=environment, stdout=log, stderr=log, timeout=timeout
            )
            error = f"exit code {ended.returncode}" if ended.returncode else None
        except subprocess.TimeoutExpired:
            error = f"not done in {timeout:g} s"
    figures = json.loads(figures_file.read_text() or "{}")
    if error is None:
        return figures
    last_lines = log_file.read_text(errors="replace").splitlines()[-15:]
    print(*last_lines, sep="\n", file=sys.stderr, flush=True)
    return {**figures, "error": error, "log": last_lines}
