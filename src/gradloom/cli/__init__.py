"""The `gradloom` command. Results go to standard output, and all else to standard error."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from gradloom.cli.demo import demo
from gradloom.cli.devices import devices
from gradloom.cli.evaluate import evaluate
from gradloom.cli.generate import generate
from gradloom.cli.output import tell
from gradloom.cli.train import train
from gradloom.errors import GradloomError

__all__ = ["main"]

_USERS_MISTAKE = 2

_app = typer.Typer(
    help="Train and run neural networks on the GPU you already have.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in demo, devices, train, evaluate, generate:
    _app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the console cannot show
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            _app(arguments, prog_name="gradloom")
    except GradloomError as error:
        tell(f"Error: {error}")
        sys.exit(_USERS_MISTAKE)
    except MemoryError:
        tell("Error: The computer has run out of memory. Use a smaller model or less data.")
        sys.exit(_USERS_MISTAKE)
