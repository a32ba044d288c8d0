"""Data sets, readers for a user's files, and the preprocessing that a model file stores."""

from gradloom.data.preprocessing import CharacterTokenizer, ImagePreprocessing, Preprocessing

__all__ = ["CharacterTokenizer", "ImagePreprocessing", "Preprocessing"]
