"""Text files or a folder of documents, for a language model."""

from pathlib import Path

from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind, is_for_language_model
from gradloom.cli.resuming import resumed_settings
from gradloom.data.images.files import has_pictures
from gradloom.data.text.documents import has_documents, read_documents
from gradloom.data.text.text_file import split_tokens, windows_up_to
from gradloom.errors import UsageError
from gradloom.formats.huggingface.sources import is_hub_name
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.recipes.evaluation import Evaluation
from gradloom.recipes.fine_tuning import (
    TEXT_CONTEXT,
    context_for,
    fine_tuning_recipe,
    is_pretrained,
)
from gradloom.recipes.job import Job
from gradloom.recipes.saved import text_parts, wrong_data
from gradloom.recipes.text import RECIPE_SETTING, as_in_first_release, refuse_shaping, text_recipe
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 4096
_TOKENS_IN_PRETRAINED_BATCH = 1024  # each has tens of thousands of logits
_SHAPING = ("layers", "heads", "width", "dropout", "tokenizer", "vocab_size")
_TUNING = ("lora", "weights", "micro_batch")


class Text(Kind):
    name = "text"
    own_flags = (*_SHAPING, "context", *_TUNING)

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        return True

    def job(self, flags: TrainFlags) -> Job:
        if flags.model is not None and is_hub_name(flags.model):
            file: Path | None = Path(flags.model)
        else:
            file = self.model_file(flags, ["gpt"])
        shaping, tuning = flags.given(_SHAPING), flags.given(_TUNING)
        if file is not None and tuning:
            refuse_shaping(shaping, file)
            tuned = fine_tuning_recipe(flags.paths, file, context=flags.context, **tuning)
            return tuned.job(flags.overrides)
        flags.refuse(_TUNING, "is for a trained model, which --model would name")
        recipe = text_recipe(flags.paths, file, context=flags.context, **shaping)
        resumed = resumed_settings(flags)
        if file is None and resumed is not None and RECIPE_SETTING not in resumed:
            recipe = as_in_first_release(recipe)
        return recipe.job(flags.overrides)

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        tokenizer, context = text_parts(model, flags.model)
        in_batch = _TOKENS_IN_BATCH
        if is_pretrained(model):
            context, in_batch = context_for(model, TEXT_CONTEXT), _TOKENS_IN_PRETRAINED_BATCH
        tokens = tokenizer.encode(read_documents(flags.paths).joined(tokenizer))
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


class Documents(Text):
    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """A folder with documents. If it has pictures too, the model or the flags decide."""
        folder = Path(flags.data)
        if not folder.is_dir():
            return False
        is_gpt = isinstance(flags, TrainFlags) and flags.model == "gpt"
        if is_gpt or flags.given(self.own_flags) or is_for_language_model(flags, model):
            return has_documents(folder) or not has_pictures(folder)
        return model is None and not has_pictures(folder) and has_documents(folder)
