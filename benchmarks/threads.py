"""Times the cpu device and eager PyTorch from one thread to many: python -m benchmarks.threads

Each cell has a process of its own. They all start at once, and are then timed in turn. With
AVX-512, the fewest and the most threads are also timed with GRADLOOM_INSTRUCTIONS=avx2.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks import processes, report
from benchmarks.neighbours import find_workload
from benchmarks.options import list_of, positive, workload_names
from gradloom.backends.cpu import find_devices
from gradloom.backends.host import usable_cores

THREAD_VARIABLES = ["GRADLOOM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"]
PEER, OURS, NARROW = "PyTorch eager", "gradloom", "gradloom, AVX2"
# The module, its options, and its environment.
SIDES = {
    PEER: ("pytorch_peer", {"device": "cpu", "compiled": False}, {}),
    OURS: ("ours", {"device": "cpu"}, {}),
    NARROW: ("ours", {"device": "cpu"}, {"GRADLOOM_INSTRUCTIONS": "avx2"}),
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=workload_names, default="mlp,cnn,gpt-10m", help="default: %(default)s")
    add(
        "--threads",
        type=list_of(positive(int)),
        default=[count for count in (1, 2, 4, 8, 16) if count <= usable_cores()],
        help="default: those of 1,2,4,8,16 that there are cores for",
    )
    add("--rounds", type=positive(int), default=3, help="to take the median of; default: 3")
    add("--round-seconds", type=positive(float), default=0.05, help="default: %(default)s")
    add("--timeout", type=positive(float), default=600, help="seconds a stage; default: 600")
    return parser.parse_args()


def start_worker(name, threads, side, arguments, scratch):
    module, options, variables = SIDES[side]
    job = {
        "workload": name,
        "batch": find_workload(name).cpu_batch,
        "module": module,
        "options": {**options, "precision": "f32"},
        "round_seconds": arguments.round_seconds,
        "rounds": arguments.rounds,
        "warm_up_steps": 1,
    }
    variables = variables | dict.fromkeys(THREAD_VARIABLES, str(threads))
    worker = processes.Worker(
        job, Path(tempfile.mkdtemp(dir=scratch)), variables, arguments.timeout
    )
    worker.ask("start")
    return worker


def milliseconds_of(worker):
    """NaN if it has failed."""
    worker.ask("time")
    return worker.answer().get("milliseconds", float("nan"))


def main():
    arguments = parse_arguments()
    (device,) = find_devices()
    sides = [side for side in SIDES if side != NARROW or "avx512f" in device.features]
    rows = list(itertools.product(arguments.workloads, arguments.threads))
    print(f"Host: {report.describe_host()}.")
    print(f"ms a step, and in brackets the gain over {arguments.threads[0]} thread(s).")
    report.print_header(["Workload", "Threads", *sides, "Speed-up over PyTorch"])

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        workers = {
            (*row, side): stack.enter_context(start_worker(*row, side, arguments, scratch))
            for row, side in itertools.product(rows, sides)
            if side != NARROW or row[1] in (arguments.threads[0], arguments.threads[-1])
        }
        for worker in workers.values():
            worker.answer()
        firsts = {}
        for name, threads in rows:
            timed = [side for side in sides if (name, threads, side) in workers]
            times = {side: milliseconds_of(workers[name, threads, side]) for side in timed}
            first = firsts.setdefault(name, times)
            cells = [
                f"{times[side]:.4g} ({first[side] / times[side]:.1f})" if side in times else ""
                for side in sides
            ]
            report.print_cells([name, threads, *cells, f"{times[PEER] / times[OURS]:.2f}"])
        for worker in workers.values():
            worker.dismiss()  # so that they all end at once
    sys.exit(any(worker.failure for worker in workers.values()))


if __name__ == "__main__":
    main()
