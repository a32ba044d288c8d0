"""`gradloom check`: compares a device with the reference, times it, and writes a bug report."""
