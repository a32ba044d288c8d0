"""`gradloom check` passes on sound devices, finds planted faults, and names nobody."""

import getpass
import json
import platform
from pathlib import Path

import hardware
import numpy as np
import planted_faults
import pytest
from command_line import results, run
from conftest import require

from gradloom.backends import choice, selfcheck
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import run_passes
from gradloom.compiler.rewriting import Target
from gradloom.diagnosis import report, supervisor, worker
from gradloom.diagnosis.cases import CASES
from gradloom.diagnosis.comparison import EXACT, MAPS, compare
from gradloom.diagnosis.trial import Trial
from gradloom.graph.node import topological_order
from gradloom.graph.ops import Op


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """A device that is opened now has compiled nothing, and is forgotten afterwards."""
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "_opened", {})
    monkeypatch.setattr(choice, "_current", None)


@pytest.fixture
def plant_in_child(fresh, monkeypatch):
    def plant(fault):
        planting = f"import planted_faults; planted_faults.plant({fault!r}); from gradloom"
        program = supervisor._PROGRAM.replace("from gradloom", planting)
        monkeypatch.setattr(supervisor, "_PROGRAM", program)

    return plant


@pytest.mark.long
def test_every_device_passes(device):
    found = results(f"check --device {device}")
    assert found["passed"] and {x["name"] for x in found["results"]} > set(CASES)
    # A tolerance that a sound device comes near would raise false alarms on another.
    assert all(x["roundings"] <= x["allowed"] / 2 for x in found["results"] if x["allowed"])


@pytest.mark.long
def test_the_cases_reach_every_operation_that_has_a_kernel(fresh, monkeypatch):
    prepare, reached = HOST.prepare, set()

    def record(graph, *, replayed, precision="f32"):
        nodes = graph.nodes()
        returned = [nodes[at] for at in (*graph.outputs, *(at for _, at in graph.updates))]
        reached.update(ops := {x.op for x in nodes})
        for capabilities in hardware.AVX2, hardware.LARGE_CARD:
            lowered = run_passes(returned, ops, Target(capabilities, precision))
            reached.update(x.op for x in topological_order(lowered))
        return prepare(graph, replayed=replayed)

    monkeypatch.setattr(HOST, "prepare", record)
    monkeypatch.setattr(type(HOST), "precisions", ("f32", "bf16", "f16"))
    choice.use_device("reference")
    for name, precision in worker.jobs_for(HOST, ""):
        if name in CASES:
            CASES[name].run(Trial(precision, is_large=True))
    assert set(Op) - reached == set()


@pytest.mark.parametrize(
    ("name", "fault", "case", "precision"),
    [
        ("cpu", "assumes that no value is NaN", "fast maths: NaN and infinity", "f32"),
        ("cpu", "takes <= for <", "fast maths: NaN and infinity", "f32"),
        ("cpu", "compares integers without their sign", "maps: integers and bytes", "f32"),
        ("cpu", "truncates to 16 bits", "maps: rounding and 16-bit types", "f32"),
        ("cpu", "has four good digits in exp", "maps: functions", "f32"),
        ("cpu", "computes in TF32", "products: odd sizes", "f32"),
        ("cpu", "loses a tensor's last element", "attention: causal", "f32"),
        ("vulkan", "loses a tensor's last element", "products: odd sizes", "bf16"),
        ("opencl", "drops barriers", "products: odd sizes", "f16"),
    ],
)
def test_a_planted_fault_is_found(fresh, monkeypatch, name, fault, case, precision):
    require(name)
    planted_faults.plant(fault, monkeypatch.setattr)
    # As in the command, a case goes on if the matrix units' self-check finds the fault first.
    monkeypatch.setattr(selfcheck, "_collected", [])
    assert worker.run_case(CASES[case], precision, is_large=False).status == "wrong"


@pytest.mark.vulkan
def test_a_wrong_number_exits_with_1_though_the_device_is_refused(plant_in_child, tmp_path):
    require("vulkan")
    for entry in (tmp_path / "checks").iterdir():
        entry.unlink()  # the verdict on the sound device
    plant_in_child("computes in TF32")
    code, out, _ = run("check --device vulkan --only", "one token")
    assert code == 1 and "FAILED" in out and "WRONG         packed weights: one token (f32)" in out
    assert "wrong numbers in a check" in " ".join(out.split())


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        ("raises", "error", "Cannot read .../driver.so"),
        ("crashes", "crashed", "exit code 134, after: .../driver.so: abort"),
        pytest.param("hangs", "crashed", "no answer in 60 s", marks=pytest.mark.long),
    ],
)
def test_a_failure_hides_no_other_case(plant_in_child, monkeypatch, fault, status, detail):
    plant_in_child(fault)
    monkeypatch.setattr(supervisor, "_PATIENCE_SECONDS", 60)
    code, out, _ = run("check --device cpu --only norms --json")
    failed, following = json.loads(out)["results"]
    assert (code, failed["status"], following["status"]) == (1, status, "passed")
    assert detail in failed["detail"]


def test_the_report_has_what_a_bug_report_needs_and_no_path(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADLOOM_ENCODER", str(tmp_path))
    code, out, _ = run("check --device cpu --only", "speed: product f32")
    assert code == 0 and "PASSED" in out and "GFLOP/s" in out
    assert all(text in out for text in (np.__version__, "Driver", "lanes=", "GRADLOOM_ENCODER=..."))
    assert tmp_path.name not in out


def test_messages_lose_names_and_folders(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "anns-laptop.example")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ann Lee"))
    text = (
        r"ann@anns-laptop cannot open '/home/Ann Lee/secret/a.cl', C:\Users\x\b.dll, /tmp/ann_1 "
        "or /data/ann/c.so: 1/2 done"
    )
    assert report.anonymous(text) == (
        r"USER@HOST cannot open '.../a.cl', ...\b.dll, .../USER_1 or .../c.so: 1/2 done"
    )


@pytest.mark.parametrize(
    ("got", "right", "tolerance"),
    [
        (np.float32([1, np.nan]), np.float32([1, 2]), MAPS),
        (np.float32([1, 3e38]), np.float32([1, np.inf]), MAPS),
        (np.float32([0, 1e-30]), np.float32([0, 0]), MAPS),
        (np.int32([2**30 + 1]), np.int32([2**30]), MAPS),
        (np.float32([1 + 2**-23]), np.float32([1]), EXACT),
        (np.float32([1]), np.float32([1, 1]), MAPS),
    ],
)
def test_what_no_tolerance_excuses(got, right, tolerance):
    assert compare([right], [right], tolerance, "f32") == (0, None)
    assert "result 1" in compare([right, got], [right, right], tolerance, "f32").fault


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--device gpu", "no device 'gpu'"),
        ("--device opencl:99", "opencl"),
        ("--device reference --only nothing", "No case of reference has 'nothing'"),
    ],
)
def test_a_mistake_exits_with_2(line, message):
    code, out, err = run(f"check {line}")
    assert (code, out) == (2, "") and message in err.partition("Error:")[2]
