"""Loss curves: kept in bounded memory, and drawn as block characters or as SVG."""

import html
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradloom.dtypes import Array

BLOCKS = "▁▂▃▄▅▆▇█"

# Both can be told apart on a light and on a dark page, and by the colour-blind.
_COLOURS = ("#3b82f6", "#e8710a")
_WIDTH, _HEIGHT = 340, 130
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 332, 24, 110  # the edges of the plot inside the picture


class Curve:
    """Means over runs of steps. The runs double in length whenever there are too many."""

    def __init__(self, most_points: int) -> None:
        self._most_points = most_points
        self._run_length = 1
        self._runs = np.zeros((0, 3))  # each is (count, sum of steps, sum of values)

    def extend(self, steps: Sequence[int] | Array, values: Sequence[float] | Array) -> None:
        """Add a value for each of `steps`, which come after all earlier ones."""
        runs = np.concatenate([self._runs, np.column_stack([np.ones(len(steps)), steps, values])])
        while runs[:, 0].sum() > self._run_length * self._most_points:
            self._run_length *= 2
        owners = (runs[:, 0].cumsum() - 1) // self._run_length
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        self._runs = np.add.reduceat(runs, starts) if len(runs) else runs

    @property
    def steps(self) -> Array:
        return self._runs[:, 1] / self._runs[:, 0]

    @property
    def values(self) -> Array:
        return self._runs[:, 2] / self._runs[:, 0]

    def blocks(self, width: int) -> str:
        """The whole curve in `width` characters. It must have a point."""
        steps, values = self.steps, self.values
        # A loss falls fast and then slowly. Its logarithm shows both parts.
        heights = np.log(values) if values.min() > 0 else values
        places = np.linspace(steps[0], steps[-1], 8 * width)
        heights = np.interp(places, steps, heights).reshape(width, 8).mean(axis=1)
        if not (width and np.isfinite(heights).all() and np.ptp(heights) > 1e-9):
            return BLOCKS[len(BLOCKS) // 2] * width
        levels = (heights - heights.min()) / np.ptp(heights) * (len(BLOCKS) - 1)
        return "".join(BLOCKS[round(level)] for level in levels.tolist())


def chart_svg(unit: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Up to two named lines of (x, y), for a notebook. Its text takes the page's own colour."""
    finite = {name: [p for p in line if math.isfinite(p[1])] for name, line in lines.items()}
    if not any(finite.values()):
        return ""
    xs, ys = zip(*(point for line in finite.values() for point in line), strict=True)
    across, up = (min(xs), max(xs)), (min(ys), max(ys))

    parts = [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="currentColor" '
        'opacity=".3"/>',
        _text(_LEFT - 6, _TOP + 4, "end", f"{up[1]:.3g}"),
        _text(_LEFT - 6, _BOTTOM, "end", f"{up[0]:.3g}"),
        _text(_LEFT, _HEIGHT - 5, "start", f"{across[0]:,.0f}"),
        _text(_RIGHT, _HEIGHT - 5, "end", f"{unit} {across[1]:,.0f}"),
    ]
    for number, (name, line) in enumerate(finite.items()):
        colour = _COLOURS[number]
        points = [
            f"{_scaled(x, across, _LEFT, _RIGHT):.1f},{_scaled(y, up, _BOTTOM, _TOP):.1f}"
            for x, y in line
        ]
        # The last point comes twice, so that a line of one point shows as a dot.
        parts.append(
            f'<polyline points="{" ".join(points + points[-1:])}" fill="none" stroke="{colour}" '
            f'stroke-width="{2 if len(points) > 1 else 6}" stroke-linecap="round" '
            'stroke-linejoin="round"/>'
        )
        if line:
            x, anchor = (_RIGHT, "end") if number else (_LEFT, "start")
            parts.append(_text(x, 12, anchor, f"{name} {line[-1][1]:.4g}", colour))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" role="img" '
        f'font-family="sans-serif" font-size="11">{"".join(parts)}</svg>'
    )


def _scaled(value: float, span: tuple[float, float], start: int, stop: int) -> float:
    low, high = span
    return start + (stop - start) * ((value - low) / (high - low) if high > low else 0.5)


def _text(x: int, y: int, anchor: str, words: str, colour: str = "currentColor") -> str:
    return (
        f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{html.escape(words)}</text>'
    )
