"""Ready-made models."""

from gradloom.models.gpt import GPT

__all__ = ["GPT"]
