"""The run of `gradloom demo`: a GPT that is small enough to watch, on text that Python ships."""

from gradloom.backends.choice import current_device
from gradloom.backends.device import DeviceKind
from gradloom.data.examples import TokenWindows
from gradloom.data.text.characters import CharacterTokenizer
from gradloom.errors import DataError
from gradloom.models import GPT
from gradloom.nn.functional import cross_entropy
from gradloom.recipes.text import TextSize, text_optimizer
from gradloom.train.fitting import fit

# About half a minute on a weak device of each kind.
_SIZES: dict[DeviceKind, TextSize] = {
    "discrete": TextSize(layers=4, heads=4, width=192, context=64, batch_size=32, steps=1500),
    "integrated": TextSize(layers=3, heads=4, width=128, context=64, batch_size=16, steps=1200),
    "cpu": TextSize(layers=2, heads=4, width=128, context=32, batch_size=16, steps=1500),
    "software": TextSize(layers=1, heads=2, width=64, context=32, batch_size=8, steps=300),
}
_LEARNING_RATE = 3e-3


class Demo:
    """It learns all of its text, since the sample that follows is the only test."""

    def __init__(self, text: str) -> None:
        self._size = size = _SIZES[current_device().info.kind]
        tokenizer = CharacterTokenizer.from_text(text)
        self._windows = TokenWindows(tokenizer.encode(text), size.context)
        self.model = GPT(tokenizer.vocab_size, size.context, size.layers, size.heads, size.width)
        self.model.preprocessing = tokenizer

    def fit(self, steps: int | None, precision: str) -> None:
        steps = steps or self._size.steps
        fit(
            self.model,
            self._windows,
            loss=cross_entropy,
            optimizer=text_optimizer(self.model, _LEARNING_RATE, steps),
            steps=steps,
            batch_size=self._size.batch_size,
            precision=precision,
        )


def python_documentation() -> str:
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
