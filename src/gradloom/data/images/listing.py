"""The classes or the numbers of a folder's pictures, from a table of their file names."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.images.files import Classes, ClassFolders
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import Quantities
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.reading import read_table
from gradloom.data.tables.spelling import Spelling
from gradloom.data.tables.task import TASKS, read_target
from gradloom.data.tables.wording import counted, option, shown
from gradloom.errors import DataError, UsageError


class Listing(NamedTuple):
    """What the user said. Whatever is None is worked out from the table."""

    table: Any
    target: str | None = None
    task: str | None = None
    options: ReadOptions = ReadOptions()


def _key(name: str) -> str:
    """The same for a name as Windows, macOS and Linux write it."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").strip().removeprefix("./").lower()


def _by_name(files: list[Path]) -> dict[str, list[Path]]:
    """Each file under every ending of its path, with its suffix and without."""
    found = defaultdict(list)
    for file in files:
        path = Path(os.path.abspath(file))
        for parts in path.parts, path.with_suffix("").parts:
            for key in {_key(str(Path(*parts[start:]))) for start in range(len(parts))}:
                found[key].append(file)
    return found


def _column_of_names(table: Table, files: dict[str, list[Path]], target: int | None) -> int:
    def named(column: int) -> int:
        return len({key for key in map(_key, table.cells(column).sample().texts()) if key in files})

    def named_in_full(column: int) -> bool:  # which a column of row numbers never is
        return any(Path(text).suffix for text in table.cells(column).sample(10).texts())

    columns = [at for at in range(len(table.names)) if at != target and named(at)]
    if not columns:
        raise DataError(
            f"No column of {table.name} names any of the pictures. Give it one with file names, "
            "such as cat.jpg, or name the folder that those files are in."
        )
    return max(columns, key=lambda at: (named(at), named_in_full(at)))


def listed_pictures(
    folder: Path, files: list[Path], listing: Listing
) -> tuple[ClassFolders, list[str]]:
    """The pictures that the table has an answer for, and notes on how it was read."""
    if listing.task not in (None, *TASKS):
        raise UsageError(f"The task is {' or '.join(TASKS)}, but got {listing.task!r}.")
    table = read_table(listing.table, listing.options, [listing.target] if listing.target else [])
    target = table.require(listing.target) if listing.target else None
    by_name = _by_name(files)
    names = _column_of_names(table, by_name, target)
    if target is None and len(table.names) != 2:
        raise UsageError(
            f"Say which column of {table.name} to predict, with {option('target', 'COLUMN')}. "
            f"{table.listing()}"
        )
    target = 1 - names if target is None else target

    found = read_target(table, target, Spelling(), listing.task)
    if isinstance(found, Quantities):
        positions = np.flatnonzero(~np.isnan(found.values))
        values = found.values[positions]
    else:
        positions, values = found.answers.positions, found.answers.values
    texts, answers, absent = table.cells(names).texts(), dict[Path, Any](), []
    for position, value in zip(positions.tolist(), values.tolist(), strict=True):
        file, *others = dict.fromkeys(by_name.get(_key(texts[position]), [])) or [None]
        if file is None:
            absent.append(position)
        elif others:
            raise DataError(
                f"{table.quote(names, position)} could be {file} or {others[0]}. Write the name "
                "with its subfolder and its suffix."
            )
        elif answers.setdefault(file, value) != value:
            raise DataError(
                f"{table.quote(names, position)} has the answer {shown(value)}, but an earlier row "
                f"gave it {shown(answers[file])}. Keep one row for each picture."
            )
    if not answers:
        raise DataError(f"No row of {table.name} has both a picture and an answer. Add some.")
    if absent:
        table.note(
            f"Left out {counted(len(absent), 'row')} whose picture is not in {folder}, such as "
            f"{table.quote(names, absent[0])}."
        )
    # In the folder's order, so that sorting the table changes no split.
    listed = [file for file in files if file in answers]
    if isinstance(found, Quantities):
        return ClassFolders(folder, {"": listed}, answers), table.notes
    classes: Classes = {}
    for file in listed:
        classes.setdefault(str(answers[file]), []).append(file)
    return ClassFolders(folder, dict(sorted(classes.items()))), table.notes
