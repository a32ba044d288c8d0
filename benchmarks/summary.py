"""Prints the times side by side, from the files of `python -m benchmarks --json`.

A run that was cut short has left what it measured until then.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.neighbours import base_name
from benchmarks.real_workloads import REAL_MODELS
from benchmarks.report import print_cells, print_header

LEAST_SHARE = 0.8  # of its workload's speed-up, that a neighbour should keep


def read_rows(files):
    return [row for file in files for row in json.loads(file.read_text())["rows"]]


def _distinct(values):
    return list(dict.fromkeys(values))


def _time(row):
    if "milliseconds" not in row:
        return "failed" if "error" in row else ""
    doubt = {True: "", False: ", disagrees", None: ", unchecked"}[row.get("agrees")]
    return f"{row['milliseconds']:.4g}{doubt}"


def share_of_speedup(neighbour, workload):
    """Over the fastest of the peers that ran both, or None if either time does not count."""
    ours, theirs = neighbour.get("speedups", {}), workload.get("speedups", {})
    if not (peers := ours.keys() & theirs.keys()):
        return None
    return min(ours[peer] for peer in peers) / min(theirs[peer] for peer in peers)


def _print_table(title, rows):
    """A column for each workload. The rows are of one precision and one kind of device."""
    names = _distinct(row["workload"] for row in rows)
    cells = {(row["side"], row["workload"]): row for row in rows}
    ours = _distinct(row["side"] for row in rows if row["is_ours"])
    peers = _distinct(row["side"] for row in rows if not row["is_ours"])

    def print_line(label, texts):
        if any(texts):
            print_cells([label, *texts])

    def speedup(row, peer):
        return f"{row['speedups'][peer]:.2f}" if peer in row.get("speedups", {}) else ""

    def share(side, name):
        pair = cells.get((side, name), {}), cells.get((side, base_name(name)), {})
        if name == base_name(name) or (kept := share_of_speedup(*pair)) is None:
            return ""
        return f"{kept:.2f}" if kept >= LEAST_SHARE else f"**{kept:.2f}, below {LEAST_SHARE}**"

    print_header([title, *names])
    for side in peers + ours:
        print_line(side, [_time(cells.get((side, name), {})) for name in names])
    for side in ours:
        for peer in peers:
            speedups = [speedup(cells.get((side, name), {}), peer) for name in names]
            print_line(f"{side} over {peer}", speedups)
    real = [name for name in names if name in REAL_MODELS]
    means = {}
    for side in ours:
        found = [cells.get((side, name), {}).get("speedup_over_fastest") for name in real]
        if real and None not in found:
            means[side] = statistics.geometric_mean(found)
    for side in ours:
        print_line(f"{side}: share of the workload's speed-up", [share(side, x) for x in names])
    for side, mean in means.items():
        print(
            f"\n{side} over the fastest peer on {len(real)} real models, geometric mean: {mean:.2f}"
        )


def print_summary(rows):
    for kind, precision in _distinct((row["kind"], row["precision"]) for row in rows):
        group = [row for row in rows if (row["kind"], row["precision"]) == (kind, precision)]
        _print_table(f"ms a step, {precision}", group)
    if neighbours := [row for row in rows if row["workload"] != base_name(row["workload"])]:
        print_header(["Neighbour", "Sizes", "Batch"])
        for cells in _distinct((row["workload"], row["sizes"], row["batch"]) for row in neighbours):
            print_cells(cells)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.summary", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    print_summary(read_rows(parser.parse_args().files))


if __name__ == "__main__":
    main()
