"""Measures one side on one workload, in a process that imports no other side's library.

Each side has a class `Training`:

    step()            starts a step and returns its loss
    wait(loss)        waits for the device, and returns the loss as a float
    restart(weights)  takes these weights and forgets the optimizer's state
    first_moments()   Adam's running mean of each gradient, by name, in gradloom's layouts
    describe()        the hardware, the software and the settings, in words
"""

import importlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.workloads import BETAS, WORKLOADS, shared_weights

WARM_UP_STEPS = 4
ROUNDS = 5
CHECKED_STEPS = 10
FIT_ROUNDS = 8  # the epochs that are timed last about as long as this many rounds


def milliseconds_a_step(training, round_seconds):
    def seconds_a_step(count):
        start = time.perf_counter()
        for _ in range(count):
            loss = training.step()
        training.wait(loss)
        return (time.perf_counter() - start) / count

    estimate = min(seconds_a_step(1) for _ in range(WARM_UP_STEPS))
    count = max(1, round(round_seconds / estimate))
    return [1000 * seconds_a_step(count) for _ in range(ROUNDS)]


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


def run_from_shared_weights(training, workload, gradients_file):
    """The first losses of the very step that was timed. Its first gradients go to the file."""
    training.restart(shared_weights(workload))
    losses = [training.wait(training.step())]
    # After one step, the running mean is the gradient times 1 - beta.
    moments = training.first_moments()
    np.savez(gradients_file, **{name: mean / (1 - BETAS[0]) for name, mean in moments.items()})
    return losses + [training.wait(training.step()) for _ in range(CHECKED_STEPS - 1)]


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


def measure(job):
    """Yields figures in an order in which no measurement disturbs an earlier one."""
    workload = WORKLOADS[job["workload"]]
    side = importlib.import_module(f"benchmarks.{job['module']}")
    training = side.Training(workload, job["batch"], **job["options"])
    training.wait(training.step())
    yield {"start_seconds": time.time() - job["spawned_at"]}
    if job["start_only"]:
        return
    rounds = milliseconds_a_step(training, job["round_seconds"])
    milliseconds = statistics.median(rounds)
    yield {"milliseconds": milliseconds, "rounds": rounds, "peak_bytes": peak_resident_bytes()}
    yield training.describe()
    if job["gradients_file"]:
        yield {"losses": run_from_shared_weights(training, workload, job["gradients_file"])}
    if job["fit_file"]:
        yield fit_figures(training, job, milliseconds / 1000)


def main():
    job, figures = json.loads(sys.argv[1]), {}
    for found in measure(job):
        figures |= found
        Path(job["figures_file"]).write_text(json.dumps(figures))  # a later crash keeps these


if __name__ == "__main__":
    main()
