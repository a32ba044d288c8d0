"""Writes reference.md from the public names' signatures and docstrings: `make reference`."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path

import gradloom as gl

PAGE = Path(__file__).with_suffix(".md")

_OPENING = """\
# Reference

Every public name, with the first paragraph of its docstring; `help()` shows the rest. These names
keep working in later releases, as do the methods and fields that the other pages describe. Whatever
else can be imported is internal, and may change. `make reference` writes this page.
"""

# Each package, what the docs call it, and the pages that explain it.
_PACKAGES = [
    ("gradloom", "gl", ["training", "tensors", "model-files", "language-models"]),
    ("gradloom.random", "gl.random", ["operations"]),
    ("gradloom.fft", "gl.fft", ["operations"]),
    ("gradloom.nn", "nn", ["layers"]),
    ("gradloom.nn.functional", "nn.functional", ["layers"]),
    ("gradloom.nn.init", "nn.init", ["layers"]),
    ("gradloom.optim", "optim", ["optimizers"]),
    ("gradloom.optim.lr_scheduler", "optim.lr_scheduler", ["optimizers"]),
    ("gradloom.data", "gl.data", ["tables", "pictures", "text"]),
    ("gradloom.models", "gl.models", ["layers", "language-models"]),
    ("gradloom.callbacks", "gl.callbacks", ["training"]),
    ("gradloom.metrics", "gl.metrics", ["training"]),
    ("gradloom.sklearn", "gl.sklearn", ["scikit-learn"]),
]

# gradloom makes these, and a program only reads them, so their constructors are not public.
_RESULTS = {
    *("ArrayPreprocessing", "ClassificationReport", "GradloomError", "RegressionReport", "Run"),
    *("Steps", "TablePreprocessing", "Tensor"),
}

# The public methods and properties, under the class that brings them in.
_MEMBERS = {
    "Tensor": "numpy item tolist detach astype",
    "Checkpoint": "load_weights",
    "Watch": "close",
    "Buffer": "assign",
    "Parameter": "assign",
    "Module": "forward parameters named_parameters buffers named_buffers children named_children "
    "modules named_modules state_dict load_state_dict train eval freeze unfreeze requires_grad_ "
    "apply",
    "Sequential": "append extend insert pop",
    "Optimizer": "minimize step lr parameters add_param_group state_dict load_state_dict "
    "state_names update check_settings",
    "LRScheduler": "step get_lr get_last_lr state_dict load_state_dict",
    "Preprocessing": "inputs answers probabilities",
    "Tokenizer": "encode decode vocab_size",
    "CharacterTokenizer": "from_text",
    "SubwordTokenizer": "from_text from_file",
    "WordTokenizer": "from_text encode_padded",
    "Callback": "on_start on_steps on_epoch_end on_end state_dict load_state_dict",
    "Run": "stop",
}


def page() -> str:
    sections = [_OPENING]
    for package, title, topics in _PACKAGES:
        module = importlib.import_module(package)
        found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        entries = {name: value for name, value in found.items() if not inspect.ismodule(value)}
        links = ", ".join(f"[{topic}.md]({topic}.md)" for topic in topics)
        sections.append(f"## {title}\n\nExplained in {links}.\n")
        if module is gl:  # its hundred operations would bury the rest
            on_tensors = {name: x for name, x in entries.items() if ".tensors." in x.__module__}
            sections.append(_table({n: x for n, x in entries.items() if n not in on_tensors}))
            sections += ["### Tensors\n", _table(on_tensors)]
        else:
            sections.append(_table(entries))
    return "\n".join(sections)


def _table(entries: dict[str, object]) -> str:
    rows = (row for name, value in entries.items() for row in _rows(name, value))
    cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "| Name | Meaning |\n|---|---|\n" + "".join(f"| `{a}` | {b} |\n" for a, b in cells)


def _rows(name: str, value: object) -> Iterator[tuple[str, str]]:
    yield name + ("" if name in _RESULTS else _signature(value)), _summary(name, value)
    for member in _MEMBERS.get(name, "").split():
        part = getattr(value, member)
        yield f"{name}.{member}{_signature(part)}", _summary(f"{name}.{member}", part)


def _signature(value: object) -> str:
    """Without types, which an editor shows better."""
    if isinstance(value, property):
        return ""
    if inspect.isclass(value):
        if value.__init__ is object.__init__:
            return "()"
        value = value.__init__
    parameters = inspect.signature(value).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def _summary(name: str, value: object) -> str:
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # as a dataclass makes up
        raise ValueError(f"{name} is public, so it needs a docstring.")
    return " ".join(value.__doc__.strip().split("\n\n")[0].split())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
