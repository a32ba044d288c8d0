"""The sheets of Excel and OpenDocument workbooks, read by calamine."""

import io
from collections.abc import Iterator

from gradloom.data.tables.grid import Grid, ListGrid
from gradloom.data.tables.spelling import name_key
from gradloom.data.tables.wording import listed, option, shown
from gradloom.errors import DataError

# How a zip archive and an old Office file begin. Programs also save plain text as ".xls".
WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheets(name: str, content: bytes, sheet: str | int | None) -> Iterator[Grid]:
    """The sheet that was asked for, or else each visible one with something in it."""
    import python_calamine as calamine

    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = [
            about.name
            for about in workbook.sheets_metadata
            if about.typ == calamine.SheetTypeEnum.WorkSheet
            and about.visible == calamine.SheetVisibleEnum.Visible
        ]
        if sheet is not None:
            titles = [_chosen(name, workbook.sheet_names, sheet)]
        for title in titles:
            cells = workbook.get_sheet_by_name(title, load_merged_cells=False)
            if rows := cells.to_python(skip_empty_area=False):
                is_alone = len(workbook.sheet_names) == 1
                yield ListGrid(name if is_alone else f"sheet {shown(title)} of {name}", rows)
    except calamine.PasswordError:
        raise DataError(f"{name} has a password. Save a copy without one.") from None
    except calamine.CalamineError as error:
        raise DataError(
            f"{name} is damaged, has a password, or is an archive or a document and not a "
            f"workbook ({error}). Save the table again as .xlsx or CSV."
        ) from None


def _chosen(name: str, titles: list[str], sheet: str | int) -> str:
    for title in titles:
        if isinstance(sheet, str) and title == sheet:
            return title
    for title in titles:
        if isinstance(sheet, str) and name_key(title) == name_key(sheet):
            return title
    if str(sheet).isdecimal() and 1 <= int(sheet) <= len(titles):
        return titles[int(sheet) - 1]
    raise DataError(
        f"{name} has no sheet {shown(sheet)}. Its sheets, from number 1, are "
        f"{listed([shown(title) for title in titles], 20)}. Pass one as "
        f"{option('sheet', titles[0] if titles else 1)}."
    )
