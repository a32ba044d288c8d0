"""The `device` fixture, which runs a test once on each device, and a cache for the tests alone."""

import collections
import gc
import os
import textwrap
import zlib

import pytest
import spirv_tools

import gradloom as gl
from gradloom.render import spirv

os.environ["GRADLOOM_VERIFY"] = "1"  # the compiler checks each graph before and after every pass
os.environ["GRADLOOM_ENCODER"] = "0"  # no test downloads the sentence encoder unless it says so

# GRADLOOM_TEST_DEVICES names the devices to test. One that is named there must work; without it,
# a device that this machine lacks is skipped.
NAMED = os.environ.get("GRADLOOM_TEST_DEVICES")
DEVICES = NAMED.split(",") if NAMED else ["reference", "cpu", "vulkan", "webgpu", "opencl", "cuda"]
SKIP_REASONS_SHOWN = 5


# A software GPU takes up to half a second for each kernel, so CI does not run all on each.
# WebGPU and OpenCL differ from Vulkan in their renderers and runtimes, which these files and one
# training cover. In CI their other tests count as long.
SAMPLED_DEVICES = ("webgpu", "opencl")
SAMPLED_FILES = {
    "test_compile",
    "test_devices",
    "test_numerics",
    "test_operations",
    "test_pitfalls",
    "test_profile",
    "test_random_graphs",
    "test_reliability",
    "test_scan",
    "test_types",
}
# The code in these folders only makes graphs, which are the same on every device. CI runs all of
# their tests on `reference` and `cpu`, and a fixed third on Vulkan.
ABOVE_THE_COMPILER = {"formats", "frontends", "models", "nn", "optim", "recipes", "train", "watch"}


def is_left_out_of_ci(item):
    parameters = item.name.partition("[")[2]
    if "mlp_trains" in item.name:
        return False
    if any(name in parameters for name in SAMPLED_DEVICES):
        return item.path.stem not in SAMPLED_FILES
    is_sampled = "vulkan" in parameters and item.path.parent.name in ABOVE_THE_COMPILER
    return is_sampled and zlib.crc32(item.name.encode()) % 3 != 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_left_out_of_ci, items if os.environ.get("CI") else ()):
        item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    """The oracles' modules stay for good, and walking them would add 0.4 s to each collection."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """The commonest reasons for skipping, one line each. `pytest -rs` lists every place."""
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ").partition("\n")[0]
        for report in terminalreporter.stats.get("skipped", ())
    )
    commonest = reasons.most_common(SKIP_REASONS_SHOWN)
    for reason, count in commonest:
        terminalreporter.write_line(f"{count:5} skipped: {textwrap.shorten(reason, 85)}")
    if rest := reasons.total() - sum(count for _, count in commonest):
        terminalreporter.write_line(f"{rest:5} skipped for other reasons, which -rs lists")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests neither fill the user's cache nor pass thanks to what an earlier run left there."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # which the workers of one run share
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADLOOM_CACHE", str(folder / "gradloom-cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _valid_spirv():
    """Where spirv-val is installed, it checks every module before a driver sees it."""
    with pytest.MonkeyPatch.context() as patch:
        if spirv_tools.ARE_INSTALLED:
            patch.setattr(spirv, "assemble", spirv_tools.validating(spirv.assemble))
        yield


def require(name):
    """Use this device, or skip the test."""
    if name not in DEVICES:
        pytest.skip(f"GRADLOOM_TEST_DEVICES leaves out {name}.")
    try:
        gl.use_device(name)
    except gl.GradloomError as error:
        if NAMED:
            raise
        pytest.skip(str(error))


@pytest.fixture(params=DEVICES)
def device(request):
    require(request.param)
    gl.seed(0)
    return request.param
