"""`gl.export_web`: writes the plan, the weights, the JavaScript module and a page that tries it."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.formats.web import first_release
from gradloom.formats.web.pages import as_json, assemble, bundle
from gradloom.formats.web.plans import compile_for_web
from gradloom.formats.web.tasks import task_of
from gradloom.nn.module import Module, evaluating
from gradloom.outputs import FolderKind, writing

_HERE = Path(__file__).parent
_FILES = ("model.json", "weights.bin", "gradloom.js", "index.html")
WEB_EXPORT = FolderKind(
    name="web export",
    members="|".join(map(re.escape, _FILES)),
    index="model.json",
    shares_folder=True,
    is_intact=first_release.is_of_export,
    resembles=lambda path: True,
)

# Weights up to this size are also inside the page, which then opens without a server.
MOST_INLINE_BYTES = 100 * 2**20


def export_web(
    model: Module,
    folder: str | os.PathLike[str],
    example: Any = None,
    *,
    title: str | None = None,
    force: bool = False,
) -> None:
    """Write `model`, in eval mode and with its preprocessing, as a folder that runs in a browser.

    `example` is a batch of its input, or a tuple of batches. Only a model without preprocessing
    may need one. Only an unchanged earlier export is replaced, unless `force` is given.
    """
    if not isinstance(model, Module):
        raise UsageError(f"gl.export_web takes an nn.Module, but got {type(model).__name__}.")
    folder = Path(folder)
    task = task_of(model, example)
    with evaluating(model):
        plan, weights = compile_for_web(task.function, task.arguments)
    parameters = sum(parameter.size for parameter in model.parameters())
    description = as_json(
        {"gradloom_web": 1, "parameters": parameters, "task": task.description, "plan": plan}
    )
    contents: list[Sequence[Any]] = [
        [description.encode()],
        weights,
        [bundle(_HERE / "module" / "gradloom.js").encode()],
        [_page(title or folder.resolve().name, description, weights)],
    ]
    with writing(folder, WEB_EXPORT, force=force) as temporary:
        for name, parts in zip(_FILES, contents, strict=True):
            with (temporary / name).open("wb") as file:
                file.writelines(parts)


def _page(title: str, description: str, weights: list[Array]) -> bytes:
    is_inline = sum(page.nbytes for page in weights) <= MOST_INLINE_BYTES
    data = {"description": description}
    if is_inline:
        data["weights"] = base64.b64encode(b"".join(page.data for page in weights)).decode()
    return assemble(
        _HERE / "page" / "index.html",
        title=title,
        styles=[_HERE / "page" / "page.css"],
        script=bundle(_HERE / "page" / "page.js"),
        data=data,
        may_connect=not is_inline,
    )
