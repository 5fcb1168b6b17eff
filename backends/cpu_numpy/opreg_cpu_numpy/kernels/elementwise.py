"""Ops that are one NumPy ufunc."""

import numpy

from opreg_cpu_numpy.table import kernel

for _name in (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "maximum", "minimum", "conj"),
    *("exp", "log", "sqrt", "sin", "cos", "tanh"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"),
):
    kernel(_name)(getattr(numpy, _name))
