"""`gradloom generate`."""

from typing import Annotated

import typer

from gradloom.cli.options import (
    DeviceOption,
    ModelArgument,
    Precision,
    PrecisionOption,
    start_device,
)
from gradloom.cli.output import print_stream, tell
from gradloom.cli.saved import text_parts
from gradloom.data.decoding import normalized
from gradloom.formats.model_file import load
from gradloom.models import generation
from gradloom.tensors import randomness


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens to write.")] = 200,
    temperature: Annotated[
        float, typer.Option(metavar="X", help="0 always takes the likeliest token; more is bolder.")
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Makes the text repeat from run to run.")
    ] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = Precision.F32,
) -> None:
    """Print the text that a language model writes after a prompt."""
    start_device(device)
    network = load(model)
    text_parts(network, model)
    if precision is not Precision.F32:
        tell(f"Generation has no {precision} kernels: computing in f32 instead.")
    if seed is not None:
        randomness.seed(seed)
    print_stream(
        generation.generate(
            network, normalized(prompt), max_tokens=max_tokens, temperature=temperature, stream=True
        )
    )
