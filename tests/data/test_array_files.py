"""NumPy files as data."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.data.arrays.files import read_arrays
from gradloom.errors import DataError

X = np.arange(60, dtype=np.float32).reshape(20, 3)
Y = np.arange(20) // 15


def everything(examples):
    (x,), y = next(examples.batches(1000))
    return x, y


@pytest.mark.parametrize(
    "names", [("x", "y"), ("X", "Y"), ("images", "labels"), ("data", "target"), ("arr_0", "arr_1")]
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_pair_is_split(tmp_path, names, save):
    save(tmp_path / "a.npz", **dict(zip(names, (np.asfortranarray(X), Y), strict=True)))
    data = gl.data.arrays(tmp_path / "a.npz")
    (x, y), (held_x, held_y) = everything(data.train), everything(data.validation)
    assert np.bincount(held_y).tolist() == [3, 1]
    order = np.concatenate([x, held_x])[:, 0].argsort()
    np.testing.assert_array_equal(np.concatenate([x, held_x])[order], X)
    np.testing.assert_array_equal(np.concatenate([y, held_y])[order], Y)
    assert isinstance(data.train.arrays[0], np.memmap) == (save is np.savez)


@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "trainX trainY valX valY", "x y X_val Y_val"]
)
def test_named_parts(tmp_path, names):
    arrays = dict(zip(names.split(), (X, Y, X[:4] + 1, Y[:4]), strict=True))
    np.savez(tmp_path / "a.npz", **arrays, label_names=np.array([{}, "b"], object))
    data = gl.data.arrays(tmp_path / "a.npz")
    np.testing.assert_array_equal(everything(data.train)[0], X)
    np.testing.assert_array_equal(everything(data.validation)[0], X[:4] + 1)


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_two_files_train(tmp_path, save):
    gl.use_device("reference")
    gl.seed(0)
    x = np.random.default_rng(0).normal(size=(50, 3)).astype(">f8")
    for name, array in ("x", x), ("y", x @ [[1], [2], [3]]):
        with (tmp_path / name).open("wb") as file:
            save(file, array)
    data = gl.data.arrays(tmp_path / "x", tmp_path / "y")
    model = nn.Linear(3, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.3)
    loss = nn.functional.mse_loss
    gl.fit(model, data.train, loss=loss, optimizer=optimizer, epochs=30, progress=False)
    np.testing.assert_allclose(model.weight.numpy(), [[1, 2, 3]], atol=1e-3)
    assert read_arrays(tmp_path / "x")["train"][1] is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "Name them"),
        ({"x": X, "y": Y[:5]}, r"x \(20, 3\) and y \(5,\)"),
        ({"x": X, "data": X}, "both x and data"),
        ({"x": X, "y": Y.astype(object)}, "object, not numbers"),
        ({"x": X, "y": Y.astype(str)}, "not numbers"),
        ({"x_test": X}, "nothing to train on"),
        ({"x": X[:0]}, "one row for each"),
        ({"x": X[:1]}, "none to validate"),
    ],
)
def test_files_that_cannot_train(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        gl.data.arrays(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_files(tmp_path, save):
    path = tmp_path / "a"
    with path.open("wb") as file:
        save(file, X)
    whole = path.read_bytes()
    for length in 0, 4, 20, len(whole) - 10:
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match="damaged"):
            gl.data.arrays(path)
