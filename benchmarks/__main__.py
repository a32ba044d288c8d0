"""Times gradloom's training step beside its peers', and prints Markdown tables.

Each side runs in a process of its own, with empty caches. A time is the median of five rounds.
In f32 it counts if ten steps from shared weights give eager PyTorch's losses and first gradients
within 1e-4. In bf16 it counts if each first gradient is at most twice as far from the f32 one as
eager PyTorch's is under autocast. A speed-up is the peer's time over ours.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gradloom as gl
from benchmarks import processes, report, summary
from benchmarks.margins import close_calls
from benchmarks.neighbours import base_name, find_workload, neighbour_name
from benchmarks.options import PRECISIONS, list_of, names_from, positive, seed, workload_names
from benchmarks.real_workloads import REAL_MODELS
from benchmarks.waves import Entry, measure_wave
from benchmarks.workloads import WORKLOADS, Classifier, LanguageModel


class Side(NamedTuple):
    label: str
    module: str
    options: dict
    variables: tuple = ()  # (name, value) for its environment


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
        "tinygrad": Side(
            "tinygrad, CUDA", "tinygrad_peer", {}, (("DEV", "CUDA"), ("JITBEAM", "2"))
        ),
    },
}
PEER_NAMES = list(PEERS["cpu"] | PEERS["gpu"])


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--devices", type=list_of(str), default="cpu", help="default: cpu")
    add(
        "--precision",
        type=names_from(PRECISIONS),
        default="f32",
        help="any of f32 (default), bf16, f16 and mixed, against which PyTorch runs in bf16",
    )
    add(
        "--no-hopper",
        action="store_true",
        help="in bf16, measure cuda a second time with GRADLOOM_HOPPER=0, which leaves mma.sync",
    )
    add(
        "--jobs",
        type=positive(int),
        default=1,
        help="start this many sides at once, across workloads. They are still timed one at a time, "
        "but must fit in memory together, and slow each other's start",
    )
    add(
        "--turns",
        type=positive(int),
        default=1,
        help="time the sides that started together in this many turns of five rounds each, so that "
        "a change in the machine's speed meets them all",
    )
    add(
        "--workloads",
        type=workload_names,
        default="mlp,cnn,gpt-10m",
        help=f"some of {','.join(WORKLOADS | REAL_MODELS)}, real for the last nine, or "
        "timm/NAME; default: %(default)s",
    )
    add(
        "--neighbours",
        type=seed,
        metavar="SEED",
        help="also run each workload in odd sizes near its own, drawn from this seed",
    )
    add(
        "--peers",
        type=names_from([*PEER_NAMES, "none"]),
        default=PEER_NAMES,
        help="some of eager,compile,jax (for cpu) and eager,best,tinygrad (for a GPU), or none; "
        "default: all. Any peer brings eager with it",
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
    add("--timeout", type=positive(float), default=600, help="seconds a stage; default: 600")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, as they come")
    return parser.parse_args()


def our_sides(devices, precision, arguments):
    for device in devices:
        side = Side(f"gradloom `{device}`", "ours", {"device": device})
        yield side
        if arguments.no_hopper and precision != "f32" and device.startswith("cuda"):
            label = f"{side.label}, Hopper path off"
            yield side._replace(label=label, variables=(("GRADLOOM_HOPPER", "0"),))


def matches(arguments):
    """For each precision, on the CPU and on GPUs: those two, the peers, and our sides."""
    for precision, (kind, peers) in itertools.product(arguments.precision, PEERS.items()):
        devices = [x for x in arguments.devices if (x in ("cpu", "reference")) == (kind == "cpu")]
        wanted = set() if arguments.peers == ["none"] else {"eager", *arguments.peers}
        if devices:
            chosen = [peer for name, peer in peers.items() if name in wanted]
            yield precision, kind, chosen, list(our_sides(devices, precision, arguments))


def can_run(peer, name, precision):
    workload = find_workload(name)
    if peer.module == "jax_peer":
        return precision == "f32" and isinstance(workload, Classifier | LanguageModel)
    if peer.module == "tinygrad_peer":
        # No neighbours, because its search takes minutes for each new shape.
        return precision == "f32" and isinstance(workload, Classifier) and name in WORKLOADS
    return True


def names_to_run(arguments):
    """Neighbours come last, so that half as many jobs as sides keep large twins apart in memory."""
    names = arguments.workloads
    if arguments.neighbours is not None:
        bases = [base for base in map(base_name, names) if base in WORKLOADS]
        names = names + [neighbour_name(base, arguments.neighbours) for base in bases]
    return list(dict.fromkeys(names))


def write_fit_data(source, file):
    if source == "random":
        generator = np.random.default_rng(0)
        images = generator.random((60_000, 28, 28, 1), np.float32)
        labels = generator.integers(0, 10, len(images), np.int32)
    else:
        (images, labels), _ = gl.data.fashion_mnist()
    np.savez(file, images=images, labels=labels)


def list_entries(arguments, scratch, fit_file):
    """Yields, for each workload, an entry for each peer and then for each of our sides."""
    for match, name in itertools.product(matches(arguments), names_to_run(arguments)):
        (precision, kind, peers, ours), workload = match, find_workload(name)
        if kind == "cpu" and name in REAL_MODELS and not workload.runs_on_cpu:
            continue
        peers = [peer for peer in peers if can_run(peer, name, precision)]
        batch = arguments.batch or (workload.cpu_batch if kind == "cpu" else workload.batch)
        is_classifier = isinstance(workload, Classifier)
        changes = {"skipped": close_calls(workload, batch)} if is_classifier and peers else {}
        can_fit = is_classifier and name in WORKLOADS  # a neighbour has other inputs or classes
        folder, peer_entries = Path(tempfile.mkdtemp(dir=scratch)), []
        for number, side in enumerate([*peers, *ours]):
            is_ours = side in ours
            job = {
                "workload": name,
                "batch": batch,
                "changes": changes,
                "module": side.module,
                "options": {**side.options, "precision": precision},
                "round_seconds": arguments.round_seconds,
                "is_oracle": number == 0 and not is_ours,
                "gradients_file": str(folder / "gradients"),
                "fit_file": fit_file if is_ours and can_fit else None,
            }
            row = {"workload": name, "batch": batch, "precision": precision, "side": side.label}
            row |= {"sizes": workload.sizes(), "kind": kind, "is_ours": is_ours}
            entry = Entry(job, folder / str(number), dict(side.variables), peer_entries, row)
            if not is_ours:
                peer_entries.append(entry)
            yield entry


def write_json(figures, file):
    """By way of another file, so that a run that is killed leaves a whole one."""
    draft = file.with_name(f"{file.name}.part")
    draft.write_text(json.dumps(figures, indent=2) + "\n")
    draft.replace(file)


def main():
    arguments = parse_arguments()
    host = report.describe_host()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        fit_file = str(Path(scratch, "fit.npz")) if arguments.fit else None
        if fit_file:
            write_fit_data(arguments.fit, fit_file)
        entries = list(list_entries(arguments, scratch, fit_file))

        def save():
            if arguments.json:
                rows = [entry.row for entry in entries]
                write_json({"host": host, "fit_data": arguments.fit, "rows": rows}, arguments.json)

        save()  # a path that cannot be written fails before anything is measured
        # Sides that start together give no clean start-up time, so none is prepared for.
        processes.preload({x.job["module"] for x in entries} if arguments.jobs == 1 else ())
        report.print_start(host)
        for first in range(0, len(entries), arguments.jobs):
            wave = entries[first : first + arguments.jobs]
            measure_wave(wave, arguments.timeout, save, arguments.turns)
            for entry in wave:
                report.print_row(entry.row)
    rows = [entry.row for entry in entries]
    report.print_notes(rows)
    report.print_sides(rows)
    summary.print_summary(rows)
    return 1 if any("error" in row or row.get("agrees") is False for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
