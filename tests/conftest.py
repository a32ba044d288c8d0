"""The `device` fixture, which runs a test once on each device."""

import os

import pytest

import gradloom as gl

# GRADLOOM_TEST_DEVICES names the devices to test. One that is named there must work; without it,
# a device that this machine lacks is skipped.
NAMED = os.environ.get("GRADLOOM_TEST_DEVICES")
DEVICES = NAMED.split(",") if NAMED else ["reference", "cpu", "webgpu", "opencl", "cuda"]


@pytest.fixture(params=DEVICES)
def device(request):
    try:
        gl.use_device(request.param)
    except gl.GradloomError as error:
        if NAMED:
            raise
        pytest.skip(str(error))
    gl.seed(0)
    return request.param
