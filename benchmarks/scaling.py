"""Times `gl.fit` in one process and in several, each with one thread, at the same total batch.

Short rounds alternate, so that a machine whose speed drifts treats both alike. "Apart" is the
slowest process when each trains on its share and exchanges nothing: the best the cores allow.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import numpy as np

import gradloom as gl
from benchmarks.options import positive
from benchmarks.ours import make_model, make_optimizer
from benchmarks.workloads import WORKLOADS
from gradloom import settings
from gradloom.callbacks import Callback
from gradloom.nn import functional as F
from gradloom.train.distributed.mpi import processes_for_a_run


class Clock(Callback):
    """From the end of the first step, which compiles, to the end of the epoch."""

    def on_steps(self, run, steps):
        if run.step == 1:
            self.began = time.perf_counter()

    def on_epoch_end(self, run, results):
        self.milliseconds = (time.perf_counter() - self.began) / (run.step - 1) * 1e3


def step_time(workload, batch, steps, *, together):
    model, clock = make_model(workload), Clock()
    with mock.patch.dict(os.environ, GRADLOOM_MPI=str(int(together))):
        gl.fit(
            model,
            workload.data(batch * steps),
            loss=F.cross_entropy,
            optimizer=make_optimizer(model),
            batch_size=batch,
            callbacks=[clock],
            progress=False,
        )
    return clock.milliseconds


def slowest(milliseconds):
    """It is also where the processes wait for each other, asleep."""
    with processes_for_a_run() as processes:
        return max(processes.gather(milliseconds))


def work(arguments):
    workload, launch, steps = WORKLOADS[arguments.workload], settings.launch(), arguments.steps + 1
    batch, rounds = workload.cpu_batch, []
    for _ in range(arguments.rounds):
        one = slowest(0 if launch.rank else step_time(workload, batch, steps, together=False))
        together = slowest(step_time(workload, batch, steps, together=True))
        apart = slowest(step_time(workload, batch // launch.size, steps, together=False))
        rounds.append([one, together, apart, one / together, one / apart])
    if launch.rank:
        return
    print(f"{gl.use_device('cpu').description}; batches of {batch}\n")
    print(f"| | One, ms a step | {launch.size} together | Apart | Speed-up | Speed-up apart |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, summary in ("Median", np.median), ("Least", np.min), ("Most", np.max):
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in summary(rounds, axis=0))} |")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--workload", choices=["mlp", "cnn"], default="cnn", help="default: %(default)s")
    add("--processes", type=positive(int), default=2, help="default: %(default)s")
    add("--rounds", type=positive(int), default=11, help="default: %(default)s")
    add("--steps", type=positive(int), default=25, help="in a round; default: %(default)s")
    arguments = parser.parse_args()
    if settings.launch().size > 1:
        return work(arguments)
    if arguments.processes == 1 or not shutil.which("mpiexec"):
        parser.error("It needs two processes or more, and mpiexec: pip install 'gradloom[mpi]'")
    launcher = ["mpiexec", "-n", str(arguments.processes)]
    command = [*launcher, sys.executable, "-m", "benchmarks.scaling", *sys.argv[1:]]
    environment = os.environ | {"GRADLOOM_DEVICE": "cpu", "GRADLOOM_THREADS": "1"}
    return subprocess.call(command, env=environment)


if __name__ == "__main__":
    sys.exit(main())
