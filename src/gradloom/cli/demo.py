"""`gradloom demo`."""

import itertools
from typing import Annotated

from gradloom.backends.device import DeviceKind
from gradloom.cli.options import (
    DeviceOption,
    SeedOption,
    TrainingPrecisionOption,
    count_option,
    start_device,
    training_precision,
)
from gradloom.cli.output import print_stream, tell, tell_start
from gradloom.cli.recipes import TextRecipe, text_optimizer
from gradloom.data import CharacterTokenizer
from gradloom.data.examples import TokenWindows
from gradloom.errors import DataError
from gradloom.models import GPT
from gradloom.models.generation import generate
from gradloom.nn.functional import cross_entropy
from gradloom.tensors.ops import randomness
from gradloom.train.fitting import fit

# About half a minute on a weak device of each kind.
_RECIPES: dict[DeviceKind, TextRecipe] = {
    "discrete": TextRecipe(layers=4, heads=4, width=192, context=64, batch_size=32, steps=1500),
    "integrated": TextRecipe(layers=3, heads=4, width=128, context=64, batch_size=16, steps=1200),
    "cpu": TextRecipe(layers=2, heads=4, width=128, context=32, batch_size=16, steps=1500),
    "software": TextRecipe(layers=1, heads=2, width=64, context=32, batch_size=8, steps=300),
}
_LEARNING_RATE = 3e-3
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
    text = _python_documentation()
    info = start_device(device)
    randomness.seed(seed)
    recipe = _RECIPES[info.kind]
    steps = steps or recipe.steps
    tokenizer = CharacterTokenizer.from_text(text)
    model = GPT(tokenizer.vocab_size, recipe.context, recipe.layers, recipe.heads, recipe.width)
    model.preprocessing = tokenizer

    tell_start("a GPT", model, f"{len(text):,} characters of Python's documentation", info)
    fit(
        model,
        TokenWindows(tokenizer.encode(text), recipe.context),
        loss=cross_entropy,
        optimizer=text_optimizer(model, _LEARNING_RATE, steps),
        steps=steps,
        batch_size=recipe.batch_size,
        precision=training_precision(precision, suits_bf16=True),
    )
    tell("\nThe model knew nothing a moment ago. Now it writes:\n")
    sample = generate(model, _PROMPT, _SAMPLE_LENGTH, _TEMPERATURE, stream=True)
    print_stream(itertools.chain([_PROMPT], sample))
    tell("\nNext, try your own text: gradloom train FILE.txt --out MODEL")


def _python_documentation() -> str:
    """The prose of Python's help topics. Tables and indentation would only fill the context."""
    try:
        from pydoc_data.topics import topics  # late: it is half a megabyte of source
    except ImportError:
        raise DataError(
            "This Python was installed without pydoc_data, the demo's text. Train on a file "
            "instead: gradloom train FILE.txt"
        ) from None
    lines = (" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if line[:1] != "|" and any(map(str.isalpha, line)))
