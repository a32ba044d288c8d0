"""Prints the time of each launch in a workload's step: python -m benchmarks.kernels cnn cuda

Each launch is timed alone, many times over, so its operands are more often in the cache than they
are in a real step. The sum is printed beside the real step's time.
"""

import argparse
import dataclasses
import time
from collections import Counter
from unittest import mock

import gradloom as gl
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
    """The plan of the step, and the memory that it ran on."""
    runs = []
    run = compiled.Program.run

    def recording(program, blocks):
        runs.append((program.plan, blocks))
        run(program, blocks)

    with mock.patch.object(compiled.Program, "run", recording):
        step()
    return runs[-1]


def launch_seconds(device, plan, launch, blocks, repeats=10):
    alone = dataclasses.replace(
        plan,
        kernels=[plan.kernels[launch.kernel]],
        launches=[launch._replace(kernel=0, waits=True)] * repeats,
    )
    program = device.program(alone, device.compile_kernels(alone.kernels), replayed=True)
    return seconds_of(lambda: program.run(blocks), device.wait) / repeats


def print_profile(step, most_lines):
    device = current_device()
    plan, blocks = record_step(step)
    whole = seconds_of(step, device.wait, budget=0.2)
    counts = Counter(launch.kernel for launch in plan.launches)
    firsts = {launch.kernel: launch for launch in reversed(plan.launches)}
    seconds = {number: launch_seconds(device, plan, firsts[number], blocks) for number in counts}
    total = sum(seconds[number] * count for number, count in counts.items())
    print(
        f"{device.info.name}: a step takes {whole * 1e6:,.1f} µs; "
        f"its {len(plan.launches)} launches alone add up to {total * 1e6:,.1f}"
    )
    print("   share  count  µs each  groups  kernel")
    for number in sorted(counts, key=lambda n: -seconds[n] * counts[n])[:most_lines]:
        kernel, share = plan.kernels[number], seconds[number] * counts[number] / total
        names = " | ".join(part.routine.name for part in kernel.parts[:3])
        print(
            f"{share:8.1%}{counts[number]:7}{seconds[number] * 1e6:9.1f}{kernel.groups:8}  {names}"
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workloads", help="for example mlp,cnn")
    parser.add_argument("devices", help="for example cuda,webgpu")
    parser.add_argument("--lines", type=int, default=25, help="the most kernels to list")
    arguments = parser.parse_args()
    for device in arguments.devices.split(","):
        gl.use_device(device)
        for workload in arguments.workloads.split(","):
            print(f"{workload} on ", end="")
            print_profile(make_step(workload), arguments.lines)


if __name__ == "__main__":
    main()
