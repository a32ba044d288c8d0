"""Chooses the precision of a run."""

from pathlib import Path
from typing import NamedTuple

from gradloom.backends.choice import current_device
from gradloom.tensors.tracing.compile import precision_on
from gradloom.train.checkpoints.file import read_outline


class ChosenPrecision(NamedTuple):
    name: str  # never "mixed", so that a checkpoint records what that stood for
    remarks: tuple[str, ...] = ()


def training_precision(asked: str | None, *, suits_16_bits: bool) -> ChosenPrecision:
    """What was asked for, or else the device's fastest if the data can bear the rounding."""
    if asked is not None and asked != "mixed":
        return ChosenPrecision(asked)
    device = current_device()
    # On a CPU only large products gain from 16 bits, so there it has to be asked for.
    is_wanted = asked or (suits_16_bits and device.info.kind != "cpu")
    name = precision_on(device, "mixed" if is_wanted else "f32")
    if asked or name == "f32":
        return ChosenPrecision(name)
    remark = f"Precision: {name}, which is faster on this device (--precision f32 rounds less)."
    return ChosenPrecision(name, (remark,))


def resumed_precision(checkpoint: Path) -> str | None:
    """A run goes on as it began, even if another release or device would choose otherwise."""
    match read_outline(checkpoint):
        case {"settings": {"the precision": str(precision)}}:
            return precision
    return None
