"""Turns a graph into a plan. pipeline.py lists the steps."""
