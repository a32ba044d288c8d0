"""`gl.data.table`."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradloom.checks import checked_count
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.further import encode_again
from gradloom.data.tables.inference import FITTERS
from gradloom.data.tables.learning import SplitOptions, learn
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.reading import read_table
from gradloom.data.tables.sentences import Sentences
from gradloom.data.tables.spelling import USUAL_MISSING, Spelling, folded
from gradloom.data.tables.task import TASKS
from gradloom.data.tables.wording import listed, option, shown
from gradloom.errors import DataError, UsageError


def table(
    source: Any,
    target: str | Iterable[str] | None = None,
    *,
    task: str | None = None,
    ignore: str | Iterable[str] = (),
    types: Mapping[str, str] | None = None,
    missing: str | Iterable[str] | None = None,
    keep_case: bool = False,
    encoder: bool | None = None,
    validation: float | None = None,
    split: str | None = None,
    validation_data: Any = None,
    folds: int | None = None,
    seed: int = 0,
    preprocessing: TablePreprocessing | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
) -> TableDataset:
    """A table's file or a data frame, as data to predict the `target` column or columns from.

    The result's `description` says what was inferred, and the arguments override it. With a
    model's `preprocessing`, the table is encoded as that model needs. docs/tables.md has the rest.
    """
    read_options = ReadOptions(sheet, header_row, delimiter, encoding, decimal, date_order)
    if task not in (None, *TASKS):
        raise UsageError(f"--task (task=) is {' or '.join(TASKS)}, but got {task!r}.")
    if not isinstance(encoder, bool | None):
        raise UsageError(
            f"encoder is True, False or None, but got {encoder!r}. GRADLOOM_ENCODER names another "
            "encoder."
        )
    if validation is not None and not (isinstance(validation, float) and 0 < validation < 1):
        raise UsageError(
            f"--validation (validation=) is a share of the rows between 0 and 1, such as 0.2, but "
            f"got {validation!r}."
        )
    if validation_data is not None and (validation or split) is not None:
        raise UsageError(
            "--validation-data (validation_data=) names the rows to validate on, so all others "
            "train. Leave out --validation and --split."
        )
    if folds is not None:
        folds = checked_count("--folds (folds=)", folds, lowest=2)
        if validation_data is not None or preprocessing is not None:
            raise UsageError(
                "--folds (folds=) trains new models on parts of the one table, so it goes with "
                "neither --validation-data nor a trained model. Leave it out."
            )
    options = SplitOptions(split, validation, seed, validation_data, folds or 0)
    targets = [] if target is None else [str(name) for name in _several(target)]
    ignored = [str(name) for name in _several(ignore)]
    if preprocessing is not None:
        _require_unchanged(preprocessing, targets, task, bool(ignored or types or missing))
        if encoder not in (None, preprocessing.encoder is not None):
            raise UsageError(
                "Whether the model uses a sentence encoder is settled. Leave out --encoder and "
                "--no-encoder (encoder=), or train a new model."
            )
        return encode_again(preprocessing.read(source, read_options), preprocessing, options)

    types = {str(name): kind for name, kind in (types or {}).items()}
    named = [*targets, *ignored, *types] if targets else []
    found = read_table(source, read_options, named)
    if not targets:
        raise UsageError(
            f"Say which column of {found.name} to predict, such as "
            f"{option('target', found.names[-1])}. {found.listing()}"
        )
    words = USUAL_MISSING if missing is None else [folded(str(w)) for w in _several(missing)]
    spelling = Spelling(tuple(words), bool(keep_case))
    target_columns = _target_columns(found, targets)
    chosen = _chosen_types(found, target_columns, ignored, types)
    sentences = Sentences(False if options.as_older_run else encoder)
    return learn(found, target_columns, chosen, spelling, task, options, sentences)


def _several(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _target_columns(found: Table, targets: list[str]) -> list[int]:
    columns = list(dict.fromkeys(found.require_all(targets) or [found.require(targets[0])]))
    for column in columns:
        if found.header[column] and found.header.count(found.header[column]) > 1:
            raise DataError(
                f"{found.name} has more than one column named {shown(found.header[column])}. "
                "Rename or remove all but the one to predict."
            )
    return columns


def _chosen_types(
    found: Table, targets: list[int], ignored: list[str], types: dict[str, str]
) -> dict[int, str]:
    for name, kind in types.items():
        if kind not in FITTERS:
            raise UsageError(
                f"A column's type is one of {', '.join(FITTERS)}, but {shown(name)} got {kind!r}."
            )
    chosen = {found.require(name): kind for name, kind in types.items()}
    chosen |= dict.fromkeys(found.require_all(ignored), "ignored")
    for target in chosen.keys() & targets:
        raise UsageError(
            f"{shown(found.names[target])} is the target, so --ignore and --type do not apply to "
            f"it. {option('task', 'classification')} or --task regression says what it is."
        )
    return chosen


def _require_unchanged(
    preprocessing: TablePreprocessing, targets: list[str], task: str | None, has_choices: bool
) -> None:
    if not isinstance(preprocessing, TablePreprocessing):
        raise UsageError(
            f"preprocessing is that of a model trained on a table, but got {preprocessing!r}."
        )
    names = [target.name for target in preprocessing.targets]
    # As a name may hold commas, both sides are cut at them.
    given, own = ({folded(x.strip()) for x in ",".join(y).split(",")} for y in (targets, names))
    if has_choices or (targets and given != own) or task not in (None, preprocessing.task):
        raise UsageError(
            f"The model predicts {listed(list(map(shown, names)))}, and its columns are settled. "
            "Leave out --target, --task, --ignore, --type and --missing, or train a new model."
        )
