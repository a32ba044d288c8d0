"""Runs the graphs of ONNX's node tests with gradloom's public functions."""
