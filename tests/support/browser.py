"""A real browser for the tests: Chromium from the PATH, with WebGPU in software."""

import os
import shutil

import pytest

SCRIPT = "<script>alert(1)</script>"

# Generous, because the machine may be busy. Nothing waits this long when all is well.
PATIENCE_MS = 300_000

PHONE = {"width": 360, "height": 700}

FLAGS = [
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("There is no chromium on the PATH.")
    # Chromium brings a Vulkan driver of its own, which these variables would hide.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=program, args=FLAGS, env=variables, timeout=PATIENCE_MS
        )
        yield launched.new_context()  # one for all tabs, so that they share compiled kernels
        launched.close()


@pytest.fixture
def page(chromium):
    """A tab. Its test fails on an alert, an uncaught error, or a breach of the content policy."""
    tab, faults = chromium.new_page(), []
    tab.set_default_timeout(PATIENCE_MS)
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    tab.on("pageerror", lambda error: faults.append(error.message))
    tab.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    tab.requested = []
    tab.on("request", lambda request: tab.requested.append(request.url))
    yield tab
    tab.close()
    assert faults == []
