"""Rewrites of a graph, each of which gives a graph with the same results."""
