"""`gradloom explain`."""

import contextlib
import dataclasses
from pathlib import Path

from gradloom.cli.flags import ExplainFlags
from gradloom.cli.kinds.kind import open_model
from gradloom.cli.options import start_device
from gradloom.cli.output import print_json, tell
from gradloom.cli.paths import claim_output
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.read_options import ReadOptions
from gradloom.recipes.saved import wrong_data
from gradloom.recipes.table import explanation


def explain(flags: ExplainFlags) -> None:
    """Show which columns of a table matter to a model, and how."""
    from gradloom.formats.web.pages import as_json
    from gradloom.watch.document import document  # late: its package brings a web server
    from gradloom.watch.report_file import REPORT, write_report

    flags.refuse(["image_size", "batch_size", "precision", "more_data"], "is not for explain")
    start_device(flags.device)
    model = open_model(flags.model)
    if not isinstance(model.preprocessing, TablePreprocessing):
        raise wrong_data(model, str(flags.model), "explain is for models of tables")
    with contextlib.ExitStack() as stack:
        if flags.report is not None:
            inputs = flags.model, flags.data
            stack.enter_context(
                claim_output(flags.report, REPORT, "--report", *inputs, force=flags.force)
            )
        options = ReadOptions(**flags.given(x.name for x in dataclasses.fields(ReadOptions)))
        table = model.preprocessing.read(flags.data, options)
        found = explanation.explain(model, table)
        tell(*table.notes, f"Studied {found.rows:,} rows of {flags.data}.")
        if not found.has_truth:
            tell("It lacks the target, so a column that only follows others cannot be told apart.")
        results = dataclasses.asdict(found)
        if flags.report is not None:
            page = document(Path(flags.model).name, as_json({"columns": results}))
            write_report(flags.report, page, force=flags.force)
            tell(f"Wrote the report to {flags.report}.")
    if flags.json:
        print_json(results)
    else:
        print(found)
