"""ONNX files as models. `reading` makes a `Graph` of a file, and `model` runs that as a module."""
