"""Files for the tests of data and of the command line: small made-up ones, and real ones."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest

SHAKESPEARE = Path(__file__).parents[3] / "shared/data/shakespeare.txt"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def require(path):
    """Skip where real data is absent, except in CI, which must have it."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The data {path} is absent.")
    return path


def idx_bytes(array):
    code = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}[array.dtype.name]
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def stripes(count, seed=0, side=8):
    """Noisy pictures whose class, one of three, is the row that is bright."""
    labels = (np.arange(count) % 3).astype(np.uint8)
    images = np.random.default_rng(seed).integers(100, size=(count, side, side), dtype=np.uint8)
    images[np.arange(count), 2 * labels] = 255
    return images, labels


def write_part(folder, prefix, images, labels, suffix=""):
    folder.mkdir(exist_ok=True)
    pack = gzip.compress if suffix == ".gz" else bytes
    (folder / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(images)))
    (folder / f"{prefix}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))
    return folder


def write_sums(path):
    """A table of 40 rows, whose column y is a + b."""
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt(path, np.column_stack([x, x.sum(1)]), "%.4f", ",", header="a,b,y", comments="")
