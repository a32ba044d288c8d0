"""Khronos's own tools, as oracles for SPIR-V. A driver may crash on a module that is not valid."""

import os
import shutil
import subprocess

import pytest

# CI installs them, so there a missing tool is a failure.
ARE_INSTALLED = "CI" in os.environ or shutil.which("spirv-val") is not None
needed = pytest.mark.skipif(not ARE_INSTALLED, reason="It needs spirv-tools on the PATH.")


def run(tool, data, *options):
    finished = subprocess.run([tool, *options, "-"], input=data, capture_output=True)
    assert finished.returncode == 0, f"{tool}: {finished.stderr.decode()}"
    return finished.stdout


def validate(module):
    run("spirv-val", module, "--target-env", "vulkan1.1")


def validating(assemble):
    """`assemble`, with each new module passed through the validator."""
    valid = set()

    def checked(source):
        module = assemble(source)
        if hash(module) not in valid:
            validate(module)
            valid.add(hash(module))
        return module

    return checked
