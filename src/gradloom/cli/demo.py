"""`gradloom demo`."""

import itertools
from typing import Annotated

from gradloom.cli.options import (
    DeviceOption,
    SeedOption,
    TrainingPrecisionOption,
    count_option,
    start_device,
)
from gradloom.cli.output import print_stream, tell, tell_start
from gradloom.models.generation import generate
from gradloom.recipes.demo import Demo, python_documentation
from gradloom.recipes.precision import training_precision
from gradloom.tensors.ops import randomness

_PROMPT = "The "
_SAMPLE_LENGTH = 400
_TEMPERATURE = 0.7


def demo(
    steps: Annotated[int | None, count_option("Train for longer or shorter.")] = None,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    precision: TrainingPrecisionOption = None,
) -> None:
    """Train a small GPT and print a sample. Its text is the help that ships with Python."""
    text = python_documentation()
    info = start_device(device)
    randomness.seed(seed)
    run = Demo(text)
    tell_start("a GPT", run.model, f"{len(text):,} characters of Python's documentation", info)
    chosen = training_precision(precision and precision.value, suits_16_bits=True)
    tell(*chosen.remarks)
    run.fit(steps, chosen.name)
    tell("\nThe model knew nothing a moment ago. Now it writes:\n")
    sample = generate(run.model, _PROMPT, _SAMPLE_LENGTH, _TEMPERATURE, stream=True)
    print_stream(itertools.chain([_PROMPT], sample))
    tell("\nNext, try your own text: gradloom train FILE.txt --out MODEL")
