"""What a stranger installs works outside the checkout. These need pip's index, and take minutes."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
MOST_BYTES = 500 * 10**6
# The newest that every dependency has wheels for. micromamba fetches each from conda-forge.
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.15"
FIRST_USE = "project/test_first_use.py"
# They use every library that the command line, the readers and the writers depend on.
TESTS_OF_LIBRARIES = [
    "cli/test_cli_tables.py",
    "cli/test_convert.py",
    "data/test_data.py",
    "data/test_pictures.py",
    "data/test_table_formats.py",
    "data/test_tokenizers.py",
    "formats/test_model_file.py",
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

    def __init__(self, python, folder):
        self.folder = folder
        run(python, "-m", "venv", "environment", folder=folder)
        self.programs = folder / "environment" / ("Scripts" if os.name == "nt" else "bin")

    def run(self, program, *arguments):
        return run(self.programs / program, *arguments, folder=self.folder)

    def size(self):
        return sum(path.lstat().st_size for path in self.programs.parent.rglob("*"))

    def assert_works(self):
        assert self.run("gradloom", "--version").startswith("gradloom ")
        installed = self.run("pip", "list", "--format=freeze").splitlines()
        assert not any(line.startswith("torch==") for line in installed)
        place = self.run("python", "-c", "import gradloom; print(gradloom.__file__)")
        assert Path(place.strip()).resolve().is_relative_to(self.folder.resolve())
        self.run("pip", "install", "pytest")
        outcome = self.run("pytest", "-m", "long", ROOT / "tests" / FIRST_USE).splitlines()[-1]
        assert "passed" in outcome and "skipped" not in outcome


@pytest.fixture(scope="module", params=[OLDEST_PYTHON, NEWEST_PYTHON])
def python(request, tmp_path_factory):
    if request.param == "{}.{}".format(*sys.version_info):
        return sys.executable
    if not shutil.which("micromamba"):
        pytest.skip(f"Python {request.param} is installed with micromamba, which is not here.")
    folder = tmp_path_factory.mktemp("python")
    options = "create --yes --prefix ./python --override-channels --channel conda-forge"
    run("micromamba", *options.split(), f"python={request.param}", folder=folder)
    return folder / "python" / ("python.exe" if os.name == "nt" else "bin/python")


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


def test_the_wheel_installs_small_and_typed_and_works(python, wheel, tmp_path):
    environment = Environment(python, tmp_path)
    empty = environment.size()
    environment.run("pip", "install", "--only-binary", ":all:", wheel)
    added = environment.size() - empty
    print(f"The base install adds {added / 1e6:.0f} MB.")
    assert added < MOST_BYTES
    environment.assert_works()

    environment.run("pip", "install", "mypy")
    revealed = environment.run("mypy", "--strict", "-c", TYPED_PROGRAM).splitlines()
    assert [line.rpartition(".")[2] for line in revealed[:3]] == ['Tensor"', 'Module"', 'Watch"']


def test_a_git_url_works(python, tmp_path):
    """It takes the last commit, and not what has changed since."""
    environment = Environment(python, tmp_path)
    environment.run("pip", "install", f"git+{ROOT.as_uri()}")
    environment.assert_works()


@pytest.mark.parametrize("python", [OLDEST_PYTHON], indirect=True)
def test_the_oldest_dependencies_work(python, wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    environment = Environment(python, tmp_path)
    environment.run("pip", "install", wheel, *oldest)
    environment.assert_works()
    environment.run("pytest", *(ROOT / "tests" / name for name in TESTS_OF_LIBRARIES))
