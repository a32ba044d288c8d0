"""What a reader makes of a user's file."""

from dataclasses import dataclass
from typing import Any

from gradloom.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Dataset:
    """Data for `gl.fit` in two parts, and the preprocessing to save with the trained model."""

    train: Any
    validation: Any
    preprocessing: Preprocessing | None
    description: str = ""  # what the reader found and decided, in lines to print
