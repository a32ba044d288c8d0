"""`gradloom predict`."""

import sys

from gradloom.cli.flags import PredictFlags
from gradloom.cli.kinds import kind_of
from gradloom.cli.options import start_device
from gradloom.cli.output import tell
from gradloom.cli.paths import require_writable
from gradloom.cli.saved import load_model
from gradloom.data.tables.form import counted
from gradloom.formats.table_file import require_writable_table, write_table


def predict(flags: PredictFlags) -> None:
    """Write a model's answer for each row or picture, as CSV."""
    out = None if str(flags.out) == "-" else flags.out
    if out is not None:
        require_writable(out, "--out", flags.data, flags.model)
        require_writable_table(out)
    start_device(flags.device)
    model = load_model(flags)
    columns = kind_of(flags, model).answers(flags, model).columns()
    if out is not None:
        write_table(columns, out)
        tell(f"Wrote {counted(len(next(iter(columns.values()))), 'row')} to {out}.")
        return
    write_table(columns, sys.stdout)
