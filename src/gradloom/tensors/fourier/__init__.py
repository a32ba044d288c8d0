"""Fourier transforms, and the complex numbers that they give."""
