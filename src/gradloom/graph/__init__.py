"""Operations, their shape rules, and their meaning in NumPy."""
