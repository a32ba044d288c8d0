"""What the DATA, MODEL and --out of a command line stand for."""

import difflib
import enum
import os
import tempfile
from pathlib import Path

import numpy as np

from gradloom.data import CharacterTokenizer, ImagePreprocessing
from gradloom.data.idx_files import LabelledImages, find_parts, idx, read_part
from gradloom.data.named import SOURCES, named_part
from gradloom.errors import DataError, UsageError
from gradloom.formats.model_file import load
from gradloom.nn import Module
from gradloom.train.prediction import predict

# As text these would train without complaint, and give a model that nobody asked for.
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx")


class DataKind(enum.Enum):
    NAMED = enum.auto()
    IDX_FOLDER = enum.auto()
    TEXT = enum.auto()


def data_kind(data: str) -> DataKind:
    """A name wins over a path of the same spelling, which is reached as ./mnist."""
    if data in SOURCES:
        return DataKind.NAMED
    if os.path.isdir(data):
        return DataKind.IDX_FOLDER
    if not os.path.exists(data):
        close = difflib.get_close_matches(data.lower(), SOURCES, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Known names: {', '.join(SOURCES)}."
        raise DataError(f"There is no file, folder or data set called {data}. {advice}")
    name = Path(data).name.lower()
    if name.endswith(_TABLE_SUFFIXES):
        raise DataError(
            f"{data} is a table, and the command line reads only images and text. Load its columns "
            "in Python and call gl.fit; or, to model it as text, rename it to end in .txt."
        )
    if name.endswith(("ubyte", "ubyte.gz")):
        raise DataError(f"{data} is one IDX file. Name the folder that holds images and labels.")
    return DataKind.TEXT


def images_to_train(data: str) -> tuple[LabelledImages, LabelledImages]:
    """The training part and the test part. Without a test part, a tenth is held out."""
    if data_kind(data) is DataKind.NAMED:
        return named_part(data, "train"), named_part(data, "test")
    train, test = idx(data)
    return _hold_out_tenth(train, data) if test is None else (train, test)


def images_to_evaluate(data: str, *, everything: bool) -> LabelledImages:
    """What `images_to_train` keeps from training, or else `everything`."""
    if data_kind(data) is DataKind.NAMED:
        parts = [named_part(data, part) for part in (["train", "test"] if everything else ["test"])]
    else:
        files = find_parts(Path(data))
        if everything:
            parts = [read_part(*pair) for pair in files.values()]
        elif "test" in files:
            parts = [read_part(*files["test"])]
        else:
            parts = [_hold_out_tenth(read_part(*files["train"]), data)[1]]
    images, labels = zip(*parts, strict=True)
    if len({part.shape[1:] for part in images}) > 1:
        raise DataError(
            f"The two parts of {data} have images of different shapes. Leave out --all."
        )
    return np.concatenate(images), np.concatenate(labels)


def _hold_out_tenth(part: LabelledImages, data: str) -> tuple[LabelledImages, LabelledImages]:
    images, labels = part
    if len(images) < 2:
        raise DataError(f"{data} has one image, which leaves none to validate on. Add more.")
    # Files are often sorted by class. The draw ignores --seed, so that `evaluate` can repeat it.
    order = np.random.RandomState(0).permutation(len(images))
    held_out, kept = np.split(order, [max(len(images) // 10, 1)])
    return (images[kept], labels[kept]), (images[held_out], labels[held_out])


def open_image_model(path: Path, *parts: LabelledImages) -> tuple[Module, ImagePreprocessing]:
    """A saved model that can take `parts`, and its preprocessing."""
    model = load(path)
    preprocessing = model.preprocessing
    if preprocessing is None:  # saved from Python: its layers say what it takes and gives
        sample = parts[0][0][:1]
        classes = predict(model, sample).shape[-1]
        preprocessing = ImagePreprocessing(sample.shape[1:], range(classes))
    if not isinstance(preprocessing, ImagePreprocessing):
        raise UsageError(f"{path} is a model of text, but the data is images. Give a text file.")
    for images, labels in parts:
        if images.shape[1:] != preprocessing.shape:
            raise DataError(
                f"{path} takes images of shape {preprocessing.shape}, but the data's have shape "
                f"{images.shape[1:]}. Use data like the model's own, or train a new model."
            )
        if labels.max() >= len(preprocessing.labels):
            raise DataError(
                f"{path} knows {len(preprocessing.labels)} classes, but the data has the label "
                f"{labels.max()}. Use data like the model's own, or train a new model."
            )
    return model, preprocessing


def open_text_model(path: Path) -> tuple[Module, CharacterTokenizer, int]:
    """A saved language model, its tokenizer and its context."""
    model = load(path)
    tokenizer, context = model.preprocessing, getattr(model, "context", None)
    if not isinstance(context, int):
        raise UsageError(
            f"{path} is not a model of text. Train one with: gradloom train FILE.txt --out MODEL"
        )
    if not isinstance(tokenizer, CharacterTokenizer):
        raise UsageError(
            f"{path} has no tokenizer. Save the model again, with "
            "gl.save(model, path, preprocessing=data.preprocessing)."
        )
    return model, tokenizer, context


def require_writable(out: Path, data: str) -> None:
    """Find out now, rather than when the training is over."""
    if os.path.isdir(out):
        raise UsageError(
            f"--out {out} is a folder. Name a file, such as {out / 'model.safetensors'}."
        )
    if os.path.exists(out) and os.path.exists(data) and os.path.samefile(out, data):
        raise UsageError(f"--out {out} would overwrite the data. Name another file.")
    try:
        if out.exists():
            out.open("ab").close()
        else:
            out.touch(exist_ok=False)
            out.unlink()
        tempfile.TemporaryFile(dir=out.parent).close()  # saving replaces the file with a new one
    except OSError as error:
        raise UsageError(
            f"Cannot write --out {out}: {error.strerror}. Name a file in a folder that exists and "
            "that you can write to."
        ) from None
