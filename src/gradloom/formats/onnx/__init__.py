"""Writes a traced model as ONNX. docs/onnx.md describes the result."""
