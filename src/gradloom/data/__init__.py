"""Data sets, readers for a user's files, and the preprocessing that a model file stores.

The functions `arrays`, `images` and `text` hide the subpackages of the same names, because Python
binds a subpackage's name only when it first loads it. Reach those with `from ... import`.
"""

from gradloom.data.arrays.files import arrays
from gradloom.data.arrays.idx import idx
from gradloom.data.arrays.named import fashion_mnist, mnist
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.data.dataset import Dataset
from gradloom.data.images.folder import images
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.images.sorting import sort_images
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.tables import TablePreprocessing, table
from gradloom.data.text.characters import CharacterTokenizer
from gradloom.data.text.chat_file import chats
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.data.text.text_file import text
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.data.text.words import WordTokenizer

__all__ = [
    "ArrayPreprocessing",
    "CharacterTokenizer",
    "Dataset",
    "ImagePreprocessing",
    "Preprocessing",
    "SubwordTokenizer",
    "TablePreprocessing",
    "Tokenizer",
    "WordTokenizer",
    "arrays",
    "chats",
    "fashion_mnist",
    "idx",
    "images",
    "mnist",
    "sort_images",
    "table",
    "text",
]
