"""Takes several sides through their stages together, so that only the timing is done in turns."""

import sys
from contextlib import ExitStack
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


def measure_wave(entries, timeout):
    """Fills in the rows. An entry's peers come before it, in this wave or an earlier one."""
    with ExitStack() as stack:
        running = [(entry, stack.enter_context(entry.start(timeout))) for entry in entries]
        _together("start", running)
        # From here on, a worker that has not been asked for anything sleeps.
        for entry, worker in running:
            _together("time", [(entry, worker)])
            if len(entries) > 1 and "milliseconds" in entry.row:
                note = "{workload}, {precision}, {side}: {milliseconds:.4g} ms, not yet checked"
                print(note.format(**entry.row), file=sys.stderr, flush=True)
        _together("check", [(entry, worker) for entry, worker in running if entry.peers])
        _together("compare", [(entry, worker) for entry, worker in running if entry.has_oracle])
        for entry, worker in running:
            if entry.job["fit_file"]:
                _together("fit", [(entry, worker)])
    for entry, worker in running:
        entry.row |= worker.failure
    _start_again([x for x in entries if x.is_ours and "milliseconds" in x.row], timeout)
    for entry in entries:
        entry.row["started_with"] = len(entries) - 1
        _conclude(entry)


def _together(stage, running):
    for _, worker in running:
        worker.ask(stage)
    for entry, worker in running:
        entry.row |= worker.answer()


def _start_again(entries, timeout):
    """The time to the first step, with the caches that the first process has filled."""
    with ExitStack() as stack:
        running = [(entry, stack.enter_context(entry.start(timeout))) for entry in entries]
        _together("start_warm", running)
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
    if row["precision"] == "bf16":
        row["against_peers"] = {
            peer["side"]: agreement.worst_ratio(row, peer)
            for peer in peers
            if "gradient_errors" in peer
        }
    if row["agrees"]:
        row["speedup_over_eager"] = eager["milliseconds"] / row["milliseconds"]
        # A peer that failed might have been the fastest.
        if all("milliseconds" in peer for peer in others):
            fastest = min(peer["milliseconds"] for peer in peers)
            row["speedup_over_fastest"] = fastest / row["milliseconds"]
