"""`gradloom devices`."""

import dataclasses

from gradloom.backends import choice
from gradloom.cli.options import JsonOption
from gradloom.cli.output import print_json


def devices(as_json: JsonOption = False) -> None:
    """List the devices. Marks the one that is picked, and says why any other cannot start."""
    survey = choice.survey()
    if as_json:
        found = [dataclasses.asdict(device) for device in survey.found]
        reasons = {"problems": survey.problems, "slower": survey.slower}
        print_json({"devices": found, "chosen": survey.chosen, **reasons})
        return

    # Late: no other command needs rich, and it is slow to import.
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(title, no_wrap=True) for title in ("", "Device", "Kind", "Memory")),
        Column("Hardware", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for device in survey.found:
        details = [device.description, device.driver, ", ".join(device.features)]
        table.add_row(
            "*" if device.name == survey.chosen else "",
            device.name,
            device.kind,
            "unknown" if device.memory is None else f"{device.memory / 2**30:.1f} GiB",
            "\n".join(detail for detail in details if detail),
        )
    Console(markup=False, emoji=False, highlight=False).print(table)
    print(f"\n* {survey.chosen} is used unless --device or GRADLOOM_DEVICE names another.")
    for name, reason in survey.slower.items():
        print(f"\n{name} is passed over. {reason}")
    for name, problem in survey.problems.items():
        print(f"\n{name} cannot start: {problem}")
