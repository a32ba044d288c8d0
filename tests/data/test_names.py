from command_line import python

EVERY_MODULE = """
import pkgutil, sys, types
from gradloom.data.text import words
import gradloom as gl

for module in pkgutil.walk_packages(sys.modules["gradloom.data"].__path__, "gradloom.data."):
    __import__(module.name)
print([name for name in gl.data.__all__ if isinstance(getattr(gl.data, name), types.ModuleType)])
print([name for name in gl.__all__ if not hasattr(gl, name)])
"""


def test_public_names_exist_and_no_subpackage_takes_a_reader_s_place():
    assert python("-c", EVERY_MODULE)[:2] == (0, "[]\n[]\n")
