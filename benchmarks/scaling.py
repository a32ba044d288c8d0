"""Times `gl.fit` in one process and in several, each with one thread, at the same total batch.

The rounds alternate, so that a machine whose speed drifts treats both alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time

import numpy as np

import gradloom as gl
from benchmarks.options import positive
from benchmarks.ours import make_model, make_optimizer
from benchmarks.workloads import WORKLOADS
from gradloom.callbacks import Callback
from gradloom.nn import functional as F
from gradloom.train.processes import is_first_process

STEPS_IN_EPOCH = 50


class EpochClock(Callback):
    """Everything counts: steps, reads, and keeping the replicas equal."""

    def __init__(self):
        self.ends = []

    def on_epoch_end(self, run, results):
        self.ends.append(time.perf_counter())


def work(workload, batch, epochs):
    model, clock = make_model(workload), EpochClock()
    gl.fit(
        model,
        workload.data(batch * STEPS_IN_EPOCH),
        loss=F.cross_entropy,
        optimizer=make_optimizer(model),
        batch_size=batch,
        epochs=epochs + 1,  # the first compiles
        callbacks=[clock],
        progress=False,
    )
    if is_first_process():
        seconds = np.diff(clock.ends).mean() / STEPS_IN_EPOCH
        size = sum(4 * parameter.size for parameter in model.parameters())
        device = gl.use_device("cpu").description
        print(json.dumps({"seconds": seconds, "bytes": size, "device": device}))


def measure(processes, arguments):
    launcher = [shutil.which("mpiexec"), "-n", str(processes)] if processes > 1 else []
    options = ["--workload", arguments.workload, "--epochs", str(arguments.epochs), "--worker"]
    command = [*launcher, sys.executable, "-m", "benchmarks.scaling", *options]
    environment = os.environ | {"GRADLOOM_DEVICE": "cpu", "GRADLOOM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--workload", choices=["mlp", "cnn"], default="cnn", help="default: %(default)s")
    add("--processes", type=positive(int), default=2, help="default: %(default)s")
    add("--rounds", type=positive(int), default=3, help="default: %(default)s")
    add("--epochs", type=positive(int), default=4, help="of 50 steps; default: %(default)s")
    add("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    if arguments.worker:
        return work(workload, workload.cpu_batch, arguments.epochs)
    if not shutil.which("mpiexec"):
        parser.error("There is no mpiexec. Install it with: pip install 'gradloom[mpi]'")
    print(f"| Round | 1 process, ms a step | {arguments.processes} processes | Speed-up |")
    print("| --- | --- | --- | --- |")
    ratios = []
    for number in range(1, arguments.rounds + 1):
        one, several = measure(1, arguments), measure(arguments.processes, arguments)
        ratios.append(one["seconds"] / several["seconds"])
        times = f"{one['seconds'] * 1e3:.2f} | {several['seconds'] * 1e3:.2f}"
        print(f"| {number} | {times} | {ratios[-1]:.2f} |", flush=True)
    print(
        f"\nMedian speed-up {statistics.median(ratios):.2f} on {one['device']}, with batches of "
        f"{workload.cpu_batch} and {one['bytes']:,} bytes of gradients."
    )


if __name__ == "__main__":
    main()
