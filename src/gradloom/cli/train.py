"""`gradloom train`."""

import functools
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradloom import settings
from gradloom.backends.profiling import profile
from gradloom.cli.flags import TrainFlags
from gradloom.cli.kinds import kind_of
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.options import start_device, training_precision
from gradloom.cli.output import print_results, tell, tell_held_text, tell_start
from gradloom.cli.paths import claim_output, is_same_file
from gradloom.cli.resuming import begin_checkpoint, checkpoint_path, end_checkpoint
from gradloom.cli.saved import before_softmax
from gradloom.data.tables.reading import is_table_path
from gradloom.errors import DataError, GradloomError, UsageError
from gradloom.formats.huggingface.sources import is_hub_name
from gradloom.formats.model_file import MODEL_FILE, save
from gradloom.recipes.table.conclusion import Conclusion
from gradloom.tensors.ops import randomness
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.checkpoints.file import CHECKPOINT
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.fitting import evaluate, fit
from gradloom.train.run import Callback
from gradloom.train.starting_weights import KeepStartIfBest

if TYPE_CHECKING:
    from gradloom.watch import Watch


def train(flags: TrainFlags) -> None:
    """Train a model on a table, pictures, text or arrays."""
    kind = kind_of(flags)
    with ExitStack() as claims:
        if is_first_process():
            _claim_outputs(flags, claims)
        _train(flags, kind)


def _train(flags: TrainFlags, kind: Kind) -> None:
    began = time.perf_counter()
    watchers = _watchers(flags)
    device = start_device(flags.device)
    if flags.tune:
        settings.start_tuning()
    randomness.seed(flags.seed)
    job = kind.job(flags, device.kind)
    job.model.preprocessing = job.dataset.preprocessing

    tell(job.dataset.description)
    tell_start(job.name, job.model, flags.data, device)
    precision = training_precision(flags.precision, suits_bf16=job.suits_bf16)
    if flags.out is None:
        tell("The model will not be saved. To keep it, add --out MODEL.")
    contest, is_in_place = _contest(job, flags), _is_in_place(flags)
    try:
        results, kept_epoch = _fit(job, flags, precision, watchers, contest)
        conclusion = (
            job.conclude(kept_epoch, precision) if job.conclude else Conclusion([], {}, None)
        )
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
    keeps_start = contest is not None and contest.has_won
    if conclusion.refitted is not None:
        job.model.preprocessing = conclusion.refitted
    if keeps_start and is_in_place and conclusion.refitted is None:
        tell(f"{flags.out} stays as it was.")
    elif flags.out is not None:
        _save(job, flags.out)
    seconds = time.perf_counter() - began
    scores = results | conclusion.other_scores
    print_results({"device": device.name, **scores, "seconds": seconds}, as_json=flags.json)
    verdict = job.baseline.verdict(job.metric, results[f"val_{job.metric}"])
    # The warnings were printed before the run too, but have scrolled away by now.
    warnings = [note for note in job.notes if note.startswith("Warning")]
    tell("\n".join([*warnings, *conclusion.notes, verdict]))
    for watcher in watchers:
        watcher.conclude(
            [*job.notes, *conclusion.notes, verdict], results | {"baseline": job.baseline.score}
        )
    if flags.out is not None:
        # After a run in place, the checkpoint keeps --resume from training the model twice.
        # After one that the starting weights won, it is the only copy of the trained ones.
        end_checkpoint(flags.out, stays=is_in_place or keeps_start)


def _is_in_place(flags: TrainFlags) -> bool:
    """Whether the model will replace the file that it started from."""
    starts_from_file = flags.model is not None and os.path.isfile(flags.model)
    return starts_from_file and flags.out is not None and is_same_file(flags.out, str(flags.model))


def _save(job: Job, out: Path) -> None:
    try:
        save(job.model, out)
    except (DataError, UsageError) as error:
        if not checkpoint_path(out).exists():
            raise
        raise type(error)(
            f"{error} The run is kept in {checkpoint_path(out)}: once that is mended, run the "
            "same command with --resume."
        ) from None
    tell(f"Saved the model to {out}.")
    tell_held_text(job.model)


def _claim_outputs(flags: TrainFlags, claims: ExitStack) -> None:
    inputs: list[str | Path] = [flags.data]
    if flags.target is not None and os.path.isfile(flags.target):
        inputs.append(flags.target)
    if flags.validation_data is not None:
        inputs.append(flags.validation_data)
    if flags.out is not None:  # it may be --model, which is then trained in place
        if flags.out.suffix.lower() == ".onnx":
            raise UsageError(
                f"--out writes a model file of gradloom's, which {flags.out} would misname. End it "
                f"with .safetensors, and then run: gradloom convert MODEL {flags.out}"
            )
        claims.enter_context(
            claim_output(flags.out, MODEL_FILE, "--out", *inputs, force=flags.force)
        )
        if is_table_path(flags.out):
            raise UsageError(
                f"--out writes a model file, which {flags.out} would misname. End it with "
                f".safetensors, and then run: gradloom predict MODEL DATA --out {flags.out}"
            )
        checkpoint = checkpoint_path(flags.out)
        claims.enter_context(
            claim_output(
                checkpoint, CHECKPOINT, "the checkpoint", *inputs, flags.model, force=flags.force
            )
        )
        inputs += [flags.out, checkpoint]
    if flags.report is not None:
        from gradloom.watch.report_file import REPORT  # late: its package brings a web server

        claims.enter_context(
            claim_output(flags.report, REPORT, "--report", *inputs, flags.model, force=flags.force)
        )


def _watchers(flags: TrainFlags) -> "list[Watch]":
    """Made early, since a port may be taken."""
    if not (flags.watch or flags.report) or not is_first_process():
        return []
    from gradloom.watch import Watch  # late: it brings a web server

    title = Path(flags.data).name or flags.data
    return [Watch(title=title, live=flags.watch, report=flags.report, port=flags.port or 0)]


def _contest(job: Job, flags: TrainFlags) -> KeepStartIfBest | None:
    """The weights of a trained --model compete with those that the run makes of them."""
    if flags.model is None or not (os.path.exists(flags.model) or is_hub_name(flags.model)):
        flags.refuse(["keep_trained"], "is for a trained model, which --model would name")
        return None
    monitors = (x.monitor for x in job.callbacks if isinstance(x, EarlyStopping) and x.monitor)
    return None if flags.keep_trained else KeepStartIfBest(job.metric, next(monitors, "val_loss"))


def _tell_start_won(contest: KeepStartIfBest, job: Job, flags: TrainFlags) -> None:
    start, trained = (
        ", ".join(f"{name} {scores[name]:.4g}" for name in ("val_loss", f"val_{job.metric}"))
        for scores in (contest.start, contest.trained)
    )
    tell(
        f"Warning: Keeping the weights of {flags.model} ({start}), since training made them worse "
        f"({trained}). Try a lower --lr. To have the trained weights all the same, run the same "
        f"command with {'--resume ' if flags.out else ''}--keep-trained."
    )


def _fit(
    job: Job,
    flags: TrainFlags,
    precision: str,
    watchers: Sequence[Callback],
    contest: KeepStartIfBest | None,
) -> tuple[dict[str, float], int]:
    """Train. Returns what was measured of the weights that the model ends with, and their epoch."""
    model, validation = before_softmax(job.model), job.dataset.validation
    shared: dict[str, Any] = {
        "loss": job.loss,
        "metrics": [job.metric],
        "batch_size": job.batch_size,
        "precision": precision,
    }
    callbacks = [*job.callbacks, *([contest] if contest else []), *watchers]
    run = functools.partial(
        fit,
        model,
        job.dataset.train,
        optimizer=job.optimizer,
        steps=job.steps,
        callbacks=callbacks,
        checkpoint=begin_checkpoint(flags, precision, job.settings),
        **shared,
    )
    if flags.profile:
        with profile() as report:
            # If nothing needs validation, it waits, so that the table is of training alone.
            history = run(validation=validation if callbacks else None)
        tell(f"\n{report}\n")
    else:
        history = run(validation=validation)

    if contest is not None and contest.has_won:
        _tell_start_won(contest, job, flags)
        return dict(contest.start), 0
    epoch = len(history["loss"])
    for callback in job.callbacks:
        if isinstance(callback, EarlyStopping) and callback.best_epoch is not None:
            tell(f"Keeping the weights of epoch {callback.best_epoch}, the best of {epoch}.")
            epoch = callback.best_epoch
    results = {name: values[epoch - 1] for name, values in history.items()}
    if "val_loss" not in results:
        results |= {f"val_{x}": score for x, score in evaluate(model, validation, **shared).items()}
    return {name: results[name] for name in ("loss", "val_loss", f"val_{job.metric}")}, epoch
