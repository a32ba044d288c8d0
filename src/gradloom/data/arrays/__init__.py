"""NumPy's and IDX files, and the data sets that are known by name."""
