"""A model as a folder that runs in a browser."""

from gradloom.formats.web.export import export_web

__all__ = ["export_web"]
