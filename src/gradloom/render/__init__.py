"""Renderers: they translate a kernel into each target's language, and optimise nothing."""
