"""What a stranger installs works outside the checkout. These need pip's index, and take minutes."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
MOST_BYTES = 500 * 10**6
# They use every library that the command line, the readers and the writers depend on.
TESTS_OF_LIBRARIES = [
    "cli_tables",
    "convert",
    "model_file",
    "pictures",
    "table_formats",
    "tokenizers",
]
TYPED_PROGRAM = """
import gradloom as gl

reveal_type(gl.ones(2).sum(axis=0))
reveal_type(gl.load("model.safetensors"))
reveal_type(gl.Watch())
"""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["GRADLOOM_TEST_DEVICES"] = environment["GRADLOOM_DEVICE"] = "cpu"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment, in a folder that commands also run in."""

    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "environment", folder=folder)
        self.programs = folder / "environment" / ("Scripts" if os.name == "nt" else "bin")

    def run(self, program, *arguments):
        return run(self.programs / program, *arguments, folder=self.folder)

    def size(self):
        return sum(path.lstat().st_size for path in self.programs.parent.rglob("*"))

    def assert_works(self):
        rows = "".join(f"{n},{'small' if n < 50 else 'large'}\n" for n in range(100))
        (self.folder / "sizes.csv").write_text("metres,size\n" + rows.replace(",", ".5,"))
        self.run("gradloom", "train", "sizes.csv", "--target", "size", "--out", "model")
        answers = self.run("gradloom", "predict", "model", "sizes.csv").splitlines()
        assert "small" in answers[1] and "large" in answers[-1]
        assert self.run("gradloom", "demo", "--steps", "20").startswith("The ")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_has_every_file_of_the_package(wheel):
    tracked = run("git", "ls-files", "gradloom", folder=ROOT / "src").splitlines()
    assert "gradloom/py.typed" in tracked
    with zipfile.ZipFile(wheel) as archive:
        assert set(tracked) <= set(archive.namelist())


def test_the_wheel_installs_small_and_typed_and_works(wheel, tmp_path):
    environment = Environment(tmp_path)
    empty = environment.size()
    environment.run("pip", "install", "--only-binary", ":all:", wheel)
    added = environment.size() - empty
    print(f"The base install adds {added / 1e6:.0f} MB.")
    assert added < MOST_BYTES
    environment.assert_works()

    environment.run("pip", "install", "mypy")
    revealed = environment.run("mypy", "--strict", "-c", TYPED_PROGRAM).splitlines()
    assert [line.rpartition(".")[2] for line in revealed[:3]] == ['Tensor"', 'Module"', 'Watch"']


def test_a_git_url_works_with_the_oldest_dependencies(tmp_path):
    """It takes the last commit, and not what has changed since."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    environment = Environment(tmp_path)
    environment.run("pip", "install", f"git+{ROOT.as_uri()}", "pytest", *oldest)
    environment.assert_works()
    environment.run("pytest", *(ROOT / f"tests/test_{name}.py" for name in TESTS_OF_LIBRARIES))
