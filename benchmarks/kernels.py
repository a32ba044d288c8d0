"""Prints the time of each kernel in a workload's step: python -m benchmarks.kernels cnn cuda

The table is that of gl.profile, and the step's time without it is printed above. With --alone, a
second table times each launch by itself, many times over. That leaves out the timer's own cost,
which matters for kernels of a few microseconds, but finds operands in the cache more often.
"""

import argparse
import dataclasses
import time
from collections import Counter
from unittest import mock

import gradloom as gl
from benchmarks.neighbours import find_workload
from benchmarks.options import PRECISIONS, list_of, positive, workload_names
from benchmarks.ours import make_step
from gradloom.backends import compiled
from gradloom.backends.choice import current_device


def seconds_of(start, wait, budget=0.02):
    """The time of one `start()` when many follow each other: the best of three rounds."""

    def timed(count):
        began = time.perf_counter()
        for _ in range(count):
            start()
        wait()
        return (time.perf_counter() - began) / count

    timed(1)
    count = max(1, min(500, int(budget / timed(1))))
    return min(timed(count) for _ in range(3))


def record_step(step):
    """The plan of the step, the memory that it ran on, and its results, which keep theirs."""
    runs = []
    run = compiled.Program.run

    def recording(program, blocks):
        runs.append((program.plan, blocks))
        run(program, blocks)

    with mock.patch.object(compiled.Program, "run", recording):
        results = step()
    return (*runs[-1], results)


def launch_seconds(device, plan, launch, blocks, repeats=10):
    alone = dataclasses.replace(
        plan,
        kernels=[plan.kernels[launch.kernel]],
        launches=[launch._replace(kernel=0, waits=True)] * repeats,
    )
    program = device.program(alone, device.compile_kernels(alone.kernels), replayed=True)
    return seconds_of(lambda: program.run(blocks), device.wait) / repeats


def print_profile(step, steps, most_lines):
    device = current_device()
    whole = seconds_of(step, device.wait, budget=0.2)
    with gl.profile() as report:
        for _ in range(steps):
            step()
    print(
        f"{device.info.name}: a step takes {whole * 1e6:,.1f} µs; "
        f"in {steps} profiled steps, its kernels add up to {report.seconds / steps * 1e6:,.1f}"
    )
    print(*str(report).splitlines()[: 2 + most_lines], sep="\n", flush=True)


def print_alone(step, most_lines):
    """It repeats launches on the step's own memory, which ruins the model."""
    device = current_device()
    plan, blocks, _results = record_step(step)
    counts = Counter(launch.kernel for launch in plan.launches)
    firsts = {launch.kernel: launch for launch in reversed(plan.launches)}
    seconds = {number: launch_seconds(device, plan, firsts[number], blocks) for number in counts}
    total = sum(seconds[number] * count for number, count in counts.items())
    print(f"Alone, the {len(plan.launches)} launches add up to {total * 1e6:,.1f} µs")
    print("   share  count  µs each  groups  kernel")
    for number in sorted(counts, key=lambda n: -seconds[n] * counts[n])[:most_lines]:
        kernel, share = plan.kernels[number], seconds[number] * counts[number] / total
        names = " | ".join(own.routine.name for own in kernel.subkernels[:3])
        print(
            f"{share:8.1%}{counts[number]:7}{seconds[number] * 1e6:9.1f}{kernel.groups:8}  {names}"
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("workloads", type=workload_names, help="for example mlp,cnn, or mlp:7 for a neighbour")
    add("devices", type=list_of(str), help="for example cuda,webgpu")
    add("--precision", choices=PRECISIONS, default="f32", help="default: %(default)s")
    add("--batch", type=positive(int), help="in place of each workload's own")
    add("--steps", type=positive(int), default=10, help="steps to profile; default: %(default)s")
    add("--lines", type=positive(int), default=25, help="the most kernels to list")
    add("--alone", action="store_true", help="also time each launch by itself")
    arguments = parser.parse_args()
    for device in arguments.devices:
        gl.use_device(device)
        for workload in arguments.workloads:
            step = make_step(workload, arguments.batch, arguments.precision)
            print(f"{workload} ({find_workload(workload).sizes()}) on ", end="")
            print_profile(step, arguments.steps, arguments.lines)
            if arguments.alone:
                print_alone(step, arguments.lines)


if __name__ == "__main__":
    main()
