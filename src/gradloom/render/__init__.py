"""Kernels as text for each target. Renderers only spell; they make no choices."""
