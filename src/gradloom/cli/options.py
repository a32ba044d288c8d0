"""Arguments and options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from gradloom.backends.choice import current_device, use_device
from gradloom.backends.device import DeviceInfo


class Precision(enum.StrEnum):
    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    MIXED = "mixed"


ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A table, pictures, text, chats, NumPy or IDX files, fashion-mnist or mnist.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="cpu, cuda[:N], vulkan[:N], webgpu[:N] or opencl[:N]. Default: the best.",
    ),
]
PrecisionOption = Annotated[Precision, typer.Option("--precision", help="The number format.")]
TrainingPrecisionOption = Annotated[
    Precision | None,
    typer.Option("--precision", help="The number format. Default: mixed, but f32 for tables."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Replace a file that is no earlier output of gradloom's.")
]
SeedOption = Annotated[
    int, typer.Option("--seed", min=0, metavar="N", help="For weights, shuffling and dropout.")
]


def count_option(help: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help)


def start_device(name: str | None) -> DeviceInfo:
    return current_device().info if name is None else use_device(name)
