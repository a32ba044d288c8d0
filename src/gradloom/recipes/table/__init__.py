"""The recipe for a table."""
