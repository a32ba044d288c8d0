"""Starts the processes that are measured."""

import compileall
import contextlib
import json
import os
import subprocess
import sys
import threading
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


def worker_environment():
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
    options = {"env": worker_environment(), "stderr": subprocess.DEVNULL}
    for process in [subprocess.Popen(command, **options) for command in commands]:
        process.wait()


class Worker:
    """A process that does a stage of `worker.Stages` when asked. Its caches are in `folder`."""

    def __init__(self, job, folder, variables, timeout):
        environment = worker_environment() | variables
        for variable in CACHE_VARIABLES:
            (folder / variable).mkdir(parents=True, exist_ok=True)
            environment[variable] = str(folder / variable)
        self.failure = {}  # "error" and "log", once it has failed
        self._log_file, self._timeout, self._is_late = folder / "log.txt", timeout, False
        self._asked_at = time.monotonic()
        job = json.dumps({**job, "spawned_at": time.time()})
        with self._log_file.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", job],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.dismiss()
        if error is not None:
            self._process.kill()
        elif not self.failure and self._in_time(self._process.wait):
            self._fail()
        self._process.stdout.close()

    def dismiss(self):
        """Lets it end, without waiting for that."""
        if not self._process.stdin.closed:
            self._asked_at = time.monotonic()
            self._process.stdin.close()

    def ask(self, stage):
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):  # it has died, which `answer` reports
            self._process.stdin.write(f"{stage}\n".encode())

    def answer(self):
        """Waits for the stage's figures. A process that has failed gives none."""
        if self.failure:
            return {}
        line = self._in_time(self._process.stdout.readline)
        if line.endswith(b"\n"):
            return json.loads(line)
        self._fail()
        return {}

    def _in_time(self, wait):
        def give_up():
            self._is_late = True
            self._process.kill()

        # From the asking, or several hung workers would each use up the time in turn. The second
        # is for reading an answer that came while another worker was waited for.
        left = max(1, self._asked_at + self._timeout - time.monotonic())
        timer = threading.Timer(left, give_up)
        timer.start()
        try:
            return wait()
        finally:
            timer.cancel()

    def _fail(self):
        code = self._in_time(self._process.wait)
        error = f"not done in {self._timeout:g} s" if self._is_late else f"exit code {code}"
        last_lines = self._log_file.read_text(errors="replace").splitlines()[-15:]
        print(*last_lines, sep="\n", file=sys.stderr, flush=True)
        self.failure = {"error": error, "log": last_lines}
