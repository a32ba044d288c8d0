"""The operations on tensors, each with its gradient rule."""
