"""Models from PyTorch."""
