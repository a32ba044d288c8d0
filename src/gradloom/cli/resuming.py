"""The checkpoint of `gradloom train`, which lies beside the model until the model is saved."""

import os
from pathlib import Path

from gradloom.cli.flags import TrainFlags, flag_name
from gradloom.cli.output import tell
from gradloom.cli.paths import is_same_file
from gradloom.train.checkpoints import Checkpoint
from gradloom.train.processes import is_first_process

# These leave the weights as they are, except the length, of which `fit` warns.
_FREE_TO_CHANGE = (
    *("data", "out", "resume", "checkpoint_seconds", "device", "epochs", "steps"),
    *("watch", "port", "report", "profile", "tune", "json", "micro_batch"),
)


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")


def _set_aside_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.earlier-checkpoint")


def begin_checkpoint(flags: TrainFlags, precision: str) -> Checkpoint | None:
    if flags.out is None:
        return None
    path = checkpoint_path(flags.out)
    if flags.resume and not path.exists():
        tell(f"There is no {path} to resume from, so this run starts afresh.")
    if not flags.resume and path.exists() and is_first_process():
        # Whoever forgot --resume must not lose a night's work to this run's first checkpoint.
        aside = path.replace(_set_aside_path(flags.out))
        tell(
            f"Warning: An earlier run left {path}. This one starts afresh, and keeps that file as "
            f"{aside} until it is done. To go on with the earlier run, press Ctrl-C, rename the "
            "file back, and add --resume."
        )
    given = flags.given()
    settings = {flag_name(name): given[name] for name in given if name not in _FREE_TO_CHANGE}
    settings["--precision"] = precision
    pace = {} if flags.checkpoint_seconds is None else {"seconds": flags.checkpoint_seconds}
    return Checkpoint(path, resume=flags.resume, settings=settings, **pace)


def end_checkpoint(flags: TrainFlags) -> None:
    """A run's last act. Killed before it, a resumed run finds nothing left to do but save.

    Killed after it, the same command starts afresh and ends with the same weights. That fails
    only if the model has replaced the one it started from, so then the checkpoint stays.
    """
    if flags.out is None:
        return
    _set_aside_path(flags.out).unlink(missing_ok=True)
    starts_from_file = flags.model is not None and os.path.isfile(flags.model)
    if not (starts_from_file and is_same_file(flags.out, str(flags.model))):
        checkpoint_path(flags.out).unlink(missing_ok=True)
