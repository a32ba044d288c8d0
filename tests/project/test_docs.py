"""The README and the pages under docs/ stay true: examples run, flags exist, and links lead on."""

import ast
import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer

import gradloom as gl
from gradloom import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = typer.main.get_command(cli._app)
COMMANDS = PROGRAM.commands


def blocks(page, language):
    """The fenced blocks of a page, each with the number of lines before it."""
    text = page.read_text("utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, match.start(1)), match[1]) for match in found]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order as one program. A fragment is fenced as `py` instead."""
    for oracle in re.findall(r"^(?:import|from) (torch|sklearn)", page.read_text("utf-8"), re.M):
        pytest.importorskip(oracle)
    random = np.random.default_rng(0)
    few_images = random.random((128, 28, 28, 1), np.float32), random.integers(10, size=128)
    monkeypatch.setattr(gl.data, "fashion_mnist", lambda: (few_images, few_images))
    monkeypatch.setattr(gl.data, "mnist", lambda: (few_images, few_images))
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("Dear diary, nothing happened today.\n" * 50)
    gl.use_device("reference")
    gl.seed(0)
    names = {"__name__": "example"}
    for lines_before, code in blocks(page, "python"):
        exec(compile("\n" * lines_before + code, str(page), "exec"), names)


@pages_with("sh")
def test_command_lines_parse(page):
    for _, code in blocks(page, "sh"):
        for line in re.findall(
            r"^(?:mpiexec -n \d+ )?gradloom (.*)", code.replace("\\\n", ""), re.MULTILINE
        ):
            name, *arguments = shlex.split(line, comments=True)
            assert COMMANDS[name].make_context(name, arguments).args == []


def test_the_reference_is_current():
    """Writing it also fails on a public name without a docstring."""
    pytest.importorskip("sklearn")
    script = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run: make reference"


def test_every_flag_is_documented():
    page = (ROOT / "docs/command-line.md").read_text("utf-8")
    commands = [PROGRAM, *COMMANDS.values()]
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--")} == set(re.findall(r"--\w[\w-]*", page))


@pages_with("py")
def test_fragments_call_what_exists(page):
    """They need files or the network, so only their calls into gradloom are checked."""
    for _, code in blocks(page, "py"):
        for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
            if re.fullmatch(r"gl(\.\w+)+", name := ast.unparse(call.func)):
                keywords = {keyword.arg: None for keyword in call.keywords}
                inspect.signature(eval(name)).bind(*call.args, **keywords)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
