"""Prints the figures as Markdown."""

import platform
from pathlib import Path

from gradloom.backends.host import total_host_memory, usable_cores

COLUMNS = [
    "Workload",
    "Batch",
    "Precision",
    "Side",
    "ms a step",
    "Speed-up over eager",
    "Over the fastest peer",
    "First step, empty cache (s)",
    "Warm cache (s)",
    "Peak host MiB",
    "Peak device MiB",
    "`fit` epoch over bare steps",
    "Error in losses; gradients",
]


def describe_host():
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(": ")[2] if names else processor
    return (
        f"{processor}, {usable_cores()} cores, {total_host_memory() / 2**30:.0f} GiB; "
        f"{platform.system()} {platform.machine()}; Python {platform.python_version()}"
    )


def print_cells(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(columns):
    print()
    print_cells(columns)
    print_cells(["---"] * len(columns))


def print_start(host):
    print(f"Host: {host}.")
    print_header(COLUMNS)


def _verdict(row):
    notes = []
    if "true_losses" in row and row["precision"] == "f32":
        error = row.get("gradient_error")
        notes.append(f"the oracle; {error:.0e} from float64" if error else "the oracle")
    elif "agrees" in row:
        notes.append(f"{row['loss_error']:.0e}; {row['gradient_error']:.0e}")
        for peer, (name, ratio) in row.get("against_peers", {}).items():
            notes.append(f"at worst {ratio:.2f} times that of {peer.partition(',')[0]} ({name})")
        if not row["agrees"]:
            notes.append(f"**disagrees, so the time does not count** ({row['worst_gradient']})")
    elif "milliseconds" in row:
        notes.append("unchecked")
    if row.get("lacks_precision"):
        notes.append(f"computed in f32, for want of {row['precision']} kernels")
    if row.get("is_emulated"):
        notes.append("a software GPU, so the time means nothing")
    if "error" in row:
        notes.append(f"**failed: {row['error']}**")
    return ", ".join(notes)


def print_row(row):
    def figure(name, form, unit=1):
        return "" if row.get(name) is None else format(row[name] / unit, form)

    def start(name):
        return figure(name, ".2f") + ("†" if name in row and row["started_with"] else "")

    epoch = f"{row['fit_ratio']:.2f} ({row['epoch_seconds']:.3g} s)" if "fit_ratio" in row else ""
    print_cells(
        [
            row["workload"],
            row["batch"],
            row["precision"],
            row["side"],
            figure("milliseconds", ".4g"),
            figure("speedup_over_eager", ".2f"),
            figure("speedup_over_fastest", ".2f"),
            start("start_seconds"),
            start("warm_start_seconds"),
            figure("peak_host_bytes", ".0f", 2**20),
            figure("peak_device_bytes", ".0f", 2**20),
            epoch,
            _verdict(row),
        ]
    )


def print_notes(rows):
    if most := max(row["started_with"] for row in rows):
        print(f"\n† Under contention for the CPU: up to {most + 1} sides started at once.")


def print_sides(rows):
    print_header(["Side", "Precision", "Hardware", "Software", "Settings"])
    described = {(row["side"], row["precision"]): row for row in rows if "software" in row}
    for key, row in described.items():
        print_cells([*key, row["hardware"], row["software"], row["settings"]])
