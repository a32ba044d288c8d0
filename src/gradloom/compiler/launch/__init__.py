"""Puts the routines in order, and binds them to memory as launches."""
