"""Devices: they allocate, copy, compile and replay, and know nothing of tensors or layers."""
