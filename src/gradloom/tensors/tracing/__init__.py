"""`gl.compile` and `gl.scan`: tracing a function, guarding the trace, and replaying it."""
