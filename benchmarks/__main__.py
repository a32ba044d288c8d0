"""Times gradloom's training step beside PyTorch's and JAX's, and prints Markdown tables.

Each side runs in a process of its own, with empty caches. A time is the median of five rounds.
It counts if ten steps from shared weights give eager PyTorch's losses and first gradients within
1e-4. A speed-up is the peer's time over ours.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gradloom as gl
from benchmarks import agreement, processes, report
from benchmarks.workloads import WORKLOADS, Classifier


class Side(NamedTuple):
    label: str
    module: str
    options: dict


# By what they run on. "eager" comes first, because the others are checked against it.
PEERS = {
    "cpu": {
        "eager": Side("PyTorch eager, CPU", "pytorch_peer", {"device": "cpu", "compiled": False}),
        "compile": Side("torch.compile, CPU", "pytorch_peer", {"device": "cpu", "compiled": True}),
        "jax": Side("JAX, CPU", "jax_peer", {}),
    },
    "gpu": {
        "eager": Side("PyTorch eager, CUDA", "pytorch_peer", {"device": "cuda", "compiled": False}),
        "best": Side("PyTorch best, CUDA", "pytorch_peer", {"device": "cuda", "compiled": True}),
    },
}
PEER_NAMES = list(PEERS["cpu"] | PEERS["gpu"])


def names_from(choices):
    def parse(text):
        names = text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--devices", type=lambda text: text.split(","), default="cpu", help="default: cpu")
    add(
        "--workloads",
        type=names_from(WORKLOADS),
        default="mlp,cnn,gpt-10m",
        help=f"some of {','.join(WORKLOADS)}; default: %(default)s",
    )
    add(
        "--peers",
        type=names_from([*PEER_NAMES, "none"]),
        default=PEER_NAMES,
        help="some of eager,compile,jax (for cpu) and eager,best (for a GPU), or none; default: "
        "all. Any peer brings eager with it",
    )
    add(
        "--fit",
        nargs="?",
        const="fashion-mnist",
        choices=["fashion-mnist", "random"],
        help="also time an epoch of gl.fit for mlp and cnn; random is data of the same shape",
    )
    add("--batch", type=positive(int), help="in place of each workload's own")
    add("--round-seconds", type=positive(float), default=0.4, help="default: %(default)s")
    add("--timeout", type=positive(float), default=600, help="seconds a process; default: 600")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, after each row")
    return parser.parse_args()


def matches(arguments):
    """For the CPU and for GPUs: the kind, its peers, and our sides."""
    for kind, known_peers in PEERS.items():
        ours = [
            Side(f"gradloom `{device}`", "ours", {"device": device})
            for device in arguments.devices
            if (device in ("cpu", "reference")) == (kind == "cpu")
        ]
        wanted = [] if arguments.peers == ["none"] else ["eager", *arguments.peers]
        if ours:
            yield kind, [peer for name, peer in known_peers.items() if name in wanted], ours


def write_fit_data(source, file):
    if source == "random":
        generator = np.random.default_rng(0)
        images = generator.random((60_000, 28, 28, 1), np.float32)
        labels = generator.integers(0, 10, len(images), np.int32)
    else:
        (images, labels), _ = gl.data.fashion_mnist()
    np.savez(file, images=images, labels=labels)


def speedups(row, peer_rows):
    eager, *others = peer_rows
    figures = {"speedup_over_eager": eager["milliseconds"] / row["milliseconds"]}
    # A peer that failed might have been the fastest.
    if all(peer.get("agrees") for peer in others):
        fastest = min(peer["milliseconds"] for peer in peer_rows)
        figures["speedup_over_fastest"] = fastest / row["milliseconds"]
    return figures


def measure_workload(name, kind, peers, ours, arguments, fit_file):
    """Yields a row for each peer, and then for each of our devices."""
    workload = WORKLOADS[name]
    batch = arguments.batch or (workload.cpu_batch if kind == "cpu" else workload.batch)
    peer_rows, expected = [], None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for number, side in enumerate([*peers, *ours]):
            folder, is_ours = Path(scratch, str(number)), side in ours
            is_oracle = number == 0 and not is_ours
            gradients_file = str(folder / "gradients.npz") if is_oracle or expected else None
            job = {
                "workload": name,
                "batch": batch,
                "module": side.module,
                "options": side.options,
                "round_seconds": arguments.round_seconds,
                "start_only": False,
                "gradients_file": gradients_file,
                "fit_file": fit_file if is_ours and isinstance(workload, Classifier) else None,
            }
            row = {"workload": name, "batch": batch, "side": side.label}
            row |= processes.run_worker(job, folder, arguments.timeout)
            if "losses" in row and is_oracle:
                row["is_oracle"], expected = True, (row["losses"], gradients_file)
            elif "losses" in row:
                row |= agreement.compare(row["losses"], gradients_file, *expected)
            if not is_ours:
                peer_rows.append(row)
            elif "milliseconds" in row:
                warm = processes.run_worker({**job, "start_only": True}, folder, arguments.timeout)
                if "start_seconds" in warm:
                    row["warm_start_seconds"] = warm.pop("start_seconds")
                row = warm | row  # its error, if it has one
                if row.get("agrees"):
                    row |= speedups(row, peer_rows)
            yield row


def main():
    arguments = parse_arguments()
    host, rows, groups = report.describe_host(), [], list(matches(arguments))
    processes.preload({side.module for _, peers, ours in groups for side in peers + ours})
    with tempfile.TemporaryDirectory() as scratch:
        fit_file = str(Path(scratch, "fit.npz")) if arguments.fit else None
        if fit_file:
            write_fit_data(arguments.fit, fit_file)
        report.print_start(host)
        for group in groups:
            for name in arguments.workloads:
                for row in measure_workload(name, *group, arguments, fit_file):
                    rows.append(row)
                    report.print_row(row)
                    if arguments.json:
                        figures = {"host": host, "fit_data": arguments.fit, "rows": rows}
                        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    report.print_sides(rows)
    return 1 if any("error" in row or row.get("agrees") is False for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
