"""Kernel fusion: decides which nodes one kernel computes."""
