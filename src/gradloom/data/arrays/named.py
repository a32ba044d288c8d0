"""Data sets that are known by name."""

from dataclasses import dataclass
from pathlib import Path

from gradloom import settings
from gradloom.data.arrays.idx import LabelledImages, read_part

_PARTS = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}
_FILE_NAMES = (*_PARTS["train"], *_PARTS["test"])
_SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's dataset-* packages install


@dataclass(frozen=True)
class Source:
    mirrors: tuple[str, ...]
    files: tuple[tuple[int, str], ...]  # bytes and SHA-256, in the order of _FILE_NAMES
    class_names: tuple[str, ...] | None = None  # None where the numbers are the names


SOURCES = {
    "fashion-mnist": Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        ),
        (
            (26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
            (29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
            (4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
            (5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
        ),
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "mnist": Source(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist",
            "https://ossci-datasets.s3.amazonaws.com/mnist",
        ),
        (
            (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
            (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
            (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
            (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
        ),
    ),
}


def fashion_mnist() -> tuple[LabelledImages, LabelledImages]:
    """Zalando Research's pictures of clothes: 60,000 to train on and 10,000 to test.

    Each part is float32 images [count, 28, 28, 1] from 0 to 1, and int32 labels from 0 to 9.
    """
    return named_part("fashion-mnist", "train"), named_part("fashion-mnist", "test")


def mnist() -> tuple[LabelledImages, LabelledImages]:
    """LeCun, Cortes and Burges's handwritten digits, in the form of `fashion_mnist`."""
    return named_part("mnist", "train"), named_part("mnist", "test")


def named_part(name: str, part: str) -> LabelledImages:
    images, labels = (_locate(name, file_name) for file_name in _PARTS[part])
    return read_part(images, labels)


def _locate(name: str, file_name: str) -> Path:
    # Debian compresses the files anew, so the published checksums do not apply to them.
    installed = _SYSTEM_FOLDER / name / file_name
    if installed.is_file():
        return installed
    from gradloom.data.download import fetch  # late: urllib is slow to import

    source = SOURCES[name]
    path = settings.cache_folder() / "datasets" / name / file_name
    fetch(path, source.mirrors, *source.files[_FILE_NAMES.index(file_name)])
    return path
