"""`gradloom train`."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from gradloom import settings
from gradloom.backends.profiling import profile
from gradloom.cli.flags import TrainFlags
from gradloom.cli.kinds import kind_of
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.options import Precision, start_device
from gradloom.cli.output import print_results, tell, tell_held_text, tell_start
from gradloom.cli.paths import claim_output, is_same_file
from gradloom.cli.resuming import begin_checkpoint, checkpoint_path, end_checkpoint
from gradloom.data.tables.reading import is_table_path
from gradloom.data.text.documents import as_paths, name_of
from gradloom.errors import DataError, GradloomError, UsageError
from gradloom.formats.model_file import MODEL_FILE, save
from gradloom.recipes.job import Job, Outcome
from gradloom.recipes.precision import resumed_precision, training_precision
from gradloom.tensors.ops import randomness
from gradloom.train.checkpoints.file import CHECKPOINT
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.run import Callback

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
    flags = _with_resumed_precision(flags)
    job = kind.job(flags)

    tell(*job.remarks, job.dataset.description)
    tell_start(job.name, job.model, name_of(as_paths(flags.paths)), device)
    precision = training_precision(flags.overrides.precision, suits_16_bits=job.suits_16_bits)
    tell(*precision.remarks)
    if flags.out is None:
        tell("The model will not be saved. To keep it, add --out MODEL.")
    if not job.starts_trained:
        flags.refuse(["keep_trained"], "is for a trained model, which --model would name")
    is_in_place = _is_in_place(flags)
    try:
        outcome = _run(job, flags, precision.name, watchers)
        results, conclusion = job.scores(outcome), job.conclude(outcome)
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
    keeps_start = outcome.rejected is not None
    if keeps_start and is_in_place and conclusion.refitted is None:
        tell(f"{flags.out} stays as it was.")
    elif flags.out is not None:
        _save(job, flags.out)
    seconds = time.perf_counter() - began
    scores, ends = {**results, **conclusion.other_scores}, {}
    if flags.json and conclusion.interval is not None:  # people read it among the notes
        low, high = conclusion.interval
        ends = {f"val_{job.metric}_low": low, f"val_{job.metric}_high": high}
    print_results({"device": device.name, **scores, **ends, "seconds": seconds}, as_json=flags.json)
    verdict = conclusion.verdict or job.baseline.verdict(job.metric, results[f"val_{job.metric}"])
    # The warnings were printed before the run too, but have scrolled away by now.
    warnings = [note for note in job.notes if note.startswith("Warning")]
    tell(*warnings, *conclusion.notes, verdict)
    for watcher in watchers:
        watcher.conclude(
            [*job.notes, *conclusion.notes, verdict], scores | {"baseline": job.baseline.score}
        )
    if flags.out is not None:
        # After a run in place, the checkpoint keeps --resume from training the model twice.
        # After one that the starting weights won, it is the only copy of the trained ones.
        end_checkpoint(flags.out, stays=is_in_place or keeps_start)


def _with_resumed_precision(flags: TrainFlags) -> TrainFlags:
    if flags.precision is not None or not flags.resume or flags.out is None:
        return flags
    stored = resumed_precision(checkpoint_path(flags.out))
    return dataclasses.replace(flags, precision=next((x for x in Precision if x == stored), None))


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
    inputs: list[str | Path] = [*flags.paths]
    inputs += filter(os.path.isfile, flags.target or ())
    if flags.validation_data is not None:
        inputs.append(flags.validation_data)
    if flags.out is not None:  # it may be --model, which is then trained in place
        if flags.out.suffix.lower() in (".onnx", ".gguf"):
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


def _run(job: Job, flags: TrainFlags, precision: str, watchers: Sequence[Callback]) -> Outcome:
    run = functools.partial(
        job.run,
        precision,
        keep_trained=flags.keep_trained,
        callbacks=watchers,
        checkpoint=begin_checkpoint(flags, precision, job.settings),
    )
    if flags.profile:
        # If nothing needs validation, it waits, so that the table is of training alone.
        needs_validation = watchers or job.needs_validation(keep_trained=flags.keep_trained)
        with profile() as report:
            outcome = run() if needs_validation else run(validation=None)
        tell(f"\n{report}\n")
    else:
        outcome = run()

    if outcome.rejected is not None:
        tell(
            f"{job.rejection(outcome, str(flags.model))} Try a lower --lr. To have the trained "
            "weights all the same, run the same command with "
            f"{'--resume ' if flags.out else ''}--keep-trained."
        )
    elif outcome.kept is not None:
        epochs = len(outcome.history["loss"])
        tell(f"Keeping the weights of epoch {outcome.kept_epoch}, the best of {epochs}.")
    return outcome
