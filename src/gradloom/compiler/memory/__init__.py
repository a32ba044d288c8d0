"""Memory planning: which tensors are stored, in what layout, and in which blocks."""
