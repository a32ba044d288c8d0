"""Naming and choosing devices, broken drivers, running out of memory, the cache, and fork."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import types
from types import SimpleNamespace
from unittest import mock

import fake_backends
import hardware
import numpy as np
import pytest
from command_line import succeed
from conftest import DEVICES, require
from hardware import using
from oracle import assert_close, normal

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice, compiled, optimiser, probe, speed
from gradloom.backends.opening import open_device
from gradloom.errors import DeviceError, OutOfMemoryError

MEBIBYTE = 2**20


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Call it with the fake back ends, as if a new process had started on that machine."""
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.delenv("GRADLOOM_DEVICE", raising=False)
    for name, module in fake_backends.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(speed, "layer_seconds", fake_backends.layer_seconds)
    installing = "import fake_backends; fake_backends.install(); from gradloom"
    monkeypatch.setattr(probe, "_PROGRAM", probe._PROGRAM.replace("from gradloom", installing))

    def start(**backends):
        monkeypatch.setenv("FAKE_BACKENDS", json.dumps(backends))
        monkeypatch.setattr(choice, "_opened", {})
        monkeypatch.setattr(choice, "_current", None)

    return start


def chosen():
    return choice.current_device().info.name


def without_probes():
    return mock.patch.object(choice, "Probe", side_effect=AssertionError("probed"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu", "no device 'gpu'. The names are cpu, cuda"),
        ("CUDA", "Did you mean 'cuda'"),
        ("cuda:-1", "no device 'cuda:-1'"),
        ("cpu:1", "no device 'cpu:1'"),
        ("", "no device ''"),
        (0, "no device 0"),
        ("cuda", "No driver was found"),
        ("webgpu:3", "no device webgpu:3: webgpu has webgpu:0, webgpu:1, webgpu:2 here"),
        ("webgpu:1", "webgpu:1 cannot start: the driver is confused"),
        ("webgpu:2", "webgpu:2 cannot start: the driver is confused"),
        ("opencl", "opencl:0 cannot start: the driver is confused"),
    ],
)
def test_a_device_that_cannot_start_is_an_error_and_changes_nothing(machine, name, message):
    machine(webgpu=["discrete", "discrete:raises", "discrete:is lost"], opencl="raises")
    assert gl.use_device("webgpu").name == "webgpu:0"
    with pytest.raises(DeviceError, match=message):
        gl.use_device(name)
    assert chosen() == "webgpu:0"


def test_a_device_named_from_outside_is_never_replaced(machine, monkeypatch):
    machine(webgpu=["software"])
    monkeypatch.setenv("GRADLOOM_DEVICE", "cuda")
    with pytest.raises(DeviceError, match="No driver"):
        gl.tensor([1.0]) + 1
    monkeypatch.setenv("GRADLOOM_DEVICE", "webgpu")
    assert chosen() == "webgpu:0"


@pytest.mark.parametrize(
    ("backends", "best"),
    [
        ({"cuda": ["integrated"], "webgpu": ["discrete"], "opencl": ["discrete"]}, "cuda:0"),
        ({"webgpu": ["integrated"], "opencl": ["integrated", "discrete"]}, "opencl:1"),
        ({"webgpu": ["software", "integrated"], "opencl": ["integrated"]}, "webgpu:1"),
        ({"vulkan": ["discrete"], "webgpu": ["discrete"], "opencl": ["discrete"]}, "vulkan:0"),
        ({"vulkan": ["integrated"], "webgpu": ["discrete", "integrated"]}, "webgpu:0"),
        ({"vulkan": ["software"], "webgpu": ["software"], "opencl": ["software"]}, "cpu"),
    ],
)
def test_the_order_of_automatic_choice(machine, backends, best):
    machine(**backends)
    assert chosen() == best
    machine(**backends)
    with without_probes():
        assert chosen() == best


def test_cpu_is_preferred_to_an_integrated_gpu_that_was_timed_as_slower(machine):
    machine(vulkan=["integrated:is slow"])
    assert chosen() == "cpu"
    machine(vulkan=["integrated"])  # it is not timed again
    assert "vulkan:0 is passed over. It is slower than cpu" in (out := succeed("devices").out)
    assert "50.0 ms against 20.0" in out and "* cpu is used" in out
    assert gl.use_device("vulkan").name == "vulkan:0"
    machine(vulkan=["integrated"], opencl=["integrated"])  # another driver may do better
    assert choice.survey().chosen == "opencl:0"


def test_a_remembered_choice_expires_and_notices_new_driver_settings(machine, monkeypatch):
    machine()
    assert chosen() == "cpu"
    for change in [
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="changed"),
        mock.patch.object(choice, "_CHOICE_SECONDS", 0),
    ]:
        machine()
        with change, without_probes(), pytest.raises(AssertionError, match="probed"):
            chosen()


def test_a_gpu_that_once_worked_and_now_cannot_start_is_passed_over(machine):
    machine(cuda=["discrete"])
    assert chosen() == "cuda:0"
    machine(cuda=["discrete:raises"], opencl=["discrete"])
    with pytest.warns(UserWarning, match="Passing over cuda:0 for opencl:0"):
        assert chosen() == "opencl:0"


def test_broken_drivers_do_not_stop_the_others(machine):
    machine(cuda="crashes", webgpu="raises", opencl=["discrete:crashes", "integrated"])
    survey = choice.survey()
    assert survey.chosen == "opencl:1"
    assert [info.name for info in survey.found] == ["opencl:1", "cpu", "reference"]
    assert "crashed" in survey.problems["cuda"] and "crashed" in survey.problems["opencl:0"]
    assert "the driver is confused" in survey.problems["webgpu"]


@pytest.mark.parametrize(
    ("name", "value"), [("frozen", True), ("executable", __file__), ("executable", None)]
)
def test_a_frozen_program_starts_no_copy_of_itself(machine, monkeypatch, name, value):
    machine(cuda="raises", webgpu=["discrete:miscompiles", "discrete"])
    monkeypatch.setattr(sys, name, value, raising=False)
    with mock.patch.object(subprocess, "Popen", side_effect=AssertionError("started")):
        survey = choice.survey()
    assert survey.chosen == "webgpu:1" and survey.broken == ["cuda", "webgpu:0"]
    assert "the driver is confused" in survey.problems["cuda"]


def impatient_with(name):
    class Impatient(probe.Probe):
        def result(self):
            with mock.patch.object(probe, "_PATIENCE_SECONDS", 0 if self._name == name else 60):
                return super().result()

    return mock.patch.object(choice, "Probe", Impatient)


def test_a_driver_that_hangs_stops_no_other_and_delays_only_two_starts(machine):
    for _ in range(2):
        machine(cuda="hangs", webgpu=["integrated"])
        with impatient_with("cuda"), pytest.warns(UserWarning, match="over cuda .*no answer in"):
            assert chosen() == "webgpu:0"
    machine(cuda="hangs", webgpu=["integrated"])
    with without_probes():
        assert chosen() == "webgpu:0"


@pytest.mark.parametrize("slow", ["cuda", "cuda:0"], ids=["to list", "to open"])
def test_a_gpu_that_was_once_too_slow_is_found_by_the_next_process(machine, slow):
    machine(cuda="hangs" if slow == "cuda" else ["discrete:hangs"])
    with impatient_with(slow), pytest.warns(UserWarning, match="no answer in"):
        assert chosen() == "cpu"
    machine(cuda=["discrete"])
    assert chosen() == "cuda:0"


def test_a_device_that_miscompiles_is_reported_remembered_and_passed_over(machine):
    machine(cuda=["discrete:miscompiles"], webgpu=["integrated"])
    with pytest.warns(UserWarning, match=r"over cuda:0 for webgpu:0.*wrong numbers.*1\.0e-02"):
        assert chosen() == "webgpu:0"
    machine(cuda=["discrete"])
    assert "wrong numbers" in choice.survey().problems["cuda:0"]
    assert gl.use_device("cuda").name == "cuda:0"  # naming it has it checked again


@pytest.mark.parametrize("fault", ["miscompiles", "gives NaN"])
def test_a_device_that_miscompiles_is_refused_by_name(machine, fault):
    machine(cuda=[f"discrete:{fault}"])
    with pytest.raises(DeviceError, match=r"wrong numbers.*Update the driver"):
        gl.use_device("cuda")


def test_opencl_lists_a_device_once_though_two_files_name_its_driver():
    require("opencl")
    from gradloom.backends.opencl import device as opencl

    (platform, *_) = opencl.cl.get_platforms()
    twice = types.SimpleNamespace(get_devices=platform.get_devices)
    with mock.patch.object(opencl.cl, "get_platforms", return_value=[platform, twice]):
        assert len(opencl._devices.__wrapped__()) == len(platform.get_devices())


def bytes_needed_and_free(error):
    assert "Lower the batch size" in str(error.value)
    found = re.search(r"needs ([\d,]+) more bytes, but only ([\d,]+) are free", str(error.value))
    return [int(number.replace(",", "")) for number in found.groups()]


@pytest.mark.parametrize("wrap", [lambda function: function, gl.compile], ids=["eager", "compiled"])
def test_a_device_works_on_after_running_out_of_memory(device, wrap):
    if device == "reference":
        pytest.skip("NumPy manages the memory of the reference device.")
    opened = open_device(choice.current_device().info.name)
    allocate, budget = opened.allocate, opened.pool.held_bytes + MEBIBYTE
    opened.spare_memory = lambda: budget - opened.pool.held_bytes
    opened.guesses_free_memory = False  # as WebGPU otherwise does on a discrete card
    opened.allocate = lambda size: allocate(size) if size <= opened.spare_memory() else None
    gram_square = wrap(lambda x: (x @ x.T @ x).sum())
    with using(opened):
        with pytest.raises(OutOfMemoryError) as error:
            gram_square(gl.ones((1024, 2)))
        needed, free = bytes_needed_and_free(error)
        assert needed >= 4 * MEBIBYTE and MEBIBYTE / 2 < free <= 2 * MEBIBYTE
        assert gram_square(gl.ones((4, 2))).item() == 64


@pytest.mark.parametrize("binding_bytes", [2**40, 8 * MEBIBYTE], ids=["whole", "paged"])
def test_results_are_budgeted_together_against_host_memory(binding_bytes):
    """The system promises memory that it lacks, and kills the process that then uses it."""
    three_results = gl.compile(
        lambda x: [gl.broadcast_to(x + n, (10 * MEBIBYTE,)) for n in range(3)]
    )
    with (
        using(hardware.cpu(binding_bytes=binding_bytes)),
        mock.patch.object(compiled, "free_host_memory", return_value=100 * MEBIBYTE),
        pytest.raises(OutOfMemoryError) as error,
    ):
        three_results(1.0)
    needed, free = bytes_needed_and_free(error)
    assert needed >= 120 * MEBIBYTE and free == 100 * MEBIBYTE


def compilations_on_a_new_cpu():
    """How many modules LLVM compiled for a small computation, which must come out right."""
    with mock.patch.object(optimiser, "optimised", wraps=optimiser.optimised) as optimised:
        x = normal(5, 7)
        (got,) = hardware.results_on(hardware.cpu(), lambda x: [gl.tanh(x @ x.T).sum(0)], x)
    assert_close(got, np.tanh(x @ x.T).sum(0), 1e-5)
    return optimised.call_count


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"\xff" * 9 + data[108:]],
    ids=["emptied", "cut short", "overwritten"],
)
def test_a_warm_cache_compiles_nothing_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    cold = compilations_on_a_new_cpu()
    assert cold > 0 and compilations_on_a_new_cpu() == 0
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert compilations_on_a_new_cpu() == cold
    assert compilations_on_a_new_cpu() == 0


def test_a_cache_that_cannot_be_written_is_no_error(device, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop a superuser
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "file" / "cache"))
    with using(open_device(choice.current_device().info.name)):
        assert (gl.tensor([1.0, 2.0]) * 3).numpy().tolist() == [3, 6]


_FORK = """
import multiprocessing, sys
import gradloom as gl

gl.use_device(sys.argv[1])
total = gl.compile(lambda x: (x @ x).max())
ones = gl.ones((300, 300))

def child():
    try:
        print(total(ones).item(), (ones + 1).max().item(), flush=True)
    except gl.GradloomError as error:
        print(error, flush=True)

total(ones).item()
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join(60)
process.kill()
print(process.exitcode, total(ones).item())
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_fork_works_on_the_cpu_and_names_spawn_on_a_gpu(device):
    environment = os.environ | {"GRADLOOM_THREADS": "3"}
    output = subprocess.check_output([sys.executable, "-c", _FORK, device], env=environment)
    child, parent = output.decode().splitlines()
    assert child == "300.0 2.0" if device in ("cpu", "reference") else "'spawn'" in child
    assert parent == "0 300.0"


_FORK_BESIDE_A_THREAD = """
import os, signal, threading
import gradloom as gl

gl.use_device("cpu")
steps = gl.nn.Buffer(gl.zeros((300, 300)))
step = gl.compile(lambda: steps.assign(steps + (steps @ steps >= 0)))
step()

def train():
    while True:
        step()

threading.Thread(target=train, daemon=True).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(20)
        step()
        os._exit(len(set(steps.numpy().flat)) - 1)
    print(os.wait()[1], flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_call_a_function_that_another_thread_was_running():
    assert (
        subprocess.check_output([sys.executable, "-c", _FORK_BESIDE_A_THREAD]).split() == [b"0"] * 5
    )


@pytest.mark.parametrize("other", DEVICES)
def test_a_model_saved_on_one_device_loads_on_every_other(device, other, tmp_path):
    model, x = nn.Linear(5, 3), normal(4, 5)
    model.weight += 1  # so that it lives on the device
    expected, weight = model(x).numpy(), model.weight.numpy()
    gl.save(model, tmp_path / "model.safetensors")
    require(other)
    loaded = gl.load(tmp_path / "model.safetensors")
    assert_close(loaded(x), expected)
    assert np.array_equal(loaded.weight.numpy(), weight)
    assert_close(model(x), expected)  # the original follows to the new device


def test_opencl_takes_smaller_groups_when_a_compiled_kernel_allows_no_more(monkeypatch):
    require("opencl")
    import pyopencl

    from gradloom.backends.opencl import device as opencl

    monkeypatch.setattr(pyopencl.Kernel, "get_work_group_info", lambda *_: 128)
    monkeypatch.setattr(choice, "_current", device := opencl.open_device(0))
    np.testing.assert_array_equal(gl.arange(300) * 2, np.arange(300) * 2)
    assert device.capabilities.threads == 64


def test_automatic_choice_warns_of_a_driver_that_crashes(machine):
    machine(cuda="crashes", webgpu=["integrated"])
    with pytest.warns(UserWarning, match="Passing over cuda for webgpu:0.*crashed"):
        assert choice.current_device().info.name == "webgpu:0"


@pytest.mark.parametrize(
    ("vendor", "name", "size"),
    [(0x8086, "Arc A770", 8), (0, "Intel(R) Iris(TM) Plus Graphics", 8), (0, "Apple M2", 32)],
)
def test_webgpu_does_not_trust_one_shaders_subgroups_on_intel(monkeypatch, vendor, name, size):
    pytest.importorskip("wgpu")
    from gradloom.backends.webgpu import features

    monkeypatch.setattr(features, "_run", lambda *_: [np.full(64, 31, np.uint32)])
    adapter = SimpleNamespace(info={"vendor_id": vendor, "device": name})
    assert features.subgroup_size(SimpleNamespace(features={"subgroup"}, adapter=adapter)) == size


def test_webgpu_uses_only_the_features_that_behave(monkeypatch):
    require("webgpu")
    from gradloom.backends.webgpu import features

    gpu = gl.backends.choice.current_device().gpu
    if not (features.converts_float16(gpu) and features.subgroup_size(gpu) > 1):
        pytest.skip("this adapter lacks float16 or subgroups")
    truncating = features._FLOAT16_SHADER.replace("vec4<f16>(x)", "vec4<f16>(x * 0.9998)")
    monkeypatch.setattr(features, "_FLOAT16_SHADER", truncating)
    scattered = features._SUBGROUP_SHADER.replace("Xor(own,", "Xor(own * 3u,")
    monkeypatch.setattr(features, "_SUBGROUP_SHADER", scattered)
    assert not features.converts_float16(gpu) and features.subgroup_size(gpu) == 1
