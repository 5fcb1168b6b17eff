"""Tracing code into graphs, and running them as plans. `opreg.CachedOp` is the public part."""
