"""The model's layers, as the page lists them."""

from typing import Any

from gradloom.errors import UsageError
from gradloom.models.summary import summary
from gradloom.nn.module import Module
from gradloom.train.named import Keywords
from gradloom.watch.examples import ExampleSource


def layers_of(model: object, examples: ExampleSource) -> dict[str, Any] | None:
    if not isinstance(model, Module):
        return None
    try:
        inputs, _ = examples.pick(examples.spread(1))
    except UsageError:  # the predictions say why; the layers only lack their shapes
        found = summary(model)
    else:
        example = inputs if len(inputs) > 1 else inputs[0]
        found = summary(model, None if isinstance(inputs, Keywords) else example)
    inner = [row for row in found.rows if row.depth]
    rows = [
        {
            "name": row.name.rpartition(".")[2],
            "type": row.type,
            "depth": max(row.depth - 1, 0),
            "arguments": ", ".join(f"{name}={x!r}" for name, x in row.arguments.items()),
            "shape": row.output_shape and row.output_shape[1:],
            "parameters": row.parameters,
        }
        for row in inner or found.rows
    ]
    return {"rows": rows, "parameters": found.parameters, "trainable": found.trainable}
