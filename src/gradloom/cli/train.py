"""`gradloom train`."""

import functools
import math
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from gradloom.backends.profiling import profile
from gradloom.cli import recipes
from gradloom.cli.files import require_writable
from gradloom.cli.jobs import Architecture, Job, Request, prepare_job
from gradloom.cli.options import (
    DataArgument,
    DeviceOption,
    JsonOption,
    Precision,
    PrecisionOption,
    SeedOption,
    count_option,
    start_device,
)
from gradloom.cli.output import print_results, tell, tell_start
from gradloom.errors import GradloomError, UsageError
from gradloom.formats.model_file import save
from gradloom.nn.functional import cross_entropy
from gradloom.tensors import randomness
from gradloom.train.fitting import evaluate, fit


def train(
    data: DataArgument,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="MODEL", help="Where to save the model.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="NAME",
            help="cnn (the default) or mlp for images, gpt for text, or a model file.",
        ),
    ] = None,
    epochs: Annotated[int | None, count_option("Passes over the data; 5 for images.")] = None,
    steps: Annotated[int | None, count_option("Optimizer steps, instead of --epochs.")] = None,
    batch_size: Annotated[int | None, count_option("Examples a step; 128 for images.")] = None,
    lr: Annotated[
        float, typer.Option(metavar="X", help="The learning rate; for text, its peak.")
    ] = recipes.LEARNING_RATE,
    seed: SeedOption = 0,
    layers: Annotated[int | None, count_option("Text: transformer blocks.")] = None,
    heads: Annotated[int | None, count_option("Text: attention heads.")] = None,
    width: Annotated[int | None, count_option("Text: features for each token.")] = None,
    context: Annotated[int | None, count_option("Text: characters that the model sees.")] = None,
    dropout: Annotated[
        float | None, typer.Option(metavar="X", help="Text: the share of values to drop.")
    ] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = Precision.F32,
    is_profiled: Annotated[
        bool, typer.Option("--profile", help="Print the time that each kernel took. It is slower.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a model on images or on text. A text gets a GPT sized to the device."""
    began = time.perf_counter()
    if epochs is not None and steps is not None:
        raise UsageError("--epochs and --steps both say how long to train. Leave one out.")
    if not 0 < lr < math.inf:
        raise UsageError(f"--lr is a number above 0, such as 0.001, but got {lr}.")
    if dropout is not None and not 0 <= dropout < 1:
        raise UsageError(f"--dropout is at least 0 and less than 1, but got {dropout}.")
    if out is not None:
        require_writable(out, data)
    info = start_device(device)
    randomness.seed(seed)
    architecture = Architecture(layers, heads, width, context, dropout)
    job = prepare_job(Request(data, model, epochs, steps, batch_size, lr, architecture), info.kind)

    tell_start(job.name, job.model, data, info)
    if out is None:
        tell("The model will not be saved. To keep it, add --out MODEL.")
    results = _run(job, precision.value, is_profiled=is_profiled)
    if not math.isfinite(results["val_loss"]):  # the last step may be the one that diverged
        raise GradloomError(
            f"The validation loss is {results['val_loss']}, so the model is not saved. Check the "
            "data for NaN, or start again with a lower --lr."
        )
    if out is not None:
        save(job.model, out, preprocessing=job.dataset.preprocessing)
        tell(f"Saved the model to {out}.")
    seconds = time.perf_counter() - began
    print_results({"device": info.name, **results, "seconds": seconds}, as_json=as_json)


def _run(job: Job, precision: str, *, is_profiled: bool) -> dict[str, float]:
    model, train, validation = job.model, job.dataset.train, job.dataset.validation
    shared: dict[str, Any] = {
        "loss": cross_entropy,
        "metrics": ["accuracy"],
        "batch_size": job.batch_size,
        "precision": precision,
    }
    run = functools.partial(fit, model, train, optimizer=job.optimizer, steps=job.steps, **shared)
    if not is_profiled:
        history = run(validation=validation)
        return {name: history[name][-1] for name in ("loss", "val_loss", "val_accuracy")}
    with profile() as report:
        history = run()
    tell(f"\n{report}\n")
    # Afterwards, so that the table is of the training steps alone.
    measured = evaluate(model, validation, **shared)
    return {"loss": history["loss"][-1], **{f"val_{name}": x for name, x in measured.items()}}
