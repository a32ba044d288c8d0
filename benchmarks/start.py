"""Times a training program from the start of its process to the end of its first step.

Each figure is a process of its own, run alone: first with an empty cache, and then with the cache
that it left. `--against` names the `src` folder of another checkout, which is timed the same way.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gradloom
from benchmarks.options import names_from, positive
from benchmarks.report import describe_host, print_cells, print_header
from benchmarks.start_models import MODELS

PARTS = ["imports", "device", "model", "first step", "second step"]
COLUMNS = ["Model", "Side", "Cache", *map(str.capitalize, PARTS), "To the first step's end", "Loss"]


def time_start(source, cache, model, device):
    """The seconds of each part, and the first loss."""
    variables = {
        "PYTHONPATH": os.pathsep.join([str(source), str(Path(__file__).parents[1])]),
        "GRADLOOM_CACHE": str(cache),
        # Drivers have caches of their own.
        **dict.fromkeys(["CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH"], str(cache)),
        **dict.fromkeys(["MESA_SHADER_CACHE_DIR", "POCL_CACHE_DIR"], str(cache)),
    }
    command = [sys.executable, "-m", "benchmarks.start_models", model, device]
    began = time.time()
    output = subprocess.check_output(command, env=os.environ | variables)
    report = json.loads(output.splitlines()[-1])
    ends = [report["ends"][part] for part in PARTS]
    seconds = [end - start for start, end in zip([began, *ends], ends, strict=False)]
    return seconds, report["losses"][0]


def print_row(model, side, cache, seconds, loss):
    figures = (f"{x:.2f}" for x in [*seconds, sum(seconds[:-1])])
    print_cells([model, side, cache, *figures, f"{loss:.3f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", type=names_from(MODELS), default=["gpt-12-layers"])
    parser.add_argument("--against", type=Path, metavar="SRC")
    parser.add_argument("--repeats", type=positive(int), default=3, help="the fastest is shown")
    arguments = parser.parse_args()
    sides = {"this": Path(gradloom.__file__).parents[1]}
    sides |= {"other": arguments.against.resolve()} if arguments.against else {}
    print(f"Host: {describe_host()}. Seconds on {arguments.device}.")
    print_header(COLUMNS)
    for model in arguments.models:
        runs = {(side, state): [] for side in sides for state in ("empty", "warm")}
        for _ in range(arguments.repeats):
            for side, source in sides.items():
                with tempfile.TemporaryDirectory() as cache:
                    for state in "empty", "warm":
                        runs[side, state].append(time_start(source, cache, model, arguments.device))
        for (side, state), own in runs.items():
            print_row(model, side, state, *min(own, key=lambda run: sum(run[0])))


if __name__ == "__main__":
    main()
