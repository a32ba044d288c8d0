"""Turns a graph into a plan: expand, simplify, split, fuse, order, lower, and assign memory."""
