"""A text file, for a language model."""

from pathlib import Path

import numpy as np

from gradloom.backends.device import DeviceKind
from gradloom.cli import recipes
from gradloom.cli.answers import Answers
from gradloom.cli.fine_tuning import TEXT_CONTEXT, FineTuning, context_for, is_pretrained
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.saved import text_parts, wrong_data
from gradloom.cli.scoring import Baseline, Evaluation
from gradloom.data.dataset import Dataset
from gradloom.data.examples import TokenWindows
from gradloom.data.tables.wording import counted
from gradloom.data.text.text_file import (
    make_tokenizer,
    read_prose,
    split_tokens,
    text_dataset,
    windows_up_to,
)
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.errors import UsageError
from gradloom.formats.huggingface.sources import is_hub_name
from gradloom.formats.loading import load
from gradloom.models import GPT
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 4096
_TOKENS_IN_PRETRAINED_BATCH = 1024  # each has tens of thousands of logits
_SHAPING = ("layers", "heads", "width", "dropout", "tokenizer", "vocab_size")
_TUNING = ("lora", "micro_batch")


class Text(Kind):
    name = "text"
    own_flags = (*_SHAPING, "context", *_TUNING)

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        return True

    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job:
        recipe = recipes.TEXT_RECIPES[device_kind]
        if flags.model is not None and is_hub_name(flags.model):
            file: Path | None = Path(flags.model)
        else:
            file = self.model_file(flags, ["gpt"])
        content = read_prose(Path(flags.data))
        if file is None:
            flags.refuse(_TUNING, "is for a trained model, which --model would name")
            saved = None
            tokenizer = make_tokenizer(flags.tokenizer or "characters", content, flags.vocab_size)
            context = flags.context or _capped(recipe.context, tokenizer, content, parts=10)
        else:
            reason = f"shapes a new GPT, but {file} has its shape already"
            flags.refuse(_SHAPING, reason)
            saved = load(file)
            if is_pretrained(saved) or flags.given(_TUNING):
                return _tuning_job(FineTuning(flags, saved, file, TEXT_CONTEXT), flags, content)
            flags.refuse(["context"], reason)
            tokenizer, context = text_parts(saved, file)
            context = _capped(context, tokenizer, content, parts=2)
        dataset = text_dataset(content, flags.data, context, tokenizer)

        batch_size = flags.batch_size or recipe.batch_size
        steps_in_epoch = -(-len(dataset.train) // batch_size)
        steps = flags.length(steps_in_epoch, recipes.default_steps(recipe.steps, steps_in_epoch))
        model: Module
        if saved is None:
            width = flags.width or recipe.width
            heads = flags.heads or recipes.default_heads(width, recipe.heads)
            layers = flags.layers or recipe.layers
            dropout = flags.dropout
            if dropout is None:
                dropout = recipes.default_dropout(steps, steps_in_epoch)
            model = GPT(tokenizer.vocab_size, context, layers, heads, width, dropout)
            name = (
                f"a GPT of {counted(layers, 'layer')}, {counted(heads, 'head')}, width {width}, "
                f"context {context} and dropout {dropout:g}"
            )
        else:
            model, name = saved, str(file)
        return Job(
            name,
            model,
            _described(dataset, tokenizer),
            recipes.text_optimizer(model, flags.lr or recipes.LEARNING_RATE, steps),
            batch_size,
            steps,
            _commonest_token(dataset.train, dataset.validation, tokenizer),
        )

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        tokenizer, context = text_parts(model, flags.model)
        in_batch = _TOKENS_IN_BATCH
        if is_pretrained(model):
            context, in_batch = context_for(model, TEXT_CONTEXT), _TOKENS_IN_PRETRAINED_BATCH
        tokens = tokenizer.encode(read_prose(Path(flags.data)))
        _, held_out = split_tokens(tokens, flags.data, tokenizer.unit)
        windows = windows_up_to(tokens if flags.all else held_out, context, tokenizer)
        running = {"batch_size": max(in_batch // context, 1), **flags.running}
        scores = evaluate(model, windows, loss=cross_entropy, metrics=["accuracy"], **running)
        amount = f"{len(windows.tokens):,} {tokenizer.unit}"
        return Evaluation(flags.describe_part(amount, is_held_out=not flags.all), scores)

    def answers(self, flags: PredictFlags, model: Module) -> Answers:
        if not hasattr(model, "context"):
            raise wrong_data(model, flags.model, f"{flags.data} is text")
        raise UsageError(
            f"{flags.model} is a language model, which continues a text. Use: gradloom generate "
            f"{flags.model} --prompt TEXT"
        )


def _tuning_job(tuning: FineTuning, flags: TrainFlags, content: str) -> Job:
    tokenizer = tuning.tokenizer
    context = flags.context or _capped(tuning.context, tokenizer, content, parts=2)
    dataset = text_dataset(content, flags.data, context, tokenizer)
    parts, steps = tuning.choose_parts(context), tuning.steps(len(dataset.train))
    return Job(
        tuning.name,
        tuning.model,
        _described(dataset, tokenizer),
        tuning.optimizer(steps, parts),
        tuning.batch_size // parts,
        steps * parts,
        _commonest_token(dataset.train, dataset.validation, tokenizer),
    )


def _capped(context: int, tokenizer: Tokenizer, content: str, parts: int) -> int:
    """`context`, or less if the text does not hold that many tokens `parts` times."""
    is_surely_long = len(content) > 100 * parts * context  # which spares encoding it twice
    if is_surely_long:
        return context
    return min(context, max(len(tokenizer.encode(content)) // parts, 1))


def _described(dataset: Dataset, tokenizer: Tokenizer) -> Dataset:
    description = (
        f"{len(dataset.train.tokens):,} {tokenizer.unit} to train on, with a vocabulary of "
        f"{tokenizer.vocab_size:,}. The last {len(dataset.validation.tokens):,} are for validation."
    )
    return Dataset(dataset.train, dataset.validation, tokenizer, description)


def _commonest_token(train: TokenWindows, held_out: TokenWindows, tokenizer: Tokenizer) -> Baseline:
    token = int(np.bincount(train.tokens).argmax())
    targets = np.concatenate([batch.ravel() for _, batch in held_out.batches(len(held_out))])
    return Baseline(float(np.mean(targets == token)), repr(tokenizer.decode([token])), len(targets))
