"""`gradloom predict`."""

import sys
from contextlib import ExitStack
from pathlib import Path

from gradloom.cli.flags import PredictFlags
from gradloom.cli.kinds import kind_of, load_model
from gradloom.cli.options import start_device
from gradloom.cli.output import tell
from gradloom.cli.paths import claim_output
from gradloom.data.tables.wording import counted
from gradloom.formats.table_file import PREDICTIONS, require_writable_table, write_table


def predict(flags: PredictFlags) -> None:
    """Write a model's answer for each row or picture, as CSV."""
    out = None if str(flags.out) == "-" else flags.out
    with ExitStack() as claims:
        if out is not None:
            inputs = flags.data, flags.model
            claim = claim_output(out, PREDICTIONS, "--out", *inputs, force=flags.force)
            require_writable_table(out)
            claims.enter_context(claim)
        _predict(flags, out)


def _predict(flags: PredictFlags, out: Path | None) -> None:
    start_device(flags.device)
    model = load_model(flags)
    columns = kind_of(flags, model).answers(flags, model).columns()
    if out is not None:
        write_table(columns, out)
        tell(f"Wrote {counted(len(next(iter(columns.values()))), 'row')} to {out}.")
        return
    write_table(columns, sys.stdout)
