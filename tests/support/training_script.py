"""A user's training script, for the tests that kill it or start several of it.

Its argument is a JSON list with the options of each run. Every process writes what it ends with
to OUT.RANK.json.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from small_runs import problem, weights

import gradloom as gl
from gradloom import nn, optim, settings
from gradloom.backends.cpu.device import CpuDevice
from gradloom.callbacks import Callback, EarlyStopping
from gradloom.data.examples import TokenWindows
from gradloom.nn import functional as F
from gradloom.train import epochs
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.train.distributed import replicas

RANK = settings.launch().rank


class Script(Callback):
    """Does what the options say, at their step."""

    def __init__(self, options):
        self.options, self.first_step = options, None

    def on_start(self, run):
        self.first_step = run.step

    def on_steps(self, run, steps):
        if self.options.get("reports"):
            print(run.step, flush=True)
        if run.step == self.options.get("at") and self.options.get("rank", 0) == RANK:
            getattr(self, self.options["does"])(run)

    def on_end(self, run):
        if self.options.get("reports"):
            time.sleep(600)  # so that the kill cannot come too late

    def stop(self, run):
        run.stop()

    def fail(self, run):
        raise KeyError("a bug of the user's")

    def die(self, run):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_in_a_save(self, run):
        while not os.path.exists(self.options["checkpoint"]):  # one for it to endanger
            time.sleep(0.01)

        def fsync(descriptor):
            if not os.path.isdir(descriptor):
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                self.die(run)

        os.fsync = fsync

    def terminate(self, run):
        os.kill(os.getpid(), signal.SIGTERM)

    def drift(self, run):
        run.model[0].weight += 1


def spiking_loss(output, y):
    """The gradient of a row of class 2 overflows in f16, and the loss stays as it is."""
    spikes = (output - output.detach()) * (y == 2)[:, None] * 1e20
    return F.cross_entropy(output, y) + spikes.mean()


def train(options):
    gl.seed(options.get("seed", 0) + RANK * options.get("seeds_differ", 0))
    data = x, y = problem(options.get("rows", 50), RANK * options.get("data_differs", 0))
    norm = [nn.BatchNorm1d(8)] if options.get("batch_norm") else []
    model = nn.Sequential(nn.Linear(4, 8), *norm, nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))
    if options.get("f16"):
        y[:] = y == 0
        y[options["f16"]] = 2
    if options.get("text"):
        model = gl.models.GPT(3, 4, layers=1, heads=2, width=8, dropout=0.3)
        data = TokenWindows(y.astype(np.int32), 4)
    if options.get("batches"):
        data = [(x[start : start + 16], y[start : start + 16]) for start in range(0, len(x), 16)]
    if options.get("mapped"):
        np.save(f"{options['out']}.{RANK}.npy", x)
        data = np.load(f"{options['out']}.{RANK}.npy", mmap_mode="r"), y
    if options.get("frozen"):
        model[0].bias.requires_grad = False
        model.unused = nn.Parameter([1.0])
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    script = Script(options)
    history = gl.fit(
        model,
        data,
        loss=spiking_loss if options.get("f16") else F.cross_entropy,
        optimizer=optimizer,
        batch_size=16,
        steps=options.get("steps", 10),
        validation=data if options.get("validates") else None,
        metrics=options.get("metrics"),
        callbacks=[script, EarlyStopping(patience=1000)] if options.get("best") else [script],
        checkpoint=options.get("checkpoint") and Checkpoint(options["checkpoint"], seconds=0),
        precision="f16" if options.get("f16") else "f32",
        progress=options.get("progress", False),
    )
    return {
        "first_step": script.first_step,
        "history": history,
        "losses": history.steps["loss"].tolist(),
        "weights": weights(model).tolist(),
        "buffers": [buffer.tolist() for buffer in model.buffers()],
        "updates": optimizer.state_dict()["steps"],
        "loss_scale": optimizer.state_dict()["loss_scale"],
        "device": gl.backends.choice.current_device().info.name,
        "has_mpi": "mpi4py" in sys.modules,
    }


def command(*runs):
    return [sys.executable, __file__, json.dumps(runs, default=str)]


def result(out, rank=0):
    return json.loads(Path(f"{out}.{rank}.json").read_text())


if __name__ == "__main__":
    epochs._SECONDS_BETWEEN_READS = 0  # callbacks see every step
    replicas._BUCKET_SIZE, replicas._STEPS_BETWEEN_ALIGNMENTS = 30, 6
    CpuDevice.precisions = ("f16", "f32")
    for options in json.loads(sys.argv[1]):
        if options.get("exits") == RANK:
            sys.exit()
        if RANK in options.get("crashes", ()):
            raise FileNotFoundError("data.csv")
        try:
            outcome = train(options)
        except gl.GradloomError as error:
            if not options.get("catches"):
                raise
            outcome = {"error": str(error)}
        Path(f"{options['out']}.{RANK}.json").write_text(json.dumps(outcome))
