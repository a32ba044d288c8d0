"""Brings deep pictures, which have more than 8 bits a value, to bytes on one scale.

A deep file does not say which value is white: cameras and scanners put 8, 10 or 12 bits into 16.
So the range from black to white is measured once, on the whole training set, and stored with the
model. A range of each picture's own would erase the differences in brightness between pictures.
"""

import math
import reprlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError

Range: TypeAlias = tuple[float, float]  # the values of black and of white
Ranges: TypeAlias = dict[str, Range]  # by the kind of value, "integer" or "float"

_FRACTIONS, _BYTES, _SIXTEEN_BITS = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
_USUAL_WHITES = (1, *(2**bits - 1 for bits in range(8, 17)))
# Data that fills less of a usual range, as a thermal camera's does, gets its own range.
_LEAST_FILL = 1 / 4
# A hot pixel or a "no data" mark in a few pictures must not flatten all the others. So an extreme
# is ignored if it lies several times the range of the other pictures outside that range.
_ODD_PICTURES = 0.05
_OUTLIER_DISTANCE = 3


class Extremes(NamedTuple):
    """The lowest and the highest value of one deep picture."""

    kind: str
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: Array) -> "Extremes":
        kind = "float" if values.dtype.kind == "f" else "integer"
        lowest, highest = float(values.min()), float(values.max())
        if not math.isfinite(highest - lowest):
            raise DataError("its values include NaN or infinity; replace those with numbers")
        return cls(kind, lowest, highest)


def measured_ranges(pictures: Sequence[Extremes]) -> Ranges:
    """One range for all, except that floats from 0 to 1 stay fractions beside integers."""
    floats = [picture for picture in pictures if picture.kind == "float"]
    integers = [picture for picture in pictures if picture.kind == "integer"]
    if floats and integers and all(map(_is_fractions, floats)):
        return {"integer": _common_range(integers), "float": _FRACTIONS}
    return dict.fromkeys(sorted({picture.kind for picture in pictures}), _common_range(pictures))


def _common_range(pictures: Sequence[Extremes]) -> Range:
    lows, highs = np.array([picture[1:] for picture in pictures]).T
    usual_low = np.quantile(lows, _ODD_PICTURES, method="lower")
    usual_high = np.quantile(highs, 1 - _ODD_PICTURES, method="higher")
    reach = _OUTLIER_DISTANCE * (usual_high - usual_low) or math.inf
    low = float(lows[lows >= usual_low - reach].min())
    high = float(highs[highs <= usual_high + reach].max())
    are_integers = all(picture.kind == "integer" for picture in pictures)
    if are_integers and low >= 0 and high <= 255:
        return _BYTES
    white = next((white for white in _USUAL_WHITES if high <= white), math.inf)
    if low >= 0 and high - low >= _LEAST_FILL * white:
        return 0.0, float(white)
    return low, high if high > low else low + max(abs(low), 1)


def _is_fractions(picture: Extremes) -> bool:
    return picture.kind == "float" and picture.lowest >= 0 and picture.highest <= 1


def range_for(picture: Extremes, ranges: Ranges, *, has_16_bits: bool) -> Range:
    """The model's range for this kind of value, or else what files of the kind usually mean."""
    if picture.kind in ranges:
        return ranges[picture.kind]
    if _is_fractions(picture):
        return _FRACTIONS
    for black, white in ranges.values():
        if white > 1:  # the model has seen the same units, saved as the other kind
            return black, white
    if picture.lowest < 0 or picture.highest >= 1 << 16:
        raise DataError(
            f"its values run from {picture.lowest:g} to {picture.highest:g}, unlike those that the "
            "model was trained on; save it with 8 or 16 bits"
        )
    return _SIXTEEN_BITS if has_16_bits or picture.highest > 255 else _BYTES


def as_bytes(values: Array, black: float, white: float) -> Array:
    """Values outside the range are clipped. `web/module/deep_pictures.js` does the same sums."""
    span = white - black
    levels = values.astype(np.float64) - black
    if span > 255:  # 256 equal bins, which for a whole number of bits are the highest 8
        levels = np.floor(levels * 256 / (span + 1))
    else:
        levels = np.rint((levels.clip(0, span) * 255 / span).astype(np.float32))
    pixels: Array = levels.clip(0, 255).astype(np.uint8)
    return pixels


def describe_ranges(ranges: Ranges) -> str:
    spans = dict.fromkeys(
        f"{black:,g} (black) to {white:,g} (white)" for black, white in ranges.values()
    )
    return f"Values of more than 8 bits are read from {', or from '.join(spans)}."


def checked_ranges(ranges: object) -> Ranges:
    """`ranges` may come from a file."""
    if ranges is None:
        return {}
    if isinstance(ranges, dict) and all(map(_is_range, ranges.items())):
        return {kind: (float(black), float(white)) for kind, (black, white) in ranges.items()}
    raise DataError(
        'value_ranges gives the values of black and white for "integer" or "float" pictures, as in '
        f'{{"integer": (0, 4095)}}, but got {reprlib.repr(ranges)}.'
    )


def _is_range(entry: object) -> bool:
    match entry:
        case ("integer" | "float", [int() | float() as black, int() | float() as white]):
            return -1e300 < black < white < 1e300
    return False
