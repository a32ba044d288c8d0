"""Takes several sides through their stages together, so that only the timing is done in turns."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import agreement
from benchmarks.processes import Worker


@dataclass
class Entry:
    """One side on one workload, in one precision."""

    job: dict  # what its worker is told
    folder: Path  # for its caches
    variables: dict  # of its environment
    peers: list  # the entries that it is compared with. Eager PyTorch's is the first
    row: dict  # its figures so far

    @property
    def is_ours(self):
        return self.job["module"] == "ours"

    @property
    def has_oracle(self):
        return bool(self.peers) and "true_losses" in self.peers[0].row

    def start(self, timeout):
        return Worker(self.job, self.folder, self.variables, timeout)


def measure_wave(entries, timeout, save=lambda: None, turns=1):
    """Fills in the rows, and calls `save` whenever they have grown.

    An entry's peers come before it, in this wave or an earlier one.
    """

    def together(stage, running):
        for _, worker in running:
            worker.ask(stage)
        for entry, worker in running:
            entry.row |= worker.answer()
            entry.row = worker.failure | entry.row  # the first failure is the one to report
            _conclude(entry)
            save()

    for entry in entries:
        entry.row["started_with"] = len(entries) - 1
    with _started(entries, timeout) as running:
        together("start", running)
        together("warm_up", running)
        # From here on, a worker that has not been asked for anything sleeps.
        for entry, worker in running * turns:
            together("time", [(entry, worker)])
            if len(entries) > 1 and "milliseconds" in entry.row:
                note = "{workload}, {precision}, {side}: {milliseconds:.4g} ms, not yet checked"
                print(note.format(**entry.row), file=sys.stderr, flush=True)
        together("check", [(entry, worker) for entry, worker in running if entry.peers])
        # One at a time, because a step in a higher precision takes the most memory of all.
        for entry, worker in running:
            if entry.job["is_oracle"]:
                together("write_truth", [(entry, worker)])
        together("compare", [(entry, worker) for entry, worker in running if entry.has_oracle])
        for entry, worker in running:
            if entry.job["fit_file"]:
                together("fit", [(entry, worker)])
    # The time to the first step again, with the caches that the first process has filled.
    timed = [entry for entry in entries if entry.is_ours and "milliseconds" in entry.row]
    with _started(timed, timeout) as running:
        together("start_warm", running)
    save()


@contextmanager
def _started(entries, timeout):
    """Each entry with its worker. They all end at once, because PyTorch takes a second to."""
    with ExitStack() as stack:
        running = [(entry, stack.enter_context(entry.start(timeout))) for entry in entries]
        yield running
        for _, worker in running:
            worker.dismiss()
    for entry, worker in running:
        entry.row = worker.failure | entry.row


def _conclude(entry):
    row = entry.row
    if "gradient_errors" not in row or "gradient_errors" not in entry.peers[0].row:
        return
    eager, *others = peers = [peer.row for peer in entry.peers]
    row |= agreement.judge(row, eager)
    if not entry.is_ours:
        return
    if row["precision"] != "f32":
        row["against_peers"] = {
            peer["side"]: agreement.worst_ratio(row, peer)
            for peer in peers
            if "gradient_errors" in peer
        }
    if row["agrees"]:
        row["speedups"] = speedups = {
            peer["side"]: peer["milliseconds"] / row["milliseconds"]
            for peer in peers
            if "milliseconds" in peer
        }
        row["speedup_over_eager"] = speedups[eager["side"]]
        # A peer that failed might have been the fastest.
        if all("milliseconds" in peer for peer in others):
            row["speedup_over_fastest"] = min(speedups.values())
