"""Data sets, readers for a user's files, and the preprocessing that a model file stores."""

from gradloom.data.characters import CharacterTokenizer
from gradloom.data.dataset import Dataset
from gradloom.data.idx_files import idx
from gradloom.data.named import fashion_mnist, mnist
from gradloom.data.pixels import ImagePreprocessing
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.text_file import text

__all__ = [
    "CharacterTokenizer",
    "Dataset",
    "ImagePreprocessing",
    "Preprocessing",
    "fashion_mnist",
    "idx",
    "mnist",
    "text",
]
