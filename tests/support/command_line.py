"""Runs `gradloom` in the test's own process, or in a real one."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
from collections import namedtuple

import pytest

import gradloom as gl
from gradloom.cli import main

Result = namedtuple("Result", "code out err")


def run(line, *more):
    """`more` is for arguments with spaces in them."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main([*line.split(), *more])
    return Result(stop.value.code, out.getvalue(), err.getvalue())


def succeed(line, *more):
    result = run(line, *more)
    assert result.code == 0, result.err
    return result


def results(line, *more):
    return json.loads(succeed(f"{line} --json", *more).out)


def predictions(line, *more):
    return list(csv.DictReader(io.StringIO(succeed(f"predict {line}", *more).out)))


def column(rows, name, kind=str):
    return [kind(row[name]) for row in rows]


def assert_refused(line, message, folder):
    """With exit code 2, before any training, and with every file in `folder` as it was."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    result = run(line)
    assert (result.code, result.out) == (2, "")
    assert message in result.err and "Training" not in result.err
    assert contents() == before


@contextlib.contextmanager
def working_in(folder):
    gl.use_device("reference")
    with contextlib.chdir(folder):
        yield folder


def start(*arguments, launcher=(), **options):
    """A real Python process."""
    return subprocess.Popen(
        [*launcher, sys.executable, *arguments],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        text=True,
        env={**os.environ, "GRADLOOM_DEVICE": "reference"},
    )


def python(*arguments, **options):
    process = start(*arguments, **options)
    out, err = process.communicate()
    return Result(process.returncode, out, err)
