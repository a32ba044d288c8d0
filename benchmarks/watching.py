"""Prints what the live page costs a training run, with a tab open and with none.

The same run is made unwatched, with no tab and with a tab, in turns, and each one's best time
counts. The tab is another process that reads the page's events. "In Watch" is the share of the run
spent in the callback and in turning its posts into JSON, which varies far less than the ratio of
speeds. The look at the finished model comes after the last step, and is given apart.
"""

import argparse
import math
import subprocess
import sys
import time

import gradloom as gl
from benchmarks.options import names_from, positive
from benchmarks.ours import make_model, make_optimizer
from benchmarks.workloads import WORKLOADS, Classifier
from gradloom.nn import functional as F
from gradloom.watch import Watch

# With the steps of an epoch. A small table's epochs are so short that they strain a callback most.
RUNS = {
    "table": (Classifier((16,), (), (64, 3), seed=0, cpu_batch=32), 10),
    "mlp": (WORKLOADS["mlp"], 200),
    "cnn": (WORKLOADS["cnn"], 50),
}
MODES = ("unwatched", "no tab", "open tab")
TAB = """import sys, urllib.request
events = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1])
for line in events: print(flush=True)"""


class TimedWatch(Watch):
    seconds_inside = seconds_at_end = 0.0

    def __init__(self):
        super().__init__(open_browser=False)
        self.on_steps, self.on_epoch_end = self.timed(self.on_steps), self.timed(self.on_epoch_end)
        self._board.as_json = self.timed(self._board.as_json, clock=time.thread_time)

    def timed(self, function, clock=time.perf_counter):
        def call(*arguments, **keywords):
            began = clock()
            result = function(*arguments, **keywords)
            self.seconds_inside += clock() - began
            return result

        return call

    def on_end(self, run):
        began = time.perf_counter()
        super().on_end(run)
        self.seconds_at_end = time.perf_counter() - began


def timed_run(name, steps, mode):
    """The seconds of training, those of them inside the callback, and those after it."""
    workload, epoch_length = RUNS[name]
    gl.seed(0)
    model, data = make_model(workload), workload.data(epoch_length * workload.cpu_batch)
    watch = None if mode == "unwatched" else TimedWatch()
    tab = None
    if mode == "open tab":
        command = [sys.executable, "-c", TAB, f"{watch.url}events"]
        tab = subprocess.Popen(command, stdout=subprocess.PIPE)
        tab.stdout.readline()
    began = time.perf_counter()
    gl.fit(
        model,
        data,
        loss=F.cross_entropy,
        optimizer=make_optimizer(model),
        steps=steps,
        batch_size=workload.cpu_batch,
        callbacks=[watch] if watch else [],
        progress=False,
    )
    seconds = time.perf_counter() - began
    if watch is None:
        return seconds, 0, 0
    watch.close()
    if tab is not None:
        tab.communicate()
    return seconds - watch.seconds_at_end, watch.seconds_inside, watch.seconds_at_end


def steps_in(name, seconds):
    timed_run(name, 5, "unwatched")  # fills the kernel cache
    steps = 5
    while (taken := timed_run(name, steps, "unwatched")[0]) < 1:
        steps *= 3
    again = timed_run(name, 2 * steps, "unwatched")[0]  # the difference leaves out the start
    return math.ceil(steps * seconds / max(again - taken, taken / 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=names_from(RUNS), default=list(RUNS))
    parser.add_argument("--seconds", type=positive(float), default=20, help="of one run, roughly")
    parser.add_argument("--turns", type=positive(int), default=3)
    options = parser.parse_args()
    print("| Run | Page | Seconds | Speed against unwatched | In Watch | Seconds after the end |")
    print("|---|---|---|---|---|---|")
    for name in options.runs:
        steps = steps_in(name, options.seconds)
        turns = [[timed_run(name, steps, mode) for mode in MODES] for _ in range(options.turns)]
        best = [min(times) for times in zip(*turns, strict=True)]
        for mode, (seconds, inside, after) in zip(MODES, best, strict=True):
            figures = f"{seconds:.2f} | {best[0][0] / seconds:.3f} | {inside / seconds:.2%}"
            print(f"| {name} | {mode} | {figures} | {after:.2f} |", flush=True)


if __name__ == "__main__":
    main()
