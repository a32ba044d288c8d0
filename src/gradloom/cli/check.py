"""`gradloom check`."""

import sys
import time
from typing import Annotated

import typer

from gradloom import settings
from gradloom.backends import choice
from gradloom.backends.opening import full_name
from gradloom.cli.options import DeviceOption, JsonOption
from gradloom.cli.output import print_json, tell
from gradloom.errors import UsageError


def check(
    device: DeviceOption = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run just the cases with this in their names.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Test and time a device, for a bug report. Nothing is sent anywhere."""
    # Late: no other command needs the cases.
    from gradloom.diagnosis import report
    from gradloom.diagnosis.supervisor import examine

    began, passed_over = time.perf_counter(), {}
    if (name := settings.device_name() if device is None else device) is None:
        survey = choice.survey()
        name, passed_over = survey.chosen, survey.slower | survey.problems
    name = full_name(name)
    tell(f"Checking {name}. This takes a minute or so.")
    findings = examine(name, only, _show_progress)
    _show_progress(0, 0)
    if not (findings.outcomes or findings.faults):
        raise UsageError(
            f"No case of {name} has {only!r} in its name. Give a family such as attention or "
            "speed, or a precision that the device has."
        )
    data = report.as_data(findings, passed_over, time.perf_counter() - began)
    if as_json:
        print_json(data)
    else:
        print(report.as_text(data))
    if not findings.has_passed:
        raise typer.Exit(1)


def _show_progress(done: int, total: int) -> None:
    """Only on a terminal. A total of 0 erases the line."""
    if sys.stderr.isatty():
        line = f"{done} of {total} done" if total else ""
        print(f"\r{line:<20}\r", end="", file=sys.stderr, flush=True)
