"""The `gradloom` command. Results go to standard output, and all else to standard error."""

import errno
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from gradloom import __version__, settings, startup
from gradloom.cli.chat import chat
from gradloom.cli.check import check
from gradloom.cli.convert import convert
from gradloom.cli.demo import demo
from gradloom.cli.devices import devices
from gradloom.cli.evaluate import evaluate
from gradloom.cli.explain import explain
from gradloom.cli.flags import as_command
from gradloom.cli.generate import generate
from gradloom.cli.inspect import inspect
from gradloom.cli.output import tell, tell_always
from gradloom.cli.paths import expanding_paths
from gradloom.cli.predict import predict
from gradloom.cli.train import train
from gradloom.errors import GradloomError
from gradloom.train.checkpoints.interruption import leave, stop_signals

__all__ = ["main"]

_USERS_MISTAKE = 2

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    demo,
    devices,
    check,
    as_command(train),
    as_command(evaluate),
    as_command(predict),
    as_command(explain),
    generate,
    chat,
    inspect,
    convert,
]
for _command in _COMMANDS:
    _app.command()(expanding_paths(_command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gradloom {__version__}")
        raise typer.Exit


@_app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and run neural networks on the GPU you already have."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    try:
        _run(arguments)
    except SystemExit as stop:
        if stop.code and settings.trains_together():
            from gradloom.train.distributed.mpi import (
                announce_failure,  # late: it is for mpiexec alone
            )

            announce_failure()
        raise


def _run(arguments: Sequence[str] | None) -> None:
    _set_up_streams()
    try:
        startup.end()
        with warnings.catch_warnings(), _unwinding_on_signals():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            try:
                _app(arguments, prog_name="gradloom", windows_expand_args=False)
            finally:
                sys.stdout.flush()  # here, where a failure can still be explained
    except KeyboardInterrupt:
        sys.exit(startup.INTERRUPTED)
    except GradloomError as error:
        _fail(str(error))
    except MemoryError:
        _fail("The computer has run out of memory. Use a smaller model or less data.")
    except OSError as error:
        _drop_unwritten_output()
        if _has_lost_reader(error):  # as under `head`, which has had all it wants
            sys.exit(1)
        if error.errno == errno.EBADF:
            _fail("Standard output is closed. Redirect it to a file, or to /dev/null.")
        _fail(
            f"Cannot use {error.filename or 'the output'}: {error.strerror or error}. Check the "
            "path, its permissions and the room on its disk."
        )


def _has_lost_reader(error: OSError) -> bool:
    """Windows reports a write to a pipe that nobody reads as an invalid argument."""
    is_invalid_write = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid_write)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end a command as Ctrl-C does, so that it removes its temporary files."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        leave(number)

    # A process that waits inside MPI runs no handler, and mpiexec must be able to end it.
    numbers = [] if settings.trains_together() else stop_signals()
    deadly = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in deadly:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in deadly:
            signal.signal(number, signal.SIG_DFL)


def _set_up_streams() -> None:
    """Pipes and files carry UTF-8 with plain line ends, whatever the system's own habits."""
    # Python has None for a stream that was closed. Its stand-in takes the free descriptor, which
    # an output file would otherwise get. That of standard output refuses writes, since results
    # must not vanish unnoticed.
    for name, access, mode in (
        ("stdin", os.O_RDONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), mode, errors="replace"))
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors="replace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        if not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="\n")
        sys.stdout.reconfigure(errors="replace")  # a model may write what a console cannot show
    if isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty():
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def _fail(message: str) -> NoReturn:
    tell_always(f"Error: {message}")
    sys.exit(_USERS_MISTAKE)


def _drop_unwritten_output() -> None:
    """Or Python would try again as it exits, and print that failure as a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
