"""Bounded dynamic shapes: one plan serves every size up to a bound, by padding and masking."""
