"""A training run as a live page in the browser, and as a report file."""

from gradloom.watch.callback import Watch

__all__ = ["Watch"]
