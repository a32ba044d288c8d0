"""`gradloom generate`, and what `gradloom chat` shares with it."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from gradloom.cli.options import DeviceOption, Precision, PrecisionOption, start_device
from gradloom.cli.output import print_stream, tell
from gradloom.data.decoding import normalized
from gradloom.formats.loading import load
from gradloom.models import generation
from gradloom.nn import Module
from gradloom.recipes.saved import text_parts
from gradloom.tensors.ops import randomness


class Weights(enum.StrEnum):
    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    INT8 = "int8"
    Q8 = "q8"
    Q4 = "q4"


LanguageModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model file, a hub name or a Hugging Face folder.")
]
MaxTokensOption = Annotated[int, typer.Option(min=0, metavar="N", help="The most tokens to write.")]
TemperatureOption = Annotated[
    float, typer.Option(metavar="X", help="0 always takes the likeliest token; more is bolder.")
]
TopKOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Draw from the N likeliest tokens.")
]
TopPOption = Annotated[
    float, typer.Option(metavar="X", help="Draw from the likeliest tokens that add up to X.")
]
PenaltyOption = Annotated[
    float, typer.Option(metavar="X", help="Above 1, tokens that have occurred are less likely.")
]
SeedOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Makes the text repeat from run to run.")
]
WeightsOption = Annotated[
    Weights | None,
    typer.Option(
        "--weights", help="The format of a language model's matrices. Default: as stored."
    ),
]


def generate(
    model: LanguageModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: MaxTokensOption = generation.DEFAULT_TOKENS,
    temperature: TemperatureOption = 1.0,
    top_k: TopKOption = None,
    top_p: TopPOption = 1.0,
    repetition_penalty: PenaltyOption = 1.0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before it. May be repeated.")
    ] = None,
    seed: SeedOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = Precision.F32,
) -> None:
    """Print the text that a language model writes after a prompt."""
    pieces = generation.generate(
        open_model(model, weights, device, precision, seed),
        normalized(prompt),
        max_tokens,
        temperature,
        stream=True,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
    )
    print_stream(pieces)


def open_model(
    path: Path, weights: Weights | None, device: str | None, precision: Precision, seed: int | None
) -> Module:
    start_device(device)
    model = load(path, weights=None if weights is None else weights.value)
    text_parts(model, path)
    if precision is not Precision.F32:
        tell(f"Generation has no {precision} kernels: computing in f32 instead.")
    if seed is not None:
        randomness.seed(seed)
    return model
