"""`gl.export_web`: writes the plan, the weights, the JavaScript module and a page that tries it."""

import base64
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.formats.atomic import replacing
from gradloom.formats.web.pages import as_json, assemble, bundle
from gradloom.formats.web.plans import compile_for_web
from gradloom.formats.web.tasks import task_of
from gradloom.nn.module import Module, evaluating

_HERE = Path(__file__).parent
_FILES = ("model.json", "weights.bin", "gradloom.js", "index.html")
_OPENING = b'{"gradloom_web":'  # of each model.json that we write

# Weights up to this size are also inside the page, which then opens without a server.
MOST_INLINE_BYTES = 100 * 2**20


def export_web(
    model: Module, folder: str | os.PathLike[str], example: Any = None, *, title: str | None = None
) -> None:
    """Write `model`, in eval mode and with its preprocessing, as a folder that runs in a browser.

    `example` is a batch of its input, or a tuple of batches. Only a model without preprocessing
    may need one.
    """
    if not isinstance(model, Module):
        raise UsageError(f"gl.export_web takes an nn.Module, but got {type(model).__name__}.")
    folder = Path(folder)
    _require_free(folder)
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # No file takes its place until all are written, so a full disk leaves an earlier export.
        with contextlib.ExitStack() as stack:
            for name, parts in zip(_FILES, contents, strict=True):
                with stack.enter_context(replacing(folder / name)).open("wb") as file:
                    file.writelines(parts)
    except OSError as error:
        raise UsageError(
            f"Could not write to {folder}: {error.strerror}. Choose another folder."
        ) from error


def _require_free(folder: Path) -> None:
    """An earlier export may be replaced, but not a user's own files of the same names."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"A web export is a folder, but {folder} is a file. Choose another name.")
    with contextlib.suppress(OSError), (folder / _FILES[0]).open("rb") as file:
        if file.read(len(_OPENING)) == _OPENING:
            return
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise UsageError(
            f"{folder} has its own {taken[0]}, which the export would replace. Choose another "
            "folder, or move that file away."
        )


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
