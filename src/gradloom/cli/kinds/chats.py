"""Chats in JSON or JSON Lines, or a table of questions and answers, for a published model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind, is_for_language_model
from gradloom.cli.output import tell
from gradloom.data.tables import ReadOptions
from gradloom.data.tables.reading import read_table
from gradloom.data.text.chat_file import DEFAULT_CONTEXT, ChatBatches, holds_chats, read_chats
from gradloom.data.text.chat_records import has_chat_fields
from gradloom.data.text.json_sniffing import ascii_start, is_json
from gradloom.errors import UsageError
from gradloom.nn import Module
from gradloom.recipes.chats import answer_loss, chat_tokenizer
from gradloom.recipes.evaluation import Evaluation
from gradloom.recipes.fine_tuning import context_for, fine_tuning_recipe
from gradloom.recipes.job import Job
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 1024
_READ_OPTIONS = tuple(field.name for field in dataclasses.fields(ReadOptions))


def _source(flags: DataFlags) -> list[Any]:
    if not (options := flags.given(_READ_OPTIONS)):
        return flags.paths
    return [read_table(path, ReadOptions(**options)) for path in flags.paths]


class Chats(Kind):
    name = "chats"
    own_flags = ("context", "lora", "weights", "micro_batch")

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """JSON or a table for a language model, or JSON with a chat's fields."""
        path = Path(flags.data)
        if not holds_chats(path) or flags.given(["target"]):
            return False
        if model is None and flags.given(self.own_flags):
            return True
        start = ascii_start(path)
        has_fields = model is None and is_json(path, start) and has_chat_fields(start)
        return has_fields or is_for_language_model(flags, model)

    def borrowed_flags(self, flags: DataFlags) -> Sequence[str]:
        are_tables = not any(is_json(x, ascii_start(x)) for x in map(Path, flags.paths))
        return _READ_OPTIONS if are_tables else ()

    def job(self, flags: TrainFlags) -> Job:
        if flags.model in (None, "gpt"):
            raise UsageError(
                f"{flags.data} is chats, which only a published model can learn from. Add --model "
                "with its hub name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct. If it "
                "is a table, name the column to predict with --target."
            )
        recipe = fine_tuning_recipe(
            _source(flags), Path(flags.model), **flags.given(self.own_flags)
        )
        return recipe.job(flags.overrides)

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        tokenizer, remarks = chat_tokenizer(model, flags.model)
        tell(*remarks)
        file = read_chats(_source(flags), tokenizer, context_for(model, DEFAULT_CONTEXT))
        chats = file.train + file.held_out if flags.all else file.held_out
        size = flags.batch_size or max(_TOKENS_IN_BATCH // file.lengths[-1], 1)
        batches = ChatBatches(chats, file.lengths, size).in_order()
        scores = evaluate(model, batches, loss=answer_loss, metrics=["accuracy"], **flags.running)
        part = flags.describe_part(f"{len(chats):,} chats", is_held_out=not flags.all)
        return Evaluation(part, scores)

    def answers(self, flags: PredictFlags, model: Module) -> Answers:
        raise UsageError(
            f"{flags.data} is chats, which are for train and evaluate. To talk to a language "
            f"model, use: gradloom chat {flags.model}"
        )
