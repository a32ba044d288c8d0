"""Measures one side on one workload, in a process of its own.

It imports no other side's library, unless the workload is a PyTorch module that we import.

Each side has a class `Training`:

    step()            starts a step and returns its loss
    wait(loss)        waits for the device, and returns the loss as a float
    restart(weights)  takes these weights and forgets the optimizer's state
    first_moments()   Adam's running mean of each gradient, by name, in gradloom's layouts
    describe()        the hardware, the software, the settings, and a GPU's peak memory so far
    rest()            optional: gives back the device memory that it only keeps in reserve

The process reads the name of a stage from standard input, does it, and answers with a line of JSON.
"""

import importlib
import json
import math
import os
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import agreement
from benchmarks.neighbours import find_workload
from benchmarks.real_workloads import RealModel
from benchmarks.workloads import BETAS, ResidualNetwork, shared_weights

WARM_UP_STEPS = 4
ROUNDS = 5
CHECKED_STEPS = 10
FIT_ROUNDS = 8  # the epochs that are timed last about as long as this many rounds


def milliseconds_a_step(training, round_seconds, rounds=ROUNDS, warm_up_steps=WARM_UP_STEPS):
    def seconds_a_step(count):
        start = time.perf_counter()
        for _ in range(count):
            loss = training.step()
        training.wait(loss)
        return (time.perf_counter() - start) / count

    estimate = min(seconds_a_step(1) for _ in range(warm_up_steps))
    count = max(1, round(round_seconds / estimate))
    return [1000 * seconds_a_step(count) for _ in range(rounds)]


def peak_resident_bytes():
    if sys.platform == "linux":
        # Not getrusage, whose peak on Linux starts from that of the parent process.
        fields = Path("/proc/self/status").read_text().split()
        return int(fields[fields.index("VmHWM:") + 1]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_from(weights, training, steps=CHECKED_STEPS):
    """The first losses and the first gradients of the very step that was timed."""
    training.restart(weights)
    losses = [training.wait(training.step())]
    # After one step, the running mean is the gradient times 1 - beta.
    moments = training.first_moments()
    gradients = {name: moments.pop(name) / (1 - BETAS[0]) for name in weights}
    losses += [training.wait(training.step()) for _ in range(steps - 1)]
    return losses, gradients


def fit_figures(training, job, step_seconds):
    """An epoch of `gl.fit`, as a long fit less a short one: both compile and upload once."""
    with np.load(job["fit_file"]) as arrays:
        images, labels = arrays["images"], arrays["labels"]
    bare = math.ceil(len(images) / job["batch"]) * step_seconds
    epochs = math.ceil(FIT_ROUNDS * job["round_seconds"] / bare)
    # The first fit fills the kernel cache, so that the other two start alike.
    first, short, long = (training.fit_seconds(images, labels, n) for n in (1, 1, 1 + epochs))
    epoch = (long - short) / epochs
    return {"first_fit_seconds": first, "epoch_seconds": epoch, "fit_ratio": epoch / bare}


class Stages:
    """Each returns figures. In this order, no measurement disturbs a later one."""

    def __init__(self, job):
        changes = {  # to the workload's fields, whose tuples JSON has made lists
            field: tuple(value) if isinstance(value, list) else value
            for field, value in job.get("changes", {}).items()
        }
        self._job, self._workload = job, replace(find_workload(job["workload"]), **changes)
        self._rounds = []

    def prepare(self):
        job = self._job
        side = importlib.import_module(f"benchmarks.{job['module']}")
        self._training = side.Training(self._workload, job["batch"], **job["options"])
        return {}

    def _step_seconds(self):
        began = time.perf_counter()
        self._training.wait(self._training.step())
        return time.perf_counter() - began

    def compile(self):
        return {"compile_seconds": self._step_seconds() - self._step_seconds()}

    def start(self):
        """In place of `prepare` and `compile`."""
        self.prepare()
        self._step_seconds()
        return {"start_seconds": time.time() - self._job["spawned_at"]}

    def start_warm(self):
        return {"warm_start_seconds": self.start()["start_seconds"]}

    def warm_up(self):
        """Some sides search for kernels or capture a graph in their first few steps."""
        for _ in range(WARM_UP_STEPS):
            self._step_seconds()
        return {}

    def time(self):
        """Asked again, it gives the median of all its rounds so far."""
        counts = {key: self._job[key] for key in ("rounds", "warm_up_steps") if key in self._job}
        self._rounds += milliseconds_a_step(self._training, self._job["round_seconds"], **counts)
        self._milliseconds = statistics.median(self._rounds)
        return {
            "milliseconds": self._milliseconds,
            "rounds": self._rounds,
            "peak_host_bytes": peak_resident_bytes(),
            **self._training.describe(),
        }

    def check(self):
        if getattr(self._workload, "has_dropout", False):  # no two libraries draw alike
            self._workload, self._training = replace(self._workload, has_dropout=False), None
            self.prepare()
            self.warm_up()
        self._losses, self._gradients = self._first_steps()
        return {"losses": self._losses}

    def write_truth(self):
        """For the oracle alone, whose gradients the others `compare` theirs with."""
        losses, gradients = self._losses, self._gradients
        if self._training.precision != self._oracle_precision:
            self._training.change_precision(self._oracle_precision)
            losses, gradients = self._first_steps()
        agreement.write_gradients(self._job["gradients_file"], gradients)
        return {"true_losses": losses}

    def rest(self):
        """After each stage. Sides share a GPU, so one that waits should hold little of it."""
        if rest := getattr(self._training, "rest", None):
            rest()

    @property
    def _oracle_precision(self):
        """Through many norms, PyTorch's own f32 gradients are 1e-3 from the true ones."""
        is_real_f32 = isinstance(self._workload, RealModel) and self._precision == "f32"
        return "f64" if is_real_f32 or isinstance(self._workload, ResidualNetwork) else "f32"

    @property
    def _precision(self):
        return self._job["options"]["precision"]

    def _first_steps(self):
        if isinstance(self._workload, RealModel):
            from benchmarks.real_models import initial_weights

            weights = initial_weights(self._workload, has_margins=self._precision == "f32")
            return run_from(weights, self._training)
        weights = shared_weights(self._workload)
        losses, gradients = run_from(weights, self._training)
        if isinstance(self._workload, ResidualNetwork):
            _, gradients = run_from(self._workload.with_margins(weights), self._training, steps=1)
        return losses, gradients

    def compare(self):
        errors = agreement.gradient_errors(self._gradients, self._job["gradients_file"])
        return {"gradient_errors": errors}

    def fit(self):
        return fit_figures(self._training, self._job, self._milliseconds / 1000)


def main():
    stages = Stages(json.loads(sys.argv[1]))
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a library prints goes to the log
        for line in sys.stdin:
            figures = getattr(stages, line.strip())()
            stages.rest()
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main()
