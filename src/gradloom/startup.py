"""Answers Ctrl-C while the command line is still importing, which takes most of a second.

Python imports all of `gradloom` before any code of the command runs, so the package imports this
module first. A program that uses gradloom as a library keeps Python's own handler.
"""

import os
import signal
import sys
import time

BEGAN = time.time()  # No other module of gradloom has been read yet.
INTERRUPTED = 128 + signal.SIGINT  # The exit code that a shell reports for Ctrl-C.


def _is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name precedes the rest.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "gradloom"
    return os.path.basename(program) in ("gradloom", "gradloom.exe")


def _leave(number: int, frame: object) -> None:
    """An exception could be swallowed, or be turned into an ImportError by an extension module."""
    try:
        os.write(2, b"Interrupted.\n")
    finally:
        os._exit(INTERRUPTED)


def end() -> None:
    """From here on the command has work to wind up, so Ctrl-C raises KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
