"""A text file, for a language model."""

from pathlib import Path

import numpy as np

from gradloom.backends.device import DeviceKind
from gradloom.cli import recipes
from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.saved import text_parts, wrong_data
from gradloom.cli.scoring import Baseline, Evaluation
from gradloom.data.dataset import Dataset
from gradloom.data.decoding import read_text
from gradloom.data.examples import TokenWindows
from gradloom.data.text_file import make_tokenizer, split_tokens, text_dataset, windows_up_to
from gradloom.data.tokenizer import Tokenizer
from gradloom.errors import UsageError
from gradloom.formats.model_file import load
from gradloom.models import GPT
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 4096


class Text(Kind):
    name = "text"
    own_flags = ("layers", "heads", "width", "context", "dropout", "tokenizer", "vocab_size")

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        return True

    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job:
        recipe = recipes.TEXT_RECIPES[device_kind]
        file = self.model_file(flags, ["gpt"])
        content = read_text(Path(flags.data))
        if file is None:
            saved = None
            tokenizer = make_tokenizer(flags.tokenizer or "characters", content, flags.vocab_size)
            context = flags.context or _capped(recipe.context, tokenizer, content, parts=10)
        else:
            flags.refuse(self.own_flags, f"shapes a new GPT, but {file} has its shape already")
            saved = load(file)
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
                f"a GPT of {layers} layers, {heads} heads, width {width}, context {context} and "
                f"dropout {dropout:g}"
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
        tokens = tokenizer.encode(read_text(Path(flags.data)))
        _, held_out = split_tokens(tokens, flags.data, tokenizer.unit)
        windows = windows_up_to(tokens if flags.all else held_out, context)
        running = {"batch_size": max(_TOKENS_IN_BATCH // context, 1), **flags.running}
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
    targets = held_out.tokens[1 : len(held_out) * held_out.context + 1]
    return Baseline(float(np.mean(targets == token)), repr(tokenizer.decode([token])), len(targets))
