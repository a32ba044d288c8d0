"""`gradloom train`."""

import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradloom import settings
from gradloom.backends.profiling import profile
from gradloom.cli.flags import TrainFlags
from gradloom.cli.kinds import kind_of
from gradloom.cli.kinds.kind import Job
from gradloom.cli.options import start_device, training_precision
from gradloom.cli.output import print_results, tell, tell_start
from gradloom.cli.paths import require_no_data_lost, require_writable
from gradloom.cli.resuming import begin_checkpoint, checkpoint_path, end_checkpoint
from gradloom.cli.saved import before_softmax
from gradloom.data.tables.reading import is_table_path
from gradloom.errors import GradloomError, UsageError
from gradloom.formats.model_file import save
from gradloom.tensors import randomness
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.fitting import evaluate, fit
from gradloom.train.processes import is_first_process
from gradloom.train.run import Callback


def train(flags: TrainFlags) -> None:
    """Train a model on a table, pictures, text or arrays."""
    began = time.perf_counter()
    kind = kind_of(flags)
    if is_first_process():
        _require_writable_outputs(flags)
    watchers = _watchers(flags)
    device = start_device(flags.device)
    if flags.tune:
        settings.start_tuning()
    randomness.seed(flags.seed)
    job = kind.job(flags, device.kind)
    job.model.preprocessing = job.dataset.preprocessing

    tell(job.dataset.description)
    tell_start(job.name, job.model, flags.data, device)
    precision = training_precision(flags.precision, device, suits_bf16=job.suits_bf16)
    if flags.out is None:
        tell("The model will not be saved. To keep it, add --out MODEL.")
    try:
        results = _fit(job, flags, precision, watchers)
    except (KeyboardInterrupt, SystemExit):
        if flags.out is not None and checkpoint_path(flags.out).exists():
            tell("To go on from there, run the same command with --resume.")
        raise
    if not is_first_process():
        return
    if not math.isfinite(results["val_loss"]):  # the last step may be the one that diverged
        raise GradloomError(
            f"The validation loss is {results['val_loss']}, so the model is not saved. Check the "
            "data for NaN, or start again with a lower --lr."
        )
    if flags.out is not None:
        save(job.model, flags.out)
        tell(f"Saved the model to {flags.out}.")
    seconds = time.perf_counter() - began
    print_results({"device": device.name, **results, "seconds": seconds}, as_json=flags.json)
    tell(job.baseline.verdict(job.metric, results[f"val_{job.metric}"]))
    end_checkpoint(flags)


def _require_writable_outputs(flags: TrainFlags) -> None:
    inputs: list[str | Path] = [flags.data]
    if flags.target is not None and os.path.isfile(flags.target):
        inputs.append(flags.target)
    if flags.out is not None:  # it may be --model, which is then trained in place
        if flags.out.suffix.lower() == ".onnx":
            raise UsageError(
                f"--out writes a model file of gradloom's, which {flags.out} would misname. End it "
                f"with .safetensors, and then run: gradloom convert MODEL {flags.out}"
            )
        require_writable(flags.out, "--out", *inputs)
        require_no_data_lost(flags.out, "--out")
        if is_table_path(flags.out):
            raise UsageError(
                f"--out writes a model file, which {flags.out} would misname. End it with "
                f".safetensors, and then run: gradloom predict MODEL DATA --out {flags.out}"
            )
        checkpoint = checkpoint_path(flags.out)
        require_writable(checkpoint, "the checkpoint", *inputs, flags.model)
        inputs += [flags.out, checkpoint]
    if flags.report is not None:
        require_writable(flags.report, "--report", *inputs, flags.model)


def _watchers(flags: TrainFlags) -> list[Callback]:
    """Made early, since a port may be taken."""
    if not (flags.watch or flags.report) or not is_first_process():
        return []
    from gradloom.watch import Watch  # late: it brings a web server

    title = Path(flags.data).name or flags.data
    return [Watch(title=title, live=flags.watch, report=flags.report, port=flags.port or 0)]


def _fit(
    job: Job, flags: TrainFlags, precision: str, watchers: Sequence[Callback]
) -> dict[str, float]:
    """Train, and return what was measured of the weights that the model ends with."""
    model, validation = before_softmax(job.model), job.dataset.validation
    shared: dict[str, Any] = {
        "loss": job.loss,
        "metrics": [job.metric],
        "batch_size": job.batch_size,
        "precision": precision,
    }
    callbacks = [*job.callbacks, *watchers]
    run = functools.partial(
        fit,
        model,
        job.dataset.train,
        optimizer=job.optimizer,
        steps=job.steps,
        callbacks=callbacks,
        checkpoint=begin_checkpoint(flags, precision),
        **shared,
    )
    if flags.profile:
        with profile() as report:
            # If nothing needs validation, it waits, so that the table is of training alone.
            history = run(validation=validation if callbacks else None)
        tell(f"\n{report}\n")
    else:
        history = run(validation=validation)

    epoch = len(history["loss"])
    for callback in job.callbacks:
        if isinstance(callback, EarlyStopping) and callback.best_epoch is not None:
            tell(f"Keeping the weights of epoch {callback.best_epoch}, the best of {epoch}.")
            epoch = callback.best_epoch
    results = {name: values[epoch - 1] for name, values in history.items()}
    if "val_loss" not in results:
        results |= {f"val_{x}": score for x, score in evaluate(model, validation, **shared).items()}
    return {name: results[name] for name in ("loss", "val_loss", f"val_{job.metric}")}
