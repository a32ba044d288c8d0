"""Draws the README's chart from the tables of docs/performance.md, so that the two agree.

It reads each table whose first heading names a precision and whose columns are real models. The
rows before the first "gradloom `device`" are the peers' times, and rows named like that are ours.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.real_workloads import REAL_MODELS

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "Speed of a training step, as a multiple of the fastest peer's"
NOTE = "The dashed line is the fastest peer in the same run. On a GPU, every peer uses CUDA."

# Each has about the same contrast on a white page as on a black one.
TEXT, AHEAD, BEHIND = "#747d88", "#2f81f7", "#c9781a"
LEFT, TOP, COLUMN, ROW, BAR = 108, 66, 150, 26, 16
LONGEST_BAR = COLUMN - 50  # which leaves room for its figure


class Series(NamedTuple):
    device: str
    precision: str
    speedups: dict  # by workload


def _tables(markdown):
    for block in re.findall(r"(?:^\|.*\n?)+", markdown, re.MULTILINE):
        lines = [line.strip().strip("|").split("|") for line in block.splitlines()]
        header, _, *rows = ([cell.strip() for cell in line] for line in lines)
        yield header, rows


def _times(header, row):
    """Of the cells that are not empty. A side that failed might have been the fastest."""
    cells = zip(header[1:], (cell.strip("*").replace(",", "") for cell in row[1:]), strict=True)
    times = {name: cell for name, cell in cells if cell and name in REAL_MODELS}
    for name, cell in times.items():
        if not re.fullmatch(r"\d+(\.\d+)?", cell):
            sys.exit(f"The time of {row[0]} on {name} is {cell!r}. Measure it again.")
    return {name: float(cell) for name, cell in times.items()}


def read_series(markdown):
    found = {}
    for header, rows in _tables(markdown):
        precision = re.search(r"\b(f32|bf16)\b", header[0])
        devices = [re.fullmatch(r"gradloom `(\w+)`", row[0]) for row in rows]
        if not (precision and REAL_MODELS.keys() & set(header) and any(devices)):
            continue
        first = next(place for place, device in enumerate(devices) if device)
        peers = [_times(header, row) for row in rows[:first]]
        for device, row in zip(devices, rows, strict=True):
            if device:
                speedups = {
                    name: min(peer[name] for peer in peers if name in peer) / ours
                    for name, ours in _times(header, row).items()
                    if any(name in peer for peer in peers)
                }
                series = Series(device[1], precision[1], speedups)
                found.setdefault((series.device, series.precision), series)
    return sorted(found.values(), key=lambda x: (x.device == "cpu", x.precision))


def _text(x, y, text, attributes=""):
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def _column(left, series, unit):
    """One device's bars. `unit` is the length of a speed-up of 1."""
    yield _text(left, TOP - 10, f"{series.device}, {series.precision}", ' font-weight="600"')
    for place, name in enumerate(REAL_MODELS):
        if (speedup := series.speedups.get(name)) is None:
            continue
        top, colour = TOP + place * ROW, AHEAD if speedup >= 1 else BEHIND
        yield (
            f'<rect x="{left}" y="{top + (ROW - BAR) // 2}" width="{speedup * unit:.1f}" '
            f'height="{BAR}" rx="2" fill="{colour}"/>'
        )
        yield (
            f'<path d="M{left + unit:.1f} {top}v{ROW}" stroke="{TEXT}" stroke-width="1.5" '
            'stroke-dasharray="3 2"/>'
        )
        figure = f"{speedup:.{1 if speedup >= 2 else 2}f}\N{MULTIPLICATION SIGN}"
        yield _text(left + max(speedup, 1) * unit + 6, top + ROW / 2 + 5, figure)


def draw(all_series):
    unit = LONGEST_BAR / max(1, *(x for series in all_series for x in series.speedups.values()))
    bottom = TOP + len(REAL_MODELS) * ROW
    width, height = LEFT + len(all_series) * COLUMN, bottom + 34
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" fill="{TEXT}" font-size="14" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">',
        f"<title>{TITLE}</title>",
        _text(0, 20, TITLE, ' font-size="16" font-weight="600"'),
    ]
    for place, name in enumerate(REAL_MODELS):
        lines.append(_text(0, TOP + (place + 0.5) * ROW + 5, name))
    for place, series in enumerate(all_series):
        lines += _column(LEFT + place * COLUMN, series, unit)
    return "\n".join([*lines, _text(0, bottom + 24, NOTE, ' font-size="12"'), "</svg>\n"])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    add = parser.add_argument
    add("--tables", type=Path, default=DOCS / "performance.md", metavar="FILE")
    add("--output", type=Path, default=DOCS / "speed.svg", metavar="FILE")
    arguments = parser.parse_args()
    all_series = [x for x in read_series(arguments.tables.read_text("utf-8")) if x.speedups]
    if not all_series:
        sys.exit(f"{arguments.tables} has no table of times with a row such as gradloom `cpu`.")
    arguments.output.write_text(draw(all_series), "utf-8")
    for device, precision, speedups in all_series:
        figures = ", ".join(f"{name} {speedup:.2f}" for name, speedup in speedups.items())
        print(f"{device}, {precision}: {figures}")


if __name__ == "__main__":
    main()
