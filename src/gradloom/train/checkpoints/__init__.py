"""Keeps a run in a file, and resumes it from there."""
