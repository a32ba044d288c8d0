"""A short run of adapters on a small Llama with packed weights, for the files of an old release.

Run as a script with that release, it writes tests/files/packed-v1.zip.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import gradloom as gl
from gradloom.nn import functional as F

IDS = np.random.default_rng(0).integers(0, 11, (4, 6))


def small_llama(weights):
    """Its rows of 128 have two groups, and its 11 x 6 embedding does not fill whole words."""
    gl.seed(0)
    return gl.lora(gl.models.Llama(11, 8, 1, 1, 6, hidden=128, weights=weights), 2)


class Interrupted(Exception):
    pass


class Interrupt(gl.callbacks.Callback):
    def on_epoch_end(self, run, results):
        if run.epoch == 3:
            raise Interrupted


def train(model, checkpoint=None, callbacks=()):
    optimizer = gl.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=0.05)
    history = gl.fit(
        model,
        (IDS[:, :-1], IDS[:, 1:]),
        loss=F.cross_entropy,
        optimizer=optimizer,
        epochs=5,
        batch_size=2,
        checkpoint=checkpoint and gl.Checkpoint(checkpoint, seconds=0),
        callbacks=list(callbacks),
    )
    return history["loss"]


def write_files(folder):
    answers = {}
    for weights in "bf16", "f16", "int8":
        losses = train(model := small_llama(weights))
        gl.save(model, folder / f"{weights}.model")
        answers[weights] = {"logits": model(IDS[:1]).tolist(), "losses": losses}
        try:
            train(small_llama(weights), folder / f"{weights}.checkpoint", [Interrupt()])
        except Interrupted:
            continue
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        write_files(Path(folder))
        for path in sorted(Path(folder).iterdir()):
            archive.write(path, path.name)
