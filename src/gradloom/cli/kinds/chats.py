"""A JSON or JSON Lines file of chats, for a published language model."""

from pathlib import Path

from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.output import tell
from gradloom.data.text.chat_file import DEFAULT_CONTEXT, ChatBatches, read_chats
from gradloom.data.text.chat_records import has_chat_fields
from gradloom.data.text.json_sniffing import ascii_start, is_json
from gradloom.errors import UsageError
from gradloom.formats.huggingface.sources import is_published
from gradloom.nn import Module
from gradloom.recipes.chats import answer_loss, chat_tokenizer
from gradloom.recipes.evaluation import Evaluation
from gradloom.recipes.fine_tuning import context_for, fine_tuning_recipe
from gradloom.recipes.job import Job
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 1024


class Chats(Kind):
    name = "chats"
    own_flags = ("context", "lora", "weights", "micro_batch")

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """JSON for a language model, or JSON with a chat's fields. Other JSON is a table."""
        path = Path(flags.data)
        start = ascii_start(path)
        if not is_json(path, start) or flags.given(["target"]):
            return False
        if model is not None:
            return hasattr(model, "context")
        name = flags.model if isinstance(flags, TrainFlags) else None
        is_for_published = name is not None and is_published(name)
        return is_for_published or bool(flags.given(self.own_flags)) or has_chat_fields(start)

    def job(self, flags: TrainFlags) -> Job:
        if flags.model in (None, "gpt"):
            raise UsageError(
                f"{flags.data} is chats, which only a published model can learn from. Add --model "
                "with its hub name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct. If it "
                "is a table, name the column to predict with --target."
            )
        recipe = fine_tuning_recipe(flags.data, Path(flags.model), **flags.given(self.own_flags))
        return recipe.job(flags.overrides)

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        tokenizer, remarks = chat_tokenizer(model, flags.model)
        tell(*remarks)
        file = read_chats(Path(flags.data), tokenizer, context_for(model, DEFAULT_CONTEXT))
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
