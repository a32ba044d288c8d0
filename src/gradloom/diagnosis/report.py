"""The findings as data and as text, with nothing in them that names the user or the machine."""

import collections
import contextlib
import getpass
import importlib.metadata
import platform
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gradloom import __version__, settings
from gradloom.backends.host import total_host_memory, usable_cores
from gradloom.diagnosis.supervisor import Findings
from gradloom.kernel.capabilities import UNLIMITED

_LIBRARIES = ("numpy", "ml_dtypes", "llvmlite", "wgpu", "pyopencl")
_FOLDERS = re.compile(r"(?<![\w.])(?:~|[A-Za-z]:)?(?:[\\/]+[^\s\\/'\"]+)+(?=[\\/])")
_LONGEST_DETAIL = 600  # characters. A compiler's log may run to pages.
_WIDTH = 100


def anonymous(text: str) -> str:
    """A driver's message without the folders of its paths, the user's name and the host's."""
    names = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    with contextlib.suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:  # it may have spaces, which end any other path
            for spelling in str(home), home.as_posix(), repr(str(home))[1:-1]:
                text = text.replace(spelling, "~")
    text = _FOLDERS.sub("...", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text


def _versions() -> dict[str, str]:
    versions = {"gradloom": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _variables() -> dict[str, str]:
    """Those that may change a kernel. A value that could be a path or a name is left out."""
    return {
        name: value if value.isdecimal() or name == "GRADLOOM_INSTRUCTIONS" else "..."
        for name, value in settings.of_the_compiler()
    }


def _detail(text: str) -> str:
    return textwrap.shorten(anonymous(text), _LONGEST_DETAIL, placeholder=" ...")


def as_data(findings: Findings, passed_over: Mapping[str, str], seconds: float) -> dict[str, Any]:
    """`passed_over` says why automatic choice took none of those devices."""
    system = f"{platform.system()} {platform.mac_ver()[0] or platform.release()}"
    return {
        "passed": findings.has_passed,
        "versions": _versions(),
        "system": anonymous(f"{system} {platform.machine()}"),
        "cores": usable_cores(),
        "memory": total_host_memory(),
        "variables": _variables(),
        "device": findings.info,
        "capabilities": {k: v for k, v in findings.capabilities.items() if v != UNLIMITED},
        "passed_over": {name: _detail(reason) for name, reason in passed_over.items()},
        "faults": [*map(_detail, findings.faults)],
        "results": [x._replace(detail=_detail(x.detail))._asdict() for x in findings.outcomes],
        "seconds": seconds,
    }


def _field(title: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=f"{title:<14}", subsequent_indent=" " * 14)


def _setting(name: str, value: Any) -> str:
    shown = f"[{', '.join(value)}]" if isinstance(value, list) else value
    return name if value is True else f"{name}={shown}"


def _machine_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield _field("Versions", ", ".join(map(" ".join, report["versions"].items())))
    memory = f"{report['memory'] / 2**30:.1f} GiB"
    yield _field("System", f"{report['system']}, {report['cores']} cores, {memory}")
    if device := report["device"]:
        memory = f", {device['memory'] / 2**30:.1f} GiB" if device["memory"] else ""
        yield _field(
            "Device", f"{device['name']}: {device['description']} ({device['kind']}{memory})"
        )
        yield _field("Driver", device["driver"])
        yield _field("Features", ", ".join(device["features"]))
    for title in "capabilities", "variables":
        yield _field(title.title(), " ".join(_setting(*x) for x in report[title].items() if x[1]))
    for name, reason in report["passed_over"].items():
        yield _field("Passed over", f"{name}: {reason}")


def _table_lines(cases: list[dict[str, Any]]) -> Iterator[str]:
    """A row for each family, with the cases that passed and the worst error among those."""
    precisions = [*dict.fromkeys(x["precision"] for x in cases)]
    yield "Cases passed (and their largest error, as a share of the tolerance)"
    yield " " * 16 + "".join(f"{x:<16}" for x in precisions)
    for family in dict.fromkeys(x["name"].partition(":")[0] for x in cases):
        row = f"{family:<16}"
        for precision in precisions:
            own = [x for x in cases if x["name"].startswith(family) and x["precision"] == precision]
            shares = [x["roundings"] / (x["allowed"] or 1) for x in own if x["status"] == "passed"]
            worst = f" ({max(shares):.0%})" if shares else ""
            row += f"{f'{len(shares)}/{len(own)}{worst}' if own else '':<16}"
        yield row


def _timing_line(result: Mapping[str, Any]) -> str:
    work = f"{result['name'].partition(': ')[2]}, {result['detail']}"
    rate = f"{result['flops'] / result['seconds'] / 1e9:12,.1f} GFLOP/s" if result["flops"] else ""
    return f"{work:<52}{result['precision']:<5}{result['seconds'] * 1e3:10,.3f} ms{rate}"


def _verdict_lines(report: Mapping[str, Any]) -> Iterator[str]:
    statuses = [x["status"] for x in report["results"]]
    for fault in report["faults"]:
        yield _field("FAULT", fault)
    failures = collections.defaultdict(list)  # one cause often fails many cases
    for x in report["results"]:
        if x["status"] in ("wrong", "error", "crashed"):
            failures[x["status"], x["detail"]].append(f"{x['name']} ({x['precision']})")
    for (status, detail), names in failures.items():
        yield _field(status.upper(), f"{'; '.join(names)}: {detail}")
    counts = ", ".join(f"{statuses.count(x)} {x}" for x in dict.fromkeys(statuses)) or "nothing ran"
    yield f"{'PASSED' if report['passed'] else 'FAILED'} in {report['seconds']:.0f} s: {counts}."


def as_text(report: Mapping[str, Any]) -> str:
    cases = [x for x in report["results"] if not x["name"].startswith("speed")]
    sections = [
        _machine_lines(report),
        _table_lines(cases) if cases else (),
        (_timing_line(x) for x in report["results"] if x["status"] == "timed"),
        _verdict_lines(report),
    ]
    texts = ("\n".join(x.rstrip() for x in lines if x) for lines in sections)
    return "\n\n".join(filter(None, texts))
