"""Models from PyTorch.

`tracing/` records a module as a program of ATen operators, and is all that imports torch.
`program.py` is that program as plain data, and `interpreter.py` runs it through the table in
`aten/`. `weights.py` is a separate way in: it gives PyTorch's weights to a model of ours.
"""
