"""Prints what ten times the batch, the depth or the data costs. It should be at most eleven times.

The two sizes each have a process, and their short rounds alternate. Compiling is the first step's
time less a later one's: with empty caches, and then in a new process that finds them filled.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.options import PRECISIONS, names_from, positive
from benchmarks.processes import Worker
from benchmarks.report import describe_host, print_cells, print_header
from benchmarks.workloads import WORKLOADS

FACTOR, MOST_GROWTH = 10, 11
TIMEOUT_SECONDS = 600


class Case(NamedTuple):
    """Two sizes of one workload."""

    workload: str
    unit: str
    size: int | None  # the smaller; None for the workload's own batch
    changes: tuple = ()  # (field, value), for both sizes


CASES = {
    "mlp-batch": Case("mlp", "batch", None),
    "cnn-batch": Case("cnn", "batch", None),
    "gpt-batch": Case("gpt-10m", "batch", None, (("layers", 2),)),
    "mlp-depth": Case("mlp", "hidden layers", 2),
    "gpt-depth": Case("gpt-10m", "layers", 2),
    "mlp-data": Case("mlp", "examples", 6400),
}


def make_job(case, factor, arguments, folder):
    """The size at this factor, and what its worker is told."""
    workload, changes, fit_file = WORKLOADS[case.workload], dict(case.changes), None
    batch = workload.cpu_batch if arguments.device == "cpu" else workload.batch
    size = factor * (case.size or batch)
    if case.unit == "batch":
        batch = size
    elif case.unit == "layers":
        changes["layers"] = size
    elif case.unit == "hidden layers":
        changes["widths"] = [workload.widths[0]] * size + [workload.widths[-1]]
    else:
        images, labels = replace(workload, **changes).data(size)
        np.savez(fit_file := str(folder / "fit.npz"), images=images, labels=labels)
    return size, {
        "workload": case.workload,
        "changes": changes,
        "batch": batch,
        "module": "ours",
        "options": {"device": arguments.device, "precision": arguments.precision},
        "round_seconds": arguments.round_seconds,
        "rounds": 3,
        "warm_up_steps": 1,
        "fit_file": fit_file,
    }


def figures_of(worker, stage):
    worker.ask(stage)
    figures = worker.answer()
    if worker.failure:
        sys.exit(f"The stage {stage!r} failed: {worker.failure['error']}.")
    return figures


def milliseconds(worker, job):
    """Of a step in this turn alone, or of an epoch if the job has data."""
    step = statistics.median(figures_of(worker, "time")["rounds"][-job["rounds"] :])
    return 1000 * figures_of(worker, "fit")["epoch_seconds"] if job["fit_file"] else step


def measure(jobs, folders, turns):
    """For each job: its milliseconds, and its seconds of compiling with empty and warm caches."""

    def compiling(stack, job, folder):
        worker = stack.enter_context(Worker(job, folder, {}, TIMEOUT_SECONDS))
        figures_of(worker, "prepare")
        return worker, figures_of(worker, "compile")["compile_seconds"]

    with ExitStack() as stack:
        workers, cold = zip(*map(compiling, [stack] * 2, jobs, folders), strict=True)
        rounds = [list(map(milliseconds, workers, jobs)) for _ in range(turns)]
    with ExitStack() as stack:
        _, warm = zip(*map(compiling, [stack] * 2, jobs, folders), strict=True)
    return [statistics.median(own) for own in zip(*rounds, strict=True)], cold, warm


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="f32", help="default: %(default)s")
    add("--cases", type=names_from(CASES), default=",".join(CASES), help="default: %(default)s")
    add("--turns", type=positive(int), default=3, help="of three rounds; default: %(default)s")
    add("--round-seconds", type=positive(float), default=0.1, help="default: %(default)s")
    arguments = parser.parse_args()
    print(f"Host: {describe_host()}. Device: {arguments.device}, in {arguments.precision}.")
    print_header(["Case", "Sizes", "ms a step or epoch", "Growth", "Compiling (s)", "Warm (s)"])
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            case, folders = CASES[name], [Path(small), Path(large)]
            made = map(make_job, [case] * 2, [1, FACTOR], [arguments] * 2, folders)
            sizes, jobs = zip(*made, strict=True)
            times, cold, warm = measure(jobs, folders, arguments.turns)
        growth = times[1] / times[0]
        print_cells(
            [
                name,
                "{:,} and {:,} ({})".format(*sizes, case.unit),
                "{:.4g} and {:.4g}".format(*times),
                f"{growth:.1f}" if growth <= MOST_GROWTH else f"**{growth:.1f}**",
                "{:.2f} and {:.2f}".format(*cold),
                "{:.2f} and {:.2f}".format(*warm),
            ]
        )


if __name__ == "__main__":
    main()
