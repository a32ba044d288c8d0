"""`gradloom evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gradloom.cli import files, recipes
from gradloom.cli.options import (
    DataArgument,
    DeviceOption,
    JsonOption,
    ModelArgument,
    Precision,
    PrecisionOption,
    count_option,
    start_device,
)
from gradloom.cli.output import print_results, tell
from gradloom.data.decoding import read_text
from gradloom.data.text_file import split_tokens, windows_up_to
from gradloom.nn.functional import cross_entropy
from gradloom.train import fitting

_TOKENS_IN_BATCH = 4096


def evaluate(
    model: ModelArgument,
    data: DataArgument,
    everything: Annotated[
        bool, typer.Option("--all", help="Use all of DATA, not only the part held out.")
    ] = False,
    batch_size: Annotated[int | None, count_option("Examples at a time.")] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = Precision.F32,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's loss and accuracy. It uses the part of DATA that train holds out."""
    kind = files.data_kind(data)
    info = start_device(device)
    examples: Any
    if kind is files.DataKind.TEXT:
        network, tokenizer, context = files.open_text_model(model)
        tokens = tokenizer.encode(read_text(Path(data)))
        _, held_out = split_tokens(tokens, data)
        examples = windows_up_to(tokens if everything else held_out, context)
        batch_size = batch_size or max(_TOKENS_IN_BATCH // context, 1)
        amount = f"{len(examples.tokens):,} characters"
    else:
        examples = files.images_to_evaluate(data, everything=everything)
        network, _ = files.open_image_model(model, examples)
        batch_size = batch_size or recipes.IMAGE_BATCH_SIZE
        amount = f"{len(examples[0]):,} images"
    part = f"all {amount} of {data}" if everything else f"the {amount} held out of {data}"
    tell(f"Evaluating on {part}{'' if everything else ' (--all takes everything)'}.")
    results = fitting.evaluate(
        network,
        examples,
        loss=cross_entropy,
        metrics=["accuracy"],
        batch_size=batch_size,
        precision=precision.value,
    )
    print_results({"device": info.name, **results}, as_json=as_json)
