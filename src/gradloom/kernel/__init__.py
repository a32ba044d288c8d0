"""A small typed language for kernels, its builder, and the plan that launches them."""
