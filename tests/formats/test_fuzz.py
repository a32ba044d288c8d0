"""The fuzzer's targets reach the readers. A finding, once mended, belongs here as a test."""

import contextlib
import gzip
import itertools
import json
import struct

import fuzz
import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_sound_inputs_open_and_changed_ones_open_or_are_refused(name, tmp_path):
    target, sound_inputs = fuzz.TARGETS[name]
    random = np.random.default_rng(0)
    for data in sound_inputs():
        target(data, tmp_path)
        with contextlib.suppress(gl.GradloomError):
            target(data[:1] + random.bytes(4) + data[1:], tmp_path)


@pytest.mark.long
def test_each_odd_value_in_each_place_of_a_model_file(tmp_path):
    """A fuzzer needs long to try them all."""
    seen, faults = set(), {}
    for number, (_, header) in enumerate(fuzz.model_files()):
        for where, (holder, key) in enumerate(fuzz.places_in([header])):
            place = (json.dumps(holder[key] if key in header else holder), key)
            if place in seen:
                continue
            seen.add(place)
            edits = [(0, 0), *itertools.product([2], range(len(fuzz.ODD_VALUES)))]
            for edit in edits:
                data = struct.pack("<BHBB", number, where, *edit)
                try:
                    with contextlib.suppress(gl.GradloomError):
                        fuzz.fuzz_model_file(data, tmp_path)
                except BaseException as error:
                    faults.setdefault(repr(error)[:60], (data, header["architecture"]["type"], key))
    assert not faults, "\n".join(map(str, faults.items()))


def test_an_archive_of_idx_data_is_measured_before_it_is_unpacked(tmp_path):
    header = gzip.compress(b"\0\0\x08\3" + struct.pack(">3I", 1000, 1000, 1000))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        header + gzip.compress(bytes(10**6)) * 1000
    )
    (tmp_path / "train-labels-idx1-ubyte").touch()
    with pytest.raises(gl.GradloomError, match="past the limit of 268,435,456"):
        gl.data.idx(tmp_path)
