"""The flags of `train`, `evaluate` and `predict`. Each field is the flag of the same name.

None, or False for a switch, means that the flag was not given.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from gradloom.cli.options import (
    DataArgument,
    DeviceOption,
    ForceOption,
    JsonOption,
    ModelArgument,
    Precision,
    SeedOption,
    TrainingPrecisionOption,
    count_option,
)
from gradloom.errors import UsageError
from gradloom.recipes.overrides import Overrides, flag_name, refuse

_HELP_GROUPS = ("Table", "Pictures", "Text")  # how the help of a flag for one kind of data begins


def _option(usage: str, help: str, **limits: Any) -> Any:
    name, _, metavar = usage.partition(" ")
    return typer.Option(name, metavar=metavar or None, help=help, show_default=False, **limits)


_LABELS = _option("--labels FILE", "Pictures: a table of file names, and classes or numbers.")


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """The flags of every command that reads DATA."""

    data: DataArgument
    more_data: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MORE]...", help="More files of text or chats.", show_default=False
        ),
    ] = None
    batch_size: Annotated[int | None, count_option("Examples at a time.")] = None
    device: DeviceOption = None
    precision: Annotated[
        Precision | None,
        _option("--precision f32|bf16|f16|mixed", "The number format. Default: f32."),
    ] = None
    sheet: Annotated[str | None, _option("--sheet NAME", "Table: the sheet of a workbook.")] = None
    header_row: Annotated[
        int | None, _option("--header-row N", "Table: the row of names; 0 for none.", min=0)
    ] = None
    delimiter: Annotated[
        str | None, _option("--delimiter CHAR", "Table: what parts the cells, or 'tab'.")
    ] = None
    encoding: Annotated[str | None, _option("--encoding NAME", "Table: such as cp1251.")] = None
    decimal: Annotated[str | None, _option("--decimal point|comma", "Table: the decimal mark.")] = (
        None
    )
    date_order: Annotated[
        str | None, _option("--date-order dmy|mdy|ymd", "Table: how to read 01/02/03.")
    ] = None
    image_size: Annotated[
        str | None, _option("--image-size N|WxH", "Pictures: resize to this many pixels.")
    ] = None

    @property
    def paths(self) -> list[str]:
        return [self.data, *(self.more_data or ())]

    @property
    def running(self) -> dict[str, Any]:
        """The keywords that `gl.predict` and `gl.evaluate` get from the flags."""
        return {"precision": (self.precision or Precision.F32).value, **self.given(["batch_size"])}

    def given(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """The values of those among the fields `names` (by default all) that were given."""
        names = [field.name for field in dataclasses.fields(self)] if names is None else names
        values = {name: getattr(self, name, None) for name in names}
        return {name: x for name, x in values.items() if x is not None and x is not False}

    def refuse(self, names: Iterable[str], reason: str) -> None:
        refuse(self.given(names), reason)


@dataclass(frozen=True, kw_only=True)
class TrainFlags(DataFlags):
    out: Annotated[Path | None, _option("--out MODEL", "Where to save the model.")] = None
    force: ForceOption = False
    target: Annotated[
        list[str] | None,
        _option("--target COLUMN", "What to predict. May be repeated. For X.npy, the file Y.npy."),
    ] = None
    model: Annotated[
        str | None,
        _option("--model NAME", "ensemble, mlp, cnn, resnet18, gpt, a model file or a hub name."),
    ] = None
    keep_trained: Annotated[
        bool, _option("--keep-trained", "Save the trained weights even if --model's score better.")
    ] = False
    epochs: Annotated[int | None, count_option("Passes over the data.")] = None
    steps: Annotated[int | None, count_option("Optimizer steps, instead of --epochs.")] = None
    lr: Annotated[float | None, _option("--lr X", "The highest learning rate.")] = None
    seed: SeedOption = 0
    precision: TrainingPrecisionOption = None
    resume: Annotated[bool, _option("--resume", "Go on with a run that was stopped.")] = False
    checkpoint_seconds: Annotated[
        float | None, _option("--checkpoint-seconds X", "Time between checkpoints. Default: 60.")
    ] = None
    watch: Annotated[bool, _option("--watch", "Show the run on a live page.")] = False
    port: Annotated[
        int | None, _option("--port N", "The live page's port. Default: any.", min=1, max=65535)
    ] = None
    report: Annotated[Path | None, _option("--report FILE", "Write that page as HTML.")] = None
    profile: Annotated[bool, _option("--profile", "Print each kernel's time. Slower.")] = False
    tune: Annotated[bool, _option("--tune", "First time several tile sizes, once a device.")] = (
        False
    )
    json: JsonOption = False

    layers: Annotated[int | None, count_option("Text: transformer blocks.")] = None
    heads: Annotated[int | None, count_option("Text: attention heads.")] = None
    width: Annotated[int | None, count_option("Text: features for each token.")] = None
    context: Annotated[int | None, count_option("Text: tokens that the model sees.")] = None
    dropout: Annotated[
        float | None, _option("--dropout X", "Text: the share of values to drop.")
    ] = None
    tokenizer: Annotated[
        str | None, _option("--tokenizer NAME", "Text: characters (the default), words or bpe.")
    ] = None
    vocab_size: Annotated[int | None, count_option("Text: most tokens for words and bpe.")] = None
    lora: Annotated[
        int | None, _option("--lora RANK", "Text: train adapters of this rank alone.", min=1)
    ] = None
    weights: Annotated[
        str | None, _option("--weights bf16|f16|int8|q8|q4", "Text: the matrices under adapters.")
    ] = None
    micro_batch: Annotated[
        int | None, count_option("Text: examples at once in fine-tuning. Default: what fits.")
    ] = None

    channels: Annotated[int | None, count_option("Pictures: 1 for grey, 3 for colour.")] = None
    no_flip: Annotated[bool, _option("--no-flip", "Pictures: never mirror them.")] = False
    no_shift: Annotated[bool, _option("--no-shift", "Pictures: never move them.")] = False
    labels: Annotated[Path | None, _LABELS] = None
    limit: Annotated[int | None, count_option("Pictures: the most to take from a class.")] = None

    task: Annotated[
        str | None, _option("--task NAME", "Table, NumPy, --labels: classification or regression.")
    ] = None
    ignore: Annotated[
        list[str] | None, _option("--ignore COLUMN", "Table: leave it out. May be repeated.")
    ] = None
    type: Annotated[
        list[str] | None,
        _option("--type COLUMN=TYPE", "Table: number, category, date, text or identifier."),
    ] = None
    missing: Annotated[
        list[str] | None, _option("--missing WORD", "Table: what stands for a missing value.")
    ] = None
    keep_case: Annotated[bool, _option("--keep-case", "Table: 'a' and 'A' differ.")] = False
    validation: Annotated[
        float | None, _option("--validation X", "Table: the share of rows to hold out.")
    ] = None
    split: Annotated[
        str | None,
        _option("--split RULE", "Table: validate by random, time:COLUMN or group:COLUMN."),
    ] = None
    validation_data: Annotated[
        str | None, _option("--validation-data FILE", "Table: validate on this file's rows.")
    ] = None
    folds: Annotated[
        int | None, _option("--folds N", "Table: score by cross-validation with N folds.", min=2)
    ] = None
    refit: Annotated[bool, _option("--refit", "Table: end by learning the held-out rows.")] = False
    no_refit: Annotated[bool, _option("--no-refit", "Table: never learn those rows.")] = False
    encoder: Annotated[
        bool, _option("--encoder", "Table: read text with a pretrained encoder.")
    ] = False
    no_encoder: Annotated[
        bool, _option("--no-encoder", "Table: never download or use that encoder.")
    ] = False

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise UsageError("--epochs and --steps both say how long to train. Leave one out.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise UsageError(f"--lr is a number above 0, such as 0.001, but got {self.lr}.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise UsageError(f"--dropout is at least 0 and less than 1, but got {self.dropout}.")
        if self.checkpoint_seconds is not None and not self.checkpoint_seconds >= 0:
            raise UsageError(
                f"--checkpoint-seconds is a number from 0 up, but got {self.checkpoint_seconds}."
            )
        if self.out is None and (given := self.given(["resume", "checkpoint_seconds"])):
            raise UsageError(
                f"{flag_name(next(iter(given)))} needs --out MODEL, because the checkpoint is kept "
                "beside the model. Add it."
            )
        if self.encoder:
            self.refuse(["no_encoder"], "contradicts --encoder")
        if self.refit:
            self.refuse(["no_refit"], "contradicts --refit")
            self.refuse(["validation_data"], "leaves no row of DATA for --refit to learn")
        if not self.watch:
            self.refuse(["port"], "is for the live page of --watch, which was not asked for")

    def refuse_without_preprocessing(self) -> None:
        self.refuse(
            [
                *("task", "type", "missing", "keep_case", "validation", "folds"),
                *("refit", "no_refit", "encoder", "no_encoder"),
            ],
            f"is for a model with preprocessing, which {self.model} lacks",
        )

    @property
    def sole_target(self) -> str | None:
        """For the data and the models that cannot have several."""
        if self.target is not None and len(self.target) > 1:
            raise UsageError(
                f"Got --target {len(self.target)} times, but only a table's own model predicts "
                "several columns. Give it once."
            )
        return self.target[0] if self.target else None

    @property
    def overrides(self) -> Overrides:
        precision = self.precision and self.precision.value
        return Overrides(self.epochs, self.steps, self.batch_size, self.lr, precision)


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(DataFlags):
    model: ModelArgument
    data: DataArgument
    all: Annotated[bool, _option("--all", "Use all of DATA, even what was trained on.")] = False
    labels: Annotated[Path | None, _LABELS] = None
    target: Annotated[
        str | None, _option("--target COLUMN", "The true answers, if the model does not name them.")
    ] = None
    json: JsonOption = False

    @property
    def sole_target(self) -> str | None:
        return self.target

    def describe_part(self, amount: str, *, is_held_out: bool) -> str:
        if is_held_out:
            return f"the {amount} held out of {self.data} (--all takes everything)"
        return f"all {amount} of {self.data}"


@dataclass(frozen=True, kw_only=True)
class ExplainFlags(DataFlags):
    model: ModelArgument
    data: DataArgument
    report: Annotated[Path | None, _option("--report FILE", "Also draw it on an HTML page.")] = None
    force: ForceOption = False
    json: JsonOption = False


@dataclass(frozen=True, kw_only=True)
class PredictFlags(DataFlags):
    model: ModelArgument
    data: DataArgument
    out: Annotated[Path | None, _option("--out FILE", "Write a .csv, .tsv or .xlsx file.")] = None
    force: ForceOption = False
    probabilities: Annotated[
        bool, _option("--probabilities", "Add the probability of every class.")
    ] = False
    sort_into: Annotated[
        Path | None, _option("--sort-into DIR", "Pictures: copy each to its class's folder.")
    ] = None
    keep: Annotated[
        list[str] | None, _option("--keep COLUMN", "Table: copy it to the output. May be repeated.")
    ] = None


def as_command(function: Callable[[Any], None]) -> Callable[..., None]:
    """A function of one `flags` as typer wants it: with a parameter for each flag."""
    flags_type = get_type_hints(function)["flags"]
    parameters = inspect.signature(flags_type).parameters
    # The help has a command's own flags before those it inherits, and each kind's together.
    own_first = {x: None for base in flags_type.__mro__ for x in inspect.get_annotations(base)}
    names = sorted(own_first, key=lambda name: _help_group(parameters[name]))

    def command(**values: Any) -> None:
        function(flags_type(**values))

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {name: parameters[name].annotation for name in names}
    command.__signature__ = inspect.Signature([parameters[name] for name in names])  # type: ignore[attr-defined]
    return command


def _help_group(parameter: inspect.Parameter) -> int:
    help = parameter.annotation.__metadata__[0].help
    return next((at for at, group in enumerate(_HELP_GROUPS) if help.startswith(group)), -1)
