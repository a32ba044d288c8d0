"""Reading and encoding a large CSV file, beside pandas merely reading it.

    python -m benchmarks.table_speed [KIND ...] [--folder FOLDER] [--repeats N]

Each measurement has a process of its own. Memory is the growth of its peak, without the imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import gradloom as gl
from benchmarks.worker import peak_resident_bytes

SMALL, LARGE, COLUMNS = 100_000, 1_000_000, 20
MOST_OF_PANDAS, MOST_GROWTH = 3, 12
KINDS = ("mixed", "floats", "integers")


def make(kind: str, rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    if kind == "integers":  # the hardest: pandas needs little time for so few digits
        frame = pd.DataFrame(random.integers(100, size=(rows, COLUMNS - 1)))
    else:
        frame = pd.DataFrame(random.normal(50, 20, (rows, COLUMNS - 1)).round(4))
    if kind == "mixed":
        frame[0] = np.arange(rows)
        frame[1] = np.datetime64("2015-01-01") + random.integers(3000, size=rows)
        frame[2] = frame[2].mask(random.random(rows) < 0.1)
        for column, count in enumerate((2, 5, 12, 30), 3):
            names = np.array([f"group {number}" for number in range(count)])
            frame[column] = names[random.integers(count, size=rows)]
    frame = frame.add_prefix("c")
    frame["label"] = np.array(["no", "yes"])[random.integers(2, size=rows)]
    return frame


def measure_here(side: str, path: str) -> None:
    before, began, used = peak_resident_bytes(), time.perf_counter(), time.process_time()
    if side == "pandas":
        pd.read_csv(path)
    else:
        gl.data.table(path, "label")
    seconds = [time.perf_counter() - began, time.process_time() - used]
    print(json.dumps([*seconds, (peak_resident_bytes() - before) / 1e6]))


def measure(runs: list[tuple[str, Path]], repeats: int) -> np.ndarray:
    """Each run's least seconds, processor seconds and MB. Runs take turns, and so share noise."""
    command = [sys.executable, "-m", "benchmarks.table_speed", "--one"]
    rounds = [
        [json.loads(subprocess.check_output([*command, side, path])) for side, path in runs]
        for _ in range(repeats)
    ]
    return np.min(rounds, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--folder", type=Path, help="where to keep the files for the next run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        measure_here(*arguments.one)
        return
    is_met = True
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.kinds or KINDS:
            small, large = (
                Path(arguments.folder or scratch, f"{kind}-{n}.csv") for n in (SMALL, LARGE)
            )
            for path, rows in ((small, SMALL), (large, LARGE)):
                if not path.exists():
                    make(kind, rows).to_csv(path, index=False)
            runs = [("pandas", large), ("gradloom", large), ("gradloom", small)]
            (peer_seconds, peer_processor, _), ours, fewer = measure(runs, arguments.repeats)
            growth = ours / fewer
            print(
                f"{kind:9}{ours[0]:5.2f} s, {ours[0] / peer_seconds:.1f} times pandas; "
                f"{ours[1]:.2f} processor seconds, {ours[1] / peer_processor:.1f} times pandas; "
                f"{ours[2]:.0f} MB. For ten times the rows, {growth[0]:.1f} times the time and "
                f"{growth[2]:.1f} times the memory.",
                flush=True,
            )
            is_met &= ours[0] <= MOST_OF_PANDAS * peer_seconds and max(growth) <= MOST_GROWTH
    if not is_met:
        raise SystemExit(f"The marks are {MOST_OF_PANDAS} times pandas, and {MOST_GROWTH} times.")


if __name__ == "__main__":
    main()
