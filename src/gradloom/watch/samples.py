"""Text that a language model writes as it learns."""

import re
from typing import Any

import numpy as np

from gradloom.data.text.tokenizer import Tokenizer
from gradloom.models.generation import generate
from gradloom.tensors.ops.randomness import seed
from gradloom.train.run import Run
from gradloom.watch.examples import ExampleSource
from gradloom.watch.passes import undone

_PROMPT_CHARACTERS = 24
_SAMPLE_TOKENS = 160
_TEMPERATURE = 0.8
_SAMPLES_SHOWN = 4


def is_language_model(run: Run) -> bool:
    has_tokenizer = isinstance(getattr(run.model, "preprocessing", None), Tokenizer)
    return has_tokenizer and isinstance(getattr(run.model, "context", None), int)


class Samples:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._samples: dict[int, str] = {}  # by step

    def look(self, examples: ExampleSource, affordable_rows: int | None) -> dict[str, Any]:
        """It seeds the random numbers, which the caller puts back."""
        model: Any = self._run.model
        (tokens, *_), _ = examples.pick(np.array([0]))
        prompt = _opening_words(model.preprocessing.decode(tokens[0]))
        seed(0)  # so that samples differ only by what the model has learnt
        with undone(model):
            self._samples[self._run.step] = generate(model, prompt, _SAMPLE_TOKENS, _TEMPERATURE)
        if len(steps := list(self._samples)) > _SAMPLES_SHOWN:
            # The first and the last stay. Of the others, the one with the closest neighbours goes.
            gaps = np.subtract(steps[2:], steps[:-2])
            del self._samples[steps[1 + int(gaps.argmin())]]
        newest_first = [{"step": at, "text": x} for at, x in reversed(self._samples.items())]
        return {"prompt": prompt, "samples": newest_first}


def _opening_words(text: str) -> str:
    """Whole words where it has some. The text itself may start in the middle of one."""
    words = re.search(rf"\s(\w.{{3,{_PROMPT_CHARACTERS}}})\s", text)
    return words[1] if words else text[:_PROMPT_CHARACTERS]
