"""Checks that hold every kernel and gradient to its op's definition."""
