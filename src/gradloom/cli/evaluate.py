"""`gradloom evaluate`."""

from typing import Any

from gradloom.cli.flags import EvaluateFlags
from gradloom.cli.kinds import kind_of, load_model
from gradloom.cli.options import start_device
from gradloom.cli.output import print_results, tell
from gradloom.train.metrics.reports import ClassificationReport


def evaluate(flags: EvaluateFlags) -> None:
    """Measure a model on data that has the true answers."""
    device = start_device(flags.device)
    model = load_model(flags)
    evaluation = kind_of(flags, model).evaluation(flags, model)
    tell(f"Evaluated on {evaluation.subject}.")
    results: dict[str, Any] = {"device": device.name, **evaluation.scores}
    if evaluation.classes is not None:
        if flags.json:
            results["classes"] = _class_rows(evaluation.classes)
        else:
            print(f"{evaluation.classes}\n")
    print_results(results, as_json=flags.json)


def _class_rows(report: ClassificationReport) -> list[dict[str, Any]]:
    columns = {x: getattr(report, x).tolist() for x in ("precision", "recall", "f1", "support")}
    return [
        {"label": label, **{name: values[row] for name, values in columns.items()}}
        for row, label in enumerate(report.labels)
    ]
