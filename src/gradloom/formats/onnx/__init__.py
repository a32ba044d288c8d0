"""Writes a traced model as ONNX, and opens such files. docs/onnx.md describes both."""
