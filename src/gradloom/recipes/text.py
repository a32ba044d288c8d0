"""`gl.text_recipe`: a new GPT, sized to the device and the text, or more training for one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.backends.device import DeviceKind
from gradloom.checks import checked_count
from gradloom.data.tables.wording import counted
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.models.blocks import Attention
from gradloom.models.decoder import GPT
from gradloom.recipes.fine_tuning import is_pretrained, tuning_on_prose
from gradloom.recipes.job import Job
from gradloom.recipes.overrides import Overrides, refuse
from gradloom.recipes.prose import Data, Model, Prose, open_model, token_baseline
from gradloom.recipes.recipe import Recipe
from gradloom.recipes.saved import Source, text_parts

_LEARNING_RATE = 1e-3
# A model that reads its text more often than this starts to learn it by heart.
_PASSES_WITHOUT_DROPOUT = 10
_DROPOUT = 0.2
_MOST_PASSES = 30
_FEWEST_STEPS = 200
_WARMUP_STEPS = 100


class TextSize(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    steps: int


# Each takes a few minutes at most on its kind of device.
_SMALL = TextSize(layers=4, heads=4, width=128, context=64, batch_size=12, steps=2000)
_SIZES: dict[DeviceKind, TextSize] = {
    "discrete": TextSize(layers=6, heads=6, width=384, context=256, batch_size=64, steps=5000),
    "integrated": TextSize(layers=4, heads=4, width=256, context=128, batch_size=32, steps=3000),
    "cpu": _SMALL,
    "software": _SMALL,
}


@dataclass(eq=False)
class TextRecipe(Recipe):
    _size: TextSize = field(repr=False)
    _starts_trained: bool = field(default=False, repr=False)
    _chooses_dropout: bool = field(default=False, repr=False)

    def job(self, overrides: Overrides) -> Job:
        """Unless the user chose the dropout, this sets it, since it depends on the run's length."""
        batch_size = overrides.batch_size or self._size.batch_size
        steps_in_epoch = -(-len(self.dataset.train) // batch_size)
        usual = min(self._size.steps, max(_MOST_PASSES * steps_in_epoch, _FEWEST_STEPS))
        steps = overrides.length(steps_in_epoch, usual)
        if self._chooses_dropout and isinstance(self.model, GPT):
            is_reread = steps > _PASSES_WITHOUT_DROPOUT * steps_in_epoch
            _set_dropout(self.model, _DROPOUT if is_reread else 0.0)
            self.description = _describe(self.model)
        return Job(
            self.description,
            self.model,
            self.dataset,
            text_optimizer(self.model, overrides.lr or _LEARNING_RATE, steps),
            batch_size,
            steps,
            token_baseline(self.dataset),
            starts_trained=self._starts_trained,
        )


def text_recipe(
    data: Data,
    network: Model | None = None,
    *,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    context: int | None = None,
    dropout: float | None = None,
    tokenizer: Tokenizer | str | None = None,
    vocab_size: int | None = None,
) -> Recipe:
    """What `gradloom train` does for a text: by default, a new GPT of a size for the device.

    `data` is a text file, or what `gl.data.text` returns. `network` is a language model, or its
    path, to train further. A published one gets `gl.fine_tuning_recipe`.
    """
    prose, size = Prose(data), _SIZES[current_device().info.kind]
    if network is None:
        tokenizer = prose.new_tokenizer(tokenizer, vocab_size)
        dataset = prose.dataset(tokenizer, context, size.context, least_windows=10)
        width = size.width if width is None else checked_count("width", width)
        if heads is None:
            heads = max(count for count in range(1, size.heads + 1) if width % count == 0)
        layers = size.layers if layers is None else layers
        gpt = GPT(tokenizer.vocab_size, dataset.train.context, layers, heads, width, dropout or 0.0)
        gpt.preprocessing = tokenizer
        return TextRecipe(gpt, dataset, _describe(gpt), size, _chooses_dropout=dropout is None)

    shaping = {"layers": layers, "heads": heads, "width": width, "dropout": dropout}
    model, source = open_model(network)
    refuse_shaping(shaping | {"tokenizer": tokenizer, "vocab_size": vocab_size}, source)
    is_trained = model.preprocessing is not None
    prose.lend_tokenizer(model)
    if is_pretrained(model):
        return tuning_on_prose(prose, model, source, context=context)
    refuse_shaping({"context": context}, source)
    tokenizer, longest = text_parts(model, source)
    prose.require_within(longest, None, source)
    dataset = prose.dataset(tokenizer, None, longest, least_windows=2)
    return TextRecipe(model, dataset, str(source), size, _starts_trained=is_trained)


def refuse_shaping(options: Mapping[str, object], source: Source) -> None:
    refuse(options, f"shapes a new GPT, but {source} has its shape already")


def text_optimizer(model: nn.Module, peak: float, steps: int) -> optim.AdamW:
    """Warm-up, then a cosine down to a tenth. Only matrices decay, not biases and norms."""
    parameters = model.parameters()
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    schedule = optim.warmup_cosine(peak, steps, min(_WARMUP_STEPS, steps // 10), final=peak / 10)
    return optim.AdamW(groups, lr=schedule, betas=(0.9, 0.99), max_grad_norm=1.0)


def _describe(model: GPT) -> str:
    return (
        f"a GPT of {counted(model.layers, 'layer')}, {counted(model.heads, 'head')}, width "
        f"{model.width}, context {model.context} and dropout {model.dropout:g}"
    )


def _set_dropout(model: GPT, share: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = share
        elif isinstance(module, GPT | Attention):
            module.dropout = share
