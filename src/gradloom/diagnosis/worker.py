"""The child process that uses the device, so that a driver's crash ends only one job.

It writes a line for each message: first the device and the jobs, and then each job's outcome.
"""

import dataclasses
import json
import os
import traceback
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gradloom.backends import selfcheck
from gradloom.backends.choice import current_device, use_device
from gradloom.backends.device import Device
from gradloom.diagnosis.cases import CASES
from gradloom.diagnosis.comparison import compare
from gradloom.diagnosis.timing import PRODUCT, TIMINGS
from gradloom.diagnosis.trial import Case, Trial
from gradloom.dtypes import Array, Precision
from gradloom.errors import GradloomError

MARK = "gradloom-check:"  # drivers print things too


class Outcome(NamedTuple):
    name: str
    precision: Precision
    status: Literal["passed", "timed", "wrong", "error", "crashed", "not run"]
    detail: str = ""
    roundings: float | None = None  # the largest error, and the most that passes
    allowed: int | None = None
    seconds: float | None = None  # of a timed call
    flops: int | None = None


def jobs_for(device: Device, only: str) -> list[tuple[str, Precision]]:
    """Timings come last, and the workloads are timed only in what "mixed" means on the device."""
    precisions = sorted(device.precisions, key=lambda x: x != "f32")
    jobs = [(x.name, p) for p in precisions for x in CASES.values() if p == "f32" or x.has_products]
    jobs += [
        (x, p) for x in TIMINGS for p in (precisions if x == PRODUCT else device.precisions[:1])
    ]
    return [job for job in jobs if only.lower() in " ".join(job).lower()]


def run_case(case: Case, precision: Precision, *, is_large: bool) -> Outcome:
    """Compare the device in use with the reference."""

    def results(*, is_reference: bool) -> list[Array]:
        trial = Trial(precision, is_large=is_large, is_reference=is_reference)
        return [x.numpy() for x in case.run(trial)]

    got, name = results(is_reference=False), current_device().info.name
    try:
        use_device("reference")
        expected = results(is_reference=True)
    finally:
        use_device(name)
    roundings, fault = compare(got, expected, case.tolerance, precision)
    allowed = case.tolerance.at(precision)
    status: Literal["wrong", "passed"] = "wrong" if fault else "passed"
    return Outcome(case.name, precision, status, fault or "", roundings, allowed)


def _run_job(name: str, precision: Precision) -> Outcome:
    try:
        if name in CASES:
            is_large = current_device().info.kind != "software"
            return run_case(CASES[name], precision, is_large=is_large)
        work, seconds, flops = TIMINGS[name](precision)
        return Outcome(name, precision, "timed", work, seconds=seconds, flops=flops)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return Outcome(name, precision, "error", f"{type(error).__name__} in {place}: {error}")


def _capabilities(device: Device) -> dict[str, Any]:
    """As plain data. The reference has none."""
    if (capabilities := getattr(device, "capabilities", None)) is None:
        return {}
    matrices = [
        f"{x.interface.name.lower()} {x.m}x{x.n}x{x.k} {x.operands}" for x in capabilities.matrices
    ]
    fields = {x.name: getattr(capabilities, x.name) for x in dataclasses.fields(capabilities)}
    return fields | {"converts": sorted(map(str, capabilities.converts)), "matrices": matrices}


def _say(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message, default=str)}", flush=True)


def work(device_name: str, only: str, done: str) -> None:
    """Run the jobs after the first `done`. One that raises is the last: the device may be lost."""
    refusals = selfcheck.collect_faults()  # a device that is refused has the most to report
    try:
        info = use_device(device_name)
        jobs = jobs_for(current_device(), only)
    except GradloomError as error:
        _say(problem=str(error))
    else:
        _say(info=dataclasses.asdict(info), capabilities=_capabilities(current_device()), jobs=jobs)
        for job in jobs[int(done) :]:
            outcome = _run_job(*job)
            _say(outcome=outcome, refusals=refusals)
            if outcome.status == "error":
                break
    os._exit(0)  # some drivers crash while they shut down
