"""Data sets, readers for a user's files, and the preprocessing that a model file stores."""

from gradloom.data.array_files import arrays
from gradloom.data.array_scaling import ArrayPreprocessing
from gradloom.data.characters import CharacterTokenizer
from gradloom.data.chat_file import chats
from gradloom.data.dataset import Dataset
from gradloom.data.idx_files import idx
from gradloom.data.named import fashion_mnist, mnist
from gradloom.data.picture_folder import images
from gradloom.data.picture_sorting import sort_images
from gradloom.data.pixels import ImagePreprocessing
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.subwords import SubwordTokenizer
from gradloom.data.tables import TablePreprocessing, table
from gradloom.data.text_file import text
from gradloom.data.tokenizer import Tokenizer
from gradloom.data.words import WordTokenizer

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
