"""`gl.text_recipe`: a new GPT, sized to the device and the text, or more training for one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.backends.device import DeviceKind
from gradloom.checks import checked_count
from gradloom.data.tables.wording import counted
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.models.blocks import Attention
from gradloom.models.decoder import GPT, Decoder, Llama
from gradloom.optim.muon import MuonWithAdamW
from gradloom.recipes.fine_tuning import is_pretrained, tuning_on_prose
from gradloom.recipes.job import Job
from gradloom.recipes.overrides import Overrides, refuse
from gradloom.recipes.prose import Data, Model, Prose, open_model, token_baseline
from gradloom.recipes.recipe import Recipe
from gradloom.recipes.saved import Source, text_parts
from gradloom.tensors.ops.arithmetic import minimum
from gradloom.tensors.tensor import Tensor

# A checkpoint without this setting is from the first release, which trained a GPT-2 by AdamW.
RECIPE_SETTING = "the text recipe"

_FEWEST_STEPS = 200
_WARMUP_STEPS, _MUON_WARMUP_STEPS = 100, 40
_FALLING_SHARE = 0.7  # of a run with Muon, over which its rate falls to zero
# Weight decay works against learning a text by heart, so it is set by the pass and not by the step:
# rate times decay, summed over the steps of one pass, is this much.
_DECAY_IN_A_PASS = 0.5
_LEAST_DECAY, _MOST_DECAY = 0.02, 1.0
_NEWTON_SCHULZ_STEPS = 3  # which train these models as well as five do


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


class _Method(NamedTuple):
    """The defaults that depend on the optimizer."""

    rate: float
    most_passes: int  # over the text, in a run of the default length
    # A model that rereads its text starts to learn it by heart. These are pairs of a number of
    # passes, and the dropout for a run with more than that.
    dropouts: tuple[tuple[int, float], ...]


def muon_optimizer(
    model: nn.Module, peak: float, steps: int, steps_in_epoch: int
) -> optim.Optimizer:
    """Muon for the matrices of the blocks. The rate rises, holds, and falls in a line to zero."""
    assert isinstance(model, Decoder)
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in hidden)]
    decay = min(max(_DECAY_IN_A_PASS / (peak * steps_in_epoch), _LEAST_DECAY), _MOST_DECAY)
    groups: list[dict[str, Any]] = [
        {"params": hidden, "muon": True, "weight_decay": decay},
        {"params": [p for p in others if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in others if p.ndim < 2]},
    ]
    warmup = max(min(_MUON_WARMUP_STEPS, steps // 10), 1)

    def rate(step: Tensor) -> Tensor:
        return peak * minimum((step + 1) / warmup, (steps - step) / (_FALLING_SHARE * steps)).clip(
            0, 1
        )

    return MuonWithAdamW(groups, rate, (0.9, 0.99), _NEWTON_SCHULZ_STEPS, max_grad_norm=1.0)


def text_optimizer(model: nn.Module, peak: float, steps: int) -> optim.AdamW:
    """Warm-up, then a cosine down to a tenth. Only matrices decay, not biases and norms."""
    parameters = model.parameters()
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    schedule = optim.warmup_cosine(peak, steps, min(_WARMUP_STEPS, steps // 10), final=peak / 10)
    return optim.AdamW(groups, lr=schedule, betas=(0.9, 0.99), max_grad_norm=1.0)


_MUON = _Method(8e-3, 10, ((3, 0.1), (12, 0.2)))
_ADAMW = _Method(1e-3, 30, ((10, 0.2),))  # for any model that the user brings


@dataclass(eq=False)
class TextRecipe(Recipe):
    _size: TextSize = field(repr=False)
    _method: _Method = field(default=_ADAMW, repr=False)
    _starts_trained: bool = field(default=False, repr=False)
    _chooses_dropout: bool = field(default=False, repr=False)

    def job(self, overrides: Overrides) -> Job:
        """Unless the user chose the dropout, this sets it, since it depends on the run's length."""
        batch_size, method = overrides.batch_size or self._size.batch_size, self._method
        steps_in_epoch = -(-len(self.dataset.train) // batch_size)
        usual = min(self._size.steps, max(method.most_passes * steps_in_epoch, _FEWEST_STEPS))
        steps = overrides.length(steps_in_epoch, usual)
        if self._chooses_dropout and isinstance(self.model, Decoder):
            due = (share for passes, share in method.dropouts if steps > passes * steps_in_epoch)
            _set_dropout(self.model, max(due, default=0.0))
            self.description = _describe(self.model)
        peak = overrides.lr or method.rate
        if method is _MUON:
            optimizer = muon_optimizer(self.model, peak, steps, steps_in_epoch)
        else:
            optimizer = text_optimizer(self.model, peak, steps)
        return Job(
            self.description,
            self.model,
            self.dataset,
            optimizer,
            batch_size,
            steps,
            token_baseline(self.dataset),
            starts_trained=self._starts_trained,
            settings={RECIPE_SETTING: "Muon"} if method is _MUON else {},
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

    `data` is what `gl.data.text` takes or returns. `network` is a language model, or its path,
    to train further. A published one gets `gl.fine_tuning_recipe`.
    """
    prose, size = Prose(data), _SIZES[current_device().info.kind]
    if network is None:
        tokenizer = prose.new_tokenizer(tokenizer, vocab_size)
        dataset = prose.dataset(tokenizer, context, size.context, least_windows=10)
        width = size.width if width is None else checked_count("width", width)
        if heads is None:
            heads = max(count for count in range(1, size.heads + 1) if width % count == 0)
        layers = size.layers if layers is None else layers
        sizes = tokenizer.vocab_size, dataset.train.context, layers, heads, width
        # Rotary positions turn pairs of features, so a head of an odd size gets learned ones.
        kind = GPT if width // checked_count("heads", heads) % 2 else Llama
        gpt = kind(*sizes, dropout=dropout or 0.0)
        gpt.preprocessing = tokenizer
        return TextRecipe(
            gpt, dataset, _describe(gpt), size, _MUON, _chooses_dropout=dropout is None
        )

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


def as_in_first_release(recipe: Recipe) -> Recipe:
    """The new model's recipe that a checkpoint without `RECIPE_SETTING` goes on with."""
    new = recipe.model
    assert isinstance(recipe, TextRecipe) and isinstance(new, Decoder)
    gpt = GPT(new.vocab_size, new.context, new.layers, new.heads, new.width, new.dropout)
    gpt.preprocessing = new.preprocessing
    return replace(recipe, model=gpt, _method=_ADAMW)


def refuse_shaping(options: Mapping[str, object], source: Source) -> None:
    refuse(options, f"shapes a new GPT, but {source} has its shape already")


def _describe(model: Decoder) -> str:
    return (
        f"a GPT of {counted(model.layers, 'layer')}, {counted(model.heads, 'head')}, width "
        f"{model.width}, context {model.context} and dropout {model.dropout:g}"
    )


def _set_dropout(model: Decoder, share: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = share
        elif isinstance(module, Decoder | Attention):
            module.dropout = share
