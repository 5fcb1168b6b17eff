"""Common shape and dtype rules, and helpers for writing others."""

from opreg.core.dtypes import as_dtype, kind, result_type
from opreg.core.rules import (
    broadcast,
    casting,
    floating,
    inexact,
    integral,
    normalize_axes,
    normalize_axis,
    predicate,
    promote,
    real,
    reduction,
    to_floating,
    to_inexact,
)

__all__ = [
    "as_dtype",
    "broadcast",
    "casting",
    "floating",
    "inexact",
    "integral",
    "kind",
    "normalize_axes",
    "normalize_axis",
    "predicate",
    "promote",
    "real",
    "reduction",
    "result_type",
    "to_floating",
    "to_inexact",
]
