"""Data-parallel training. Each start of mpiexec makes several runs, because starting is slow."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import training_script
from conftest import require
from small_runs import fit, network, on_reference, problem  # noqa: F401
from training_script import result

import gradloom as gl
from gradloom.tensors.ops.randomness import drawing_for
from gradloom.train.distributed import mpi
from gradloom.train.distributed.processes import Processes, is_first_process

# The variable names the launcher of another MPI than the one beside Python.
MPIEXEC = os.environ.get("MPIEXEC") or shutil.which("mpiexec", path=Path(sys.executable).parent)
MPIEXEC = MPIEXEC or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="It needs the mpi extra."
)


def launch(devices, *runs):
    """One process on each device."""
    command = [MPIEXEC]
    for device in devices:
        command += [
            "-n",
            "1",
            "env",
            f"GRADLOOM_DEVICE={device}",
            *training_script.command(*runs),
            ":",
        ]
    environment = os.environ | {"GRADLOOM_THREADS": "1"}
    return subprocess.run(
        command[:-1], env=environment, capture_output=True, text=True, timeout=900
    )


def assert_matches_one_process(options, count):
    expected = training_script.train(options | {"checkpoint": None, "does": None, "at": None})
    first, *others = (result(options["out"], rank) for rank in range(count))
    for name in "losses", "weights":
        np.testing.assert_allclose(first[name], expected[name], rtol=0, atol=1e-5)
    assert first["history"].keys() == expected["history"].keys()
    for name, values in expected["history"].items():
        np.testing.assert_allclose(first["history"][name], values, rtol=0, atol=1e-5)
    assert all(other | {"device": first["device"]} == first for other in others)
    return np.abs(np.subtract(first["losses"], expected["losses"])).max()


def named(folder, *runs):
    return [options | {"out": folder / str(number)} for number, options in enumerate(runs)]


@needs_mpi
def test_two_processes_match_one(tmp_path):
    """All have dropout and shuffling. A last batch of 5 rows is cut 2 to 3; one of 1 is not cut."""
    runs = named(
        tmp_path,
        {"rows": 53, "validates": True, "metrics": ["accuracy", "f1"], "progress": True},
        {"rows": 49, "validates": True, "metrics": ["accuracy"], "seeds_differ": 1},
        {"rows": 53, "mapped": True, "frozen": True},
        {"rows": 53, "batches": True, "validates": True},
        {"text": True, "rows": 80},
    )
    more = named(
        tmp_path / "more",
        {"batch_norm": True, "rows": 51},
        {"at": 2, "does": "drift", "rank": 1, "rows": 400, "steps": 8},
        {"at": 3, "does": "stop", "rank": 1},
        {"data_differs": 1, "catches": True},
    )
    (tmp_path / "more").mkdir()
    finished = launch(["reference"] * 2, *runs, *more)
    assert finished.returncode == 0, finished.stderr
    for options in runs:
        assert_matches_one_process(options, 2)
    assert finished.stderr.count("epoch 3/3") == 1
    normed, drifted, stopped, refused = ([result(x["out"], rank) for rank in (0, 1)] for x in more)
    assert normed[0] == normed[1] and normed[0]["buffers"]
    assert drifted[0] == drifted[1]
    assert [len(each["losses"]) for each in stopped] == [3, 3]
    assert all("checksum of the data is" in each["error"] for each in refused)


@needs_mpi
def test_an_overflow_in_one_process_makes_all_skip_the_step(tmp_path):
    (options,) = named(tmp_path, {"f16": [7], "rows": 64, "steps": 8, "batch_norm": True})
    finished = launch(["cpu"] * 2, options)
    assert finished.returncode == 0, finished.stderr
    first, second = (result(options["out"], rank) for rank in (0, 1))
    assert first == second and first["updates"] == 6  # one step in each of two epochs is skipped
    assert np.isfinite(first["weights"]).all()


@needs_mpi
def test_a_process_on_cpu_and_one_on_webgpu_match_one(tmp_path):
    require("webgpu")
    gl.use_device("reference")
    (options,) = named(tmp_path, {"rows": 37})
    finished = launch(["cpu", "webgpu"], options)
    assert finished.returncode == 0, finished.stderr
    assert [result(options["out"], rank)["device"][:3] for rank in (0, 1)] == ["cpu", "web"]
    print("The largest difference of a loss:", assert_matches_one_process(options, 2))


@needs_mpi
def test_a_run_goes_on_with_another_number_of_processes(tmp_path):
    (options,) = named(tmp_path, {"rows": 53, "checkpoint": tmp_path / "run", "progress": True})
    training_script.train(options | {"at": 1, "does": "stop"})
    interrupted = launch(["reference"] * 2, options | {"at": 6, "does": "terminate", "rank": 1})
    assert interrupted.returncode != 0
    assert interrupted.stderr.count("Interrupted after step 6, and saved") == 1
    assert launch(["reference"] * 3, options).returncode == 0
    assert result(options["out"])["first_step"] == 6
    assert_matches_one_process(options, 3)


@needs_mpi
@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([{"at": 2, "does": "fail", "rank": 1}], "Process 1 of 2 failed.*\n(.*\n)*.*a bug of the"),
        ([{"at": 2, "does": "die", "rank": 1}], "(?i)killed|signal"),
        ([{}, {"exits": 1}], "Process 1 of 2 has ended"),
        ([{"crashes": [1]}], "data.csv"),  # before it has joined the others
    ],
)
def test_the_failure_of_one_ends_all(runs, message, tmp_path):
    finished = launch(["reference"] * 2, *named(tmp_path, *runs))
    assert finished.returncode != 0
    assert re.search(message, finished.stderr + finished.stdout), finished.stderr


def test_without_mpiexec_there_is_no_mpi(tmp_path):
    environment = os.environ | {"GRADLOOM_DEVICE": "reference"}
    subprocess.run(training_script.command({"out": tmp_path / "out"}), env=environment, check=True)
    assert not result(tmp_path / "out")["has_mpi"] and is_first_process()


def test_mpiexec_without_mpi4py_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert mpi._world.cache_info().currsize == 0 and not is_first_process()
    with pytest.raises(gl.GradloomError, match=r"2 processes.*pip install mpi4py"):
        fit(network(), problem())
    monkeypatch.setenv("GRADLOOM_MPI", "0")
    assert fit(network(), problem())["loss"] and is_first_process()


def test_open_mpis_launcher_with_the_mpich_package_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name])
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    with pytest.raises(gl.GradloomError, match="pip uninstall mpich"):
        fit(network(), problem())


@pytest.mark.parametrize("count", [2, 3, 8])
def test_shares_cover_each_row_once_and_none_is_a_single_row(count):
    for total in range(1, 40):
        shares = []
        for rank in range(count):
            processes = Processes()
            processes.rank, processes.count = rank, count
            shares.append(processes.share(total))
        assert [row for x in shares if not x.is_spare for row in x.rows] == list(range(total))
        assert min(len(x.rows) for x in shares) >= min(total, 2)


def test_a_share_draws_what_the_whole_batch_has_for_its_rows(device):
    def draws(rows):
        sizes = (rows, 5), (rows * 4,), (7,)
        return [gl.random.uniform(size=size) for size in sizes]

    def draws_of_share():
        with drawing_for(range(2, 5), 9):
            return draws(3)

    share = gl.compile(draws_of_share)()
    gl.use_device("reference")
    gl.seed(0)
    by_row, flattened, of_no_row = (draw.numpy() for draw in draws(9))
    for found, expected in zip(share, [by_row[2:5], flattened[8:20], of_no_row], strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)


def test_shares_of_a_batch_too_large_for_one_process_draw_different_numbers():
    def draw(start):
        gl.seed(0)
        with drawing_for(range(start, start + 2), 2**30):
            return gl.random.uniform(size=(2, 4)).numpy()

    assert not np.isin(draw(0), draw(2)).any()
