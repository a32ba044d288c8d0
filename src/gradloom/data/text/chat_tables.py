"""A table of questions and answers, as the records of chats."""

import reprlib
from typing import Any

from gradloom.data.tables import Table
from gradloom.data.text.chat_records import SIDE_FIELDS, pair_in
from gradloom.errors import DataError

# Other titles for the two columns, with the field of a record that each one means.
_TITLES = {
    "q": "question",
    "questions": "question",
    "query": "question",
    "user": "question",
    "a": "answer",
    "answers": "answer",
    "reply": "answer",
    "assistant": "answer",
}


def table_records(table: Table) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
    """Each row's number and record, and remarks on how the table was read."""
    columns: dict[str, int] = {}
    for column, name in enumerate(table.names):
        title = name.lower().replace(" ", "_")
        columns.setdefault(_TITLES.get(title, title), column)
    if (pair := pair_in(columns)) is None and len(table.names) == 2:
        pair = "question", "answer"
        is_reversed = columns.get("question") == 1 or columns.get("answer") == 0
        columns = dict(zip(pair, (1, 0) if is_reversed else (0, 1), strict=True))
    if pair is None:
        raise DataError(
            f"{table.name} has the columns {reprlib.repr(table.names)}, and a language model needs "
            "to know which to learn. Call two of them question and answer."
        )
    cells = {x: table.cells(columns[x]).texts() for x in {*pair, *SIDE_FIELDS} & columns.keys()}
    records = [
        (number, {field: texts[at] for field, texts in cells.items()})
        for at, number in enumerate(table.rows.tolist())
        if any(texts[at] for field, texts in cells.items() if field != pair[1])
    ]
    asked, answered = (table.names[columns[field]] for field in pair)
    remarks = [*table.notes, f"The column {asked!r} asks, and {answered!r} answers."]
    if unasked := len(table) - len(records):
        remarks.append(f"Rows left out because they ask nothing: {unasked:,}.")
    return records, remarks
