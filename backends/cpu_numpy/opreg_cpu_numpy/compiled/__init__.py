"""Graphs as C: the compiler, its cache, and the runtime that does a whole run in one call."""
