"""The `device` fixture, which runs a test once on each device, and a cache for the tests alone."""

import collections
import gc
import os
import textwrap

import pytest

import gradloom as gl

os.environ["GRADLOOM_VERIFY"] = "1"  # the compiler checks each graph before and after every pass

# GRADLOOM_TEST_DEVICES names the devices to test. One that is named there must work; without it,
# a device that this machine lacks is skipped.
NAMED = os.environ.get("GRADLOOM_TEST_DEVICES")
DEVICES = NAMED.split(",") if NAMED else ["reference", "cpu", "vulkan", "webgpu", "opencl", "cuda"]
SKIP_REASONS_SHOWN = 5


# PoCL takes half a second for each kernel. OpenCL differs from WebGPU only in its renderer and its
# runtime, which these files and one training cover. In CI its other tests count as long.
OPENCL_IN_CI = {
    "test_compile",
    "test_devices",
    "test_operations",
    "test_pitfalls",
    "test_profile",
    "test_random_graphs",
    "test_reliability",
    "test_scan",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items if os.environ.get("CI") else ():
        is_opencl = "opencl" in item.name.partition("[")[2]
        if is_opencl and item.path.stem not in OPENCL_IN_CI and "mlp_trains" not in item.name:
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
