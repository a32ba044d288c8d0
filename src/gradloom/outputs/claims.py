"""Claims an output's path for one run, and writes it there."""

import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradloom.errors import DataError, UsageError, printable
from gradloom.outputs import atomic, locks
from gradloom.outputs.kinds import FolderKind, Kind

# A run is refused at once. The pause only outlasts a process that is clearing litter away.
_SECONDS_FOR_A_RUN = 0.2
# A single write waits its turn, since the processes of one script may all save the same model.
_SECONDS_FOR_A_WRITE = 5.0


@dataclass
class Claim:
    """This process's hold on one path. Claims within a claim, in any thread, share it."""

    target: Path  # With links resolved, so that an output is written through a link.
    lock: Path
    force: bool
    holders: int = 0
    endings: ExitStack = field(default_factory=ExitStack)
    # The state of a file that was found replaceable, which spares reading it a second time.
    approved: tuple[int, int, int] | None = None

    @contextmanager
    def scratch(self, label: str) -> Iterator[Path]:
        """A temporary folder near the target, which the next claim removes if this one cannot.

        An OSError inside the block becomes a message about `label`.
        """
        with _explained(label), locks.scratch_folder(self.lock) as folder:
            yield folder


_claims: dict[Path, Claim] = {}
_claims_in_use = threading.RLock()


@contextmanager
def claiming(path: Path, kind: Kind, *, force: bool = False, role: str = "") -> Iterator[Claim]:
    """Find out now what `writing` would find after hours of work, and keep other runs away.

    `force` also holds for `writing` inside the block. `role` is what messages call the path.
    """
    label = _label(path, role)
    with _holding(path, kind, force, label, _SECONDS_FOR_A_RUN) as claim:
        with claim.scratch(label) as scratch:
            (scratch / claim.target.name).write_bytes(b"\0")  # The name itself may be too long.
        yield claim


@contextmanager
def writing(path: Path, kind: Kind, *, force: bool = False, role: str = "") -> Iterator[Path]:
    """A temporary file or folder to fill, which takes the place of `path` if the block ends well.

    Unless `force` is given, only an unchanged earlier output of this `kind` is replaced.
    """
    label = _label(path, role)
    with (
        _holding(path, kind, force, label, _SECONDS_FOR_A_WRITE) as claim,
        claim.scratch(label) as scratch,
    ):
        new, target = scratch / "new", claim.target
        if isinstance(kind, FolderKind):
            new.mkdir()
        else:
            (scratch / "mode").touch()
        yield new
        if not (force or claim.force):
            _require_replaceable(claim, kind, new, label)
        # Receipts come first, or a kill just after the rename would leave an output without one.
        if kind.resembles is not None:
            for file in new.iterdir() if new.is_dir() else [new]:
                kind.leave_receipt(file)
        if isinstance(kind, FolderKind):
            atomic.install_folder(new, target, _members(target, kind), kind.index)
        else:
            # A library may create its file as private. An output has the mode that umask gives.
            shutil.copymode(scratch / "mode", new)
            atomic.install_file(new, target)


@contextmanager
def _holding(path: Path, kind: Kind, force: bool, label: str, seconds: float) -> Iterator[Claim]:
    target = Path(os.path.realpath(path))
    if isinstance(kind, FolderKind):
        if os.path.exists(target) and not os.path.isdir(target):
            raise UsageError(f"A {kind.name} is a folder, but {label} is a file. Name a folder.")
    elif os.path.exists(target) and not os.path.isfile(target):
        raise DataError(f"Cannot write {label}: it is a folder or a device. Name a file.")
    with _claims_in_use, _explained(label):
        claim = _claims.get(target) or _new_claim(target, kind, force, label, seconds)
        claim.holders += 1
        _claims[target] = claim
    try:
        if not (force or claim.force):
            with _explained(label):
                _require_replaceable(claim, kind, None, label)
        yield claim
    finally:
        with _claims_in_use:
            claim.holders -= 1
            if not claim.holders:
                _claims.pop(target).endings.close()


def _new_claim(target: Path, kind: Kind, force: bool, label: str, seconds: float) -> Claim:
    lock = locks.lock_path(target)
    with ExitStack() as endings:
        if isinstance(kind, FolderKind):
            for parent in reversed(target.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    endings.callback(_remove_if_empty, parent)
        try:
            endings.enter_context(locks.locked(lock, seconds))
        except locks.BusyError:
            raise UsageError(
                f"Another run is writing {label}. Wait until it is done, or name another output."
            ) from None
        locks.remove_abandoned(lock.parent, {lock, *(claim.lock for claim in _claims.values())})
        return Claim(target, lock, force, endings=endings.pop_all())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _require_replaceable(claim: Claim, kind: Kind, new: Path | None, label: str) -> None:
    target = claim.target
    if not target.exists():
        return
    remedy = "Name another, or replace it with --force (force=True in Python)."
    unproven = f"no {kind.name} of gradloom's, or has been changed since it was written"
    if isinstance(kind, FolderKind):
        members = _members(target, kind)
        for name in members:
            if not kind.may_replace(target / name, new and new / name):
                raise UsageError(
                    f"{label} holds other files than an earlier export: its own "
                    f"{printable(name)} is from {unproven}. {remedy}"
                )
        is_taken = any(not name.startswith(".") for name in os.listdir(target))
        if is_taken and not members and not kind.shares_folder:
            raise UsageError(
                f"{label} holds other files than an earlier export. Name a new folder, or write "
                "beside them with --force (force=True in Python)."
            )
        return
    # A rename would work, but whoever made the file read-only wants to keep it.
    if not os.access(target, os.W_OK):
        raise UsageError(f"Cannot write {label}: it is read-only. {remedy}")
    status = target.stat()
    state = status.st_ino, status.st_size, status.st_mtime_ns
    if state != claim.approved and not kind.may_replace(target, new):
        raise UsageError(
            f"Writing {label} would overwrite {target.name}, which is {unproven}. {remedy}"
        )
    if kind.resembles is None:  # Otherwise the verdict awaits the new file.
        claim.approved = state


def _members(folder: Path, kind: FolderKind) -> list[str]:
    names = os.listdir(folder) if folder.exists() else []
    return sorted(name for name in names if re.fullmatch(kind.members, name, re.IGNORECASE))


def _label(path: Path, role: str) -> str:
    return f"{role} {path}" if role else str(path)


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {label}: {error.strerror or error}. Check that its folder "
            "exists, can be written and has room, and that no other program has it open. What "
            "was there before is unchanged."
        ) from None
