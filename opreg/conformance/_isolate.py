"""Finding out, by trying neighbouring cases, what it is about a case that makes it fail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs

from opreg.conformance import _diagnose as diagnose
from opreg.conformance._compare import COSTLY
from opreg.conformance._dimensions import dimensions
from opreg.conformance._example import Case, Example
from opreg.conformance._variants import Dimension, Place, Variant

Fails = Callable[[Case], bool]

_NEARBY = (0, 1, -1, 2, -2, 3, -3, 4)  # One of these leads to a multiple of 8.


def circumstance(case: Case, fails: Fails) -> str:
    """Name what sets a case apart from those that pass. That is nothing if the example fails."""
    variant, base = case.variant, case.example.base

    def fails_as(other: Variant) -> bool:
        return fails(attrs.evolve(case, variant=other))

    is_whole = [x is None for x in variant.shapes] == [x is None for x in base.shapes]
    if variant.group != "example" and is_whole and variant.name != "mixed" and fails_as(base):
        return ""
    if variant.origin is None:
        return diagnose.circumstance(variant.name)
    return _smallest(case.example, variant, variant.origin, fails_as)


def _resized(example: Example, variant: Variant, origin: Variant) -> dict[Dimension, Any]:
    """Say which sizes differ from the origin's. Equal ones stay together if they must."""
    apart = {(d.value, place): d.places for d in dimensions(example) for place in d.places}
    groups: dict[Any, list[Place]] = defaultdict(list)
    for position, shapes in enumerate(zip(origin.shapes, variant.shapes, strict=True)):
        for axis, (old, new) in enumerate(zip(*(shape or () for shape in shapes), strict=True)):
            if old != new:
                groups[old, new, apart.get((old, (position, axis)))].append((position, axis))
    name = example.op._signature.input_name
    return {
        Dimension(old, tuple(places), name(int(places[0][0]))): new
        for (old, new, _), places in groups.items()
    }


def _smallest(
    example: Example, variant: Variant, origin: Variant, fails_as: Callable[[Variant], bool]
) -> str:
    changes = dict(variant.changes) or _resized(example, variant, origin)
    family, layout = variant.values, variant.layout
    kept: dict[str, Any] = {"name": variant.name, "group": variant.group, "guess": variant.guess}

    def fails(changes: dict[Dimension, Any], family: str, layout: str | None) -> bool:
        return fails_as(attrs.evolve(origin.changed(changes), values=family, layout=layout, **kept))

    def is_valid(changes: dict[Dimension, Any]) -> bool:
        """A size that the definition refuses, such as an odd one, would count as passing."""
        other = origin.changed(changes)
        return example.elementwise or other.elements > COSTLY or bool(example.attempt(other))

    if family != "ordinary" and fails(changes, "ordinary", layout):
        family = "ordinary"
    if layout and fails(changes, family, None):
        layout = None
    for dimension in list(changes):
        fewer = {other: value for other, value in changes.items() if other is not dimension}
        if fails(fewer, family, layout):
            changes = fewer
    said = []
    for dimension, value in changes.items():
        low, high = dimension.value, value
        if not dimension.is_size or high < low:
            said.append(f"{dimension.words} is {value!r}")
            continue
        while middle := next(
            (n for n in _between(low, high) if is_valid(changes | {dimension: n})), None
        ):
            is_wrong = fails(changes | {dimension: middle}, family, layout)
            low, high = (low, middle) if is_wrong else (middle, high)
        changes[dimension] = high
        said.append(f"{dimension.words} is {high:,} but not {low:,}")
    when = f"when {', and '.join(said)}" if said else ""
    return ", ".join(filter(None, [when, *map(diagnose.circumstance, (family, layout or ""))]))


def _between(low: int, high: int) -> list[int]:
    """Offer sizes to try next. Large ones take long, and limits are mostly powers of two."""
    power = 1 << (high - 1).bit_length() - 1
    sizes = [power, power + 1] if high > COSTLY // 4 else []
    sizes += [(low + high) // 2 + step for step in _NEARBY] if high <= COSTLY else []
    return [size for size in sizes if low < size < high]
