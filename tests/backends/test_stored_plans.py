"""Plans on disk: a warm start plans nothing, and nothing that changes a plan goes unnoticed."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal

import gradloom as gl
from gradloom.backends import compiled, plain_data, stored_plans, tuning
from gradloom.backends.choice import current_device
from gradloom.compiler.pipeline import make_plan
from gradloom.render import nvptx

X = normal(5, 7)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.delenv("GRADLOOM_VERIFY")
    # The source may be edited while the tests run.
    monkeypatch.setattr(stored_plans, "_compiler_version", lambda _: "a version")
    return tmp_path


def run(function=lambda x: x + 1, *arrays, on=None, **options):
    """The result, and whether a plan was made for it."""
    with (
        hardware.using(on or hardware.cpu(1)),
        mock.patch.object(compiled, "make_plan", wraps=make_plan) as planner,
    ):
        return gl.compile(function, **options)(*arrays or [X]).numpy(), planner.called


def test_a_stored_plan_gives_the_same_results_and_errors(device):
    def lookup(table, ids):
        return (table[ids] * 2).sum(0)

    results = [run(lookup, X, np.array([4, 1]), on=current_device()) for _ in range(2)]
    assert [planned for _, planned in results] == [device != "reference", False]
    assert_close(results[1][0], 2 * (X[4] + X[1]), 1e-6)
    with pytest.raises(gl.GradloomError, match="Index 5"):
        run(lookup, X, np.array([5, 1]), on=current_device())


def test_a_loop_runs_from_its_stored_plan():
    def running_sums(x):
        return gl.scan(lambda total, row: (total + row, total + row), x[0] * 0, x)[1]

    run(running_sums)
    result, planned = run(running_sums)
    assert not planned
    assert_close(result, X.cumsum(0), 1e-6)


def test_constants_that_python_takes_for_equal_have_plans_of_their_own():
    for number in (0.0, -0.0, np.nan, -np.nan):
        for is_new in (True, False):
            result, planned = run(lambda x, number=number: gl.where(x > 9, x, number))
            assert planned == is_new
            assert result.tobytes() == np.full(X.shape, number, np.float32).tobytes()
    values = [0.0, -0.0, 0, False, None, (0,), [0], b"0", "0", "30", frozenset([0]), range(1)]
    assert len({json.dumps(plain_data.encode(value)) for value in values}) == len(values)


def test_other_capabilities_or_settings_get_another_plan(monkeypatch):
    assert run()[1] and not run()[1]
    assert run(on=hardware.cpu(2))[1]
    assert run(on=hardware.cpu(1, lanes=2))[1]
    for name in ("GRADLOOM_POISON", "GRADLOOM_TUNE", "GRADLOOM_A_LATER_SETTING"):
        with mock.patch.dict(os.environ, {name: "1"}):
            assert run()[1]
    monkeypatch.setattr(compiled.CompiledDevice, "precisions", ("bf16", "f32"))
    assert run(precision="bf16")[1]
    monkeypatch.setattr(compiled.CompiledDevice, "dialect", lambda _: "another")
    assert run()[1]


def test_a_plan_goes_with_the_tuning_that_it_was_made_from(own_cache, monkeypatch):
    monkeypatch.setenv("GRADLOOM_TUNE", "1")
    monkeypatch.setattr(tuning, "_MOST_VARIANTS", 2)
    product = (lambda x: x @ x), normal(70, 70)
    assert run(*product)[1] and not run(*product)[1]
    shutil.rmtree(own_cache / "tuning")
    assert run(*product)[1] and any((own_cache / "tuning").iterdir())


def test_debugging_settings_show_the_same_with_a_stored_plan(own_cache, monkeypatch, capsys):
    monkeypatch.setenv("GRADLOOM_VERBOSE", "1")
    run()
    cold = capsys.readouterr().err
    monkeypatch.setenv("GRADLOOM_KERNELS", str(own_cache / "sources"))
    assert not run()[1]
    assert capsys.readouterr().err == cold != ""
    assert "fadd" in next((own_cache / "sources").iterdir()).read_text()
    monkeypatch.setenv("GRADLOOM_VERBOSE", "2")
    run()
    assert "after simplify" in capsys.readouterr().err
    monkeypatch.delenv("GRADLOOM_VERBOSE")
    monkeypatch.setenv("GRADLOOM_VERIFY", "1")
    assert run()[1] and run()[1]


def test_a_damaged_plan_is_made_again_and_lost_kernels_need_no_plan(own_cache):
    run()
    (entry,) = (own_cache / "plans").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert run()[1]
    shutil.rmtree(own_cache / "kernels")
    result, planned = run()
    assert not planned and np.array_equal(result, X + 1)


def test_all_that_a_launch_needs_survives_storing():
    def launched(kernel):
        return (
            kernel.name,
            kernel.grid,
            kernel.threads,
            kernel.parameters,
            nvptx.shared_bytes(kernel),
        )

    plan = make_plan(hardware.workload("mlp", "bf16"), hardware.LARGE_CARD, "bf16")
    stored = plain_data.decode(json.loads(json.dumps(plain_data.encode(plan))))
    assert [*map(launched, stored.kernels)] == [*map(launched, plan.kernels)]
    assert dataclasses.replace(stored, kernels=plan.kernels) == plan
    with pytest.raises(ValueError, match="no part of a plan"):
        plain_data.decode({"subprocess:Popen": []})


def test_an_edit_of_the_compiler_is_noticed_even_while_it_runs(tmp_path):
    copy = shutil.copytree(Path(gl.__file__).parent, tmp_path / "checkout" / "gradloom")
    edited = copy / "kernel" / "elementwise.py"
    edit = "\nfrom gradloom.kernel import maths\nmaths.exp.__code__ = (lambda x: x).__code__\n"
    program = (
        "import sys, gradloom as gl, gradloom.compiler.pipeline; "
        "sys.argv[2:] and open(sys.argv[1], 'a').write(sys.argv[2]); "
        "print(gl.exp(gl.tensor(0.0)).item())"
    )

    def exp_of_zero(*arguments):
        variables = os.environ | {"PYTHONPATH": str(copy.parent), "GRADLOOM_DEVICE": "cpu"}
        command = [sys.executable, "-c", program, *arguments]
        return float(subprocess.check_output(command, env=variables))

    assert exp_of_zero() == 1 and any((tmp_path / "plans").iterdir())
    assert exp_of_zero(edited, edit) == 1  # this process has the old code
    assert exp_of_zero() == 0
