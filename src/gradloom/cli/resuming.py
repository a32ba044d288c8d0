"""The checkpoint of `gradloom train`, which lies beside the model until the model is saved."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradloom.cli.flags import TrainFlags
from gradloom.cli.output import tell
from gradloom.errors import DataError
from gradloom.outputs import Kind, remove, rename
from gradloom.recipes.overrides import flag_name
from gradloom.train.checkpoints.file import read_outline
from gradloom.train.checkpoints.fingerprint import Settings
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.train.distributed.processes import is_first_process

# These leave the run's weights as they are, except the length, of which `fit` warns.
_FREE_TO_CHANGE = (
    *("data", "more_data", "out", "resume", "checkpoint_seconds", "device", "epochs", "steps"),
    *("watch", "port", "report", "profile", "tune", "json", "micro_batch"),
    *("force", "keep_trained", "folds", "refit", "no_refit"),
)
# The checkpoint of a run whose model has been saved gets a receipt, and a later run may replace it.
_FINISHED = Kind(name="finished checkpoint")


class _BestEffortCheckpoint(Checkpoint):
    """A disk may have room for the model, but not for a checkpoint of three times its size."""

    _has_warned = False

    def _on_failure(self, error: DataError) -> None:
        if not self._has_warned:
            self._has_warned = True
            tell(f"Warning: {error} The run goes on, and will try again.")


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")


def resumed_settings(flags: TrainFlags) -> Mapping[str, Any] | None:
    """Those of the checkpoint that --resume will take up, if there is one."""
    outline = read_outline(checkpoint_path(flags.out)) if flags.resume and flags.out else None
    return None if outline is None else dict(outline.get("own_settings", {}))


def begin_checkpoint(
    flags: TrainFlags, precision: str, own: Mapping[str, Any]
) -> Checkpoint | None:
    if flags.out is None:
        return None
    given = flags.given()
    if flags.target is not None and len(flags.target) == 1:  # checkpoints hold one as a string
        given["target"] = flags.sole_target
    settings = {flag_name(name): given[name] for name in given if name not in _FREE_TO_CHANGE}
    settings |= {"--precision": precision, **own}
    pace = {} if flags.checkpoint_seconds is None else {"seconds": flags.checkpoint_seconds}
    path = checkpoint_path(flags.out)
    checkpoint = _BestEffortCheckpoint(path, resume=flags.resume, settings=settings, **pace)
    if is_first_process() and flags.resume:
        _choose_for_resuming(flags.out, checkpoint.settings)
    elif is_first_process():
        _keep_unfinished(flags.out)
    return checkpoint


def end_checkpoint(out: Path, *, stays: bool) -> None:
    """A run's last act. Killed before it, a resumed run finds nothing left to do but save."""
    if stays:
        _FINISHED.leave_receipt(checkpoint_path(out))
    else:
        remove(checkpoint_path(out))


def _keep_unfinished(out: Path) -> None:
    """Whoever forgot --resume must not lose a night's work to this run's first checkpoint."""
    path = checkpoint_path(out)
    if not path.exists():
        return
    if _FINISHED.has_receipt(path):
        remove(path)
        return
    aside = _set_aside(out)
    tell(
        f"Warning: An earlier run left {path}{_progress(aside)}. This one starts afresh, and keeps "
        f"that file as {aside} until you delete it. To go on with the earlier run, press Ctrl-C, "
        "and run its command with --resume."
    )


def _set_aside(out: Path) -> Path:
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (out.with_name(f"{out.name}.earlier-checkpoint{ending}") for ending in endings)
    aside = next(x for x in names if not os.path.lexists(x))
    rename(checkpoint_path(out), aside)
    return aside


def _choose_for_resuming(out: Path, flags: Settings) -> None:
    """Of the checkpoints that this command has left, put the furthest in place."""
    path = checkpoint_path(out)
    pattern = re.compile(re.escape(out.name) + r"\.earlier-checkpoint(-\d+)?")
    earlier = sorted(x for x in out.parent.iterdir() if pattern.fullmatch(x.name))
    outlines = {x: read_outline(x) for x in [path, *earlier]}
    fitting = {x: run for x, run in outlines.items() if run and run["own_settings"] == flags}
    if path in fitting:  # An earlier run on other data is not the one that the user means.
        settings = fitting[path]["settings"]
        fitting = {x: run for x, run in fitting.items() if run["settings"] == settings}
    furthest = max(fitting, key=lambda x: fitting[x]["step"], default=path)
    if furthest != path:
        replaced = f" The checkpoint there is now {_set_aside(out)}." if path.exists() else ""
        rename(furthest, path)
        tell(f"{furthest} is this command's furthest checkpoint, and becomes {path}.{replaced}")
        return
    if not path.exists():
        tell(f"There is no {path} to resume from, so this run starts afresh.")
    for other in earlier:
        tell(f"There is also {other}{_progress(other)}. To resume that, rename it {path.name}.")


def _progress(path: Path) -> str:
    outline = read_outline(path)
    return "" if outline is None else f", at step {outline['step']:,}"
