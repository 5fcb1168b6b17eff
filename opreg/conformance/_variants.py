"""The ways in which an example is varied: its shapes, attributes, memory layout and values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs

from opreg.core.context import Shape

Shapes: TypeAlias = tuple[Shape | None, ...]
# An input's position and an axis, or an attribute's name and an index into it.
Place: TypeAlias = tuple[int | str, int | None]

LAYOUTS = ("transposed", "strided", "reversed", "expanded", "staggered")
_AXIS = re.compile(r"(.*_)?(axis|axes|dim|dims)(_?\d)?")
_ODD_SIZES = (37, 7, 5, 3, 11, 9, 13)
_MOST_SIZES = 4


@attrs.frozen(eq=False)
class Dimension:
    """Sizes and attributes that have one value in an example, and change together."""

    value: Any
    places: tuple[Place, ...]
    owner: str
    """The name of the input or the attribute that has the first place."""
    is_size: bool = True
    grows: bool = True
    """Whether the result grows with it."""
    indices: tuple[int, ...] = ()
    """The inputs that hold indices along it."""

    @property
    def label(self) -> str:
        index = self.places[0][1]
        return re.sub(r"\W", "", self.owner) + ("" if index is None else f".{index}")

    @property
    def words(self) -> str:
        source, index = self.places[0]
        if isinstance(source, int):
            return f"the size of axis {index} of {self.owner}"
        return self.owner if index is None else f"{self.owner}[{index}]"


@attrs.frozen(eq=False)
class Variant:
    """A call without its dtypes and its numbers."""

    name: str
    shapes: Shapes
    attributes: Mapping[str, Any]
    group: Literal["example", "shape", "size", "attribute", "layout", "values", "scale"] = "shape"
    values: str = "ordinary"
    layout: str | None = None
    twice: tuple[int, int] | None = None
    """Two positions that receive the same array."""
    guess: bool = False
    """The author may never have meant such a call, so a body that breaks the rules rejects it."""
    equivalent: Mapping[str, Any] | None = None
    """Other attributes that must give the same result."""
    keys: tuple[int, ...] = ()
    """The positions of random keys, whose shape never changes."""
    origin: Variant | None = None
    """What it was grown or changed from, if a failure is to be traced back towards that."""
    changes: Mapping[Dimension, Any] = attrs.field(factory=dict)
    """What `changed` did to `origin`, so that a failure can be traced to some of it."""

    def changed(self, changes: Mapping[Dimension, Any]) -> Variant:
        parts: dict[Any, Any] = {**dict(enumerate(self.shapes)), **self.attributes}
        for dimension, value in changes.items():
            for source, index in dimension.places:
                old = parts[source]
                parts[source] = value if index is None else (*old[:index], value, *old[index + 1 :])
        shapes = tuple(parts.pop(position) for position in range(len(self.shapes)))
        return Variant(
            "trial",
            shapes,
            parts,
            "scale",
            guess=True,
            keys=self.keys,
            origin=self,
            changes=changes,
        )

    def but(self, name: str, **changes: Any) -> Variant:
        return attrs.evolve(self, name=name, **{"group": "shape", **changes})

    def resized(self, name: str, sizes: Mapping[int, int], **changes: Any) -> Variant:
        """Change sizes wherever they occur, so that sizes which had to match still do."""
        return self.reshaped(name, lambda shape: tuple(sizes.get(n, n) for n in shape), **changes)

    def reshaped(
        self, name: str, change: Callable[[Shape], Shape], only: int | None = None, **changes: Any
    ) -> Variant:
        shapes = tuple(
            shape
            if shape is None or only not in (None, position) or position in self.keys
            else change(shape)
            for position, shape in enumerate(self.shapes)
        )
        return self.but(name, shapes=shapes, **changes)

    @property
    def sizes(self) -> list[int]:
        """The distinct sizes above 1, from the first input's last axis on."""
        shapes = [shape for i, shape in enumerate(self.shapes) if i not in self.keys]
        found = (n for shape in shapes for n in reversed(shape or ()) if n > 1)
        return list(dict.fromkeys(found))

    @property
    def elements(self) -> int:
        return max((math.prod(shape) for shape in self.shapes if shape is not None), default=0)

    @property
    def is_square(self) -> bool:
        """Whether an input has two axes of one size, as factorizations of cubic cost take."""
        return any(shape and len(shape) > 1 and shape[-1] == shape[-2] > 1 for shape in self.shapes)

    @property
    def rank(self) -> int:
        return max((len(shape) for shape in self.shapes if shape is not None), default=0)


def degenerate(base: Variant, elementwise: bool) -> Iterator[Variant]:
    """Vary the rank, and make axes empty or of size 1."""
    guess = not elementwise
    yield base.reshaped("0-d", lambda shape: (), guess=guess)
    yield base.reshaped("single", lambda shape: (1,) * len(shape))
    for size in base.sizes[:_MOST_SIZES]:
        yield base.resized(f"size{size}to1", {size: 1})
        yield base.resized(f"size{size}to0", {size: 0})
    yield base.reshaped("vector", lambda shape: shape[-1:], guess=guess)
    rank = base.rank
    for name, extra in (("batched", (2,)), ("deep", (2, 1, 3))):
        yield base.reshaped(
            name,
            lambda shape, extra=extra: extra + shape if len(shape) == rank else shape,  # type: ignore[misc]
            guess=guess,
        )
    yield base.reshaped("square", lambda shape: tuple(min(n, 1) if n < 2 else 4 for n in shape))
    if any(len(set(shape)) < len(shape) for shape in base.shapes if shape):
        yield base.reshaped(
            "oblong", lambda shape: tuple(n + i for i, n in enumerate(shape)), guess=guess
        )
    if sum(shape is not None for shape in base.shapes) > 1:
        yield base.reshaped("mismatched", lambda s: tuple(n + 1 for n in s), 0, guess=True)


def broadcasts(base: Variant, elementwise: bool) -> Iterator[Variant]:
    """Make each input in turn the smaller one, and then the larger."""
    present = [i for i, shape in enumerate(base.shapes) if shape is not None and i not in base.keys]
    if len(present) < 2:
        return
    changes: dict[str, Callable[[Shape], Shape]] = {
        "scalar": lambda shape: (),
        "row": lambda shape: shape[1:],
        "first": lambda shape: (1, *shape[1:]) if shape else shape,
        "column": lambda shape: (*shape[:-1], 1) if shape else shape,
        "extra": lambda shape: (2, *(1,) * (base.rank - len(shape)), *shape),
    }
    for position in present[:3]:
        for name, change in changes.items():
            yield base.reshaped(
                f"broadcast{position}-{name}", change, position, guess=not elementwise
            )
    outer = base.reshaped("", changes["column"], present[0])
    yield outer.reshaped("broadcast-both", changes["first"], present[1], guess=not elementwise)


def odd(base: Variant) -> Iterator[Variant]:
    """Offer shapes past a vector's width, best first. Attributes may pin some of the sizes."""
    sizes = base.sizes
    for choice in (_ODD_SIZES, (17, 5, 3, 3, 3)):
        variant = base.resized("odd", dict(zip(sizes, choice, strict=False)))
        if variant.elements <= max(1300, base.elements):
            yield variant
    for length in (37, 17, 7):
        for size in sizes:
            variant = base.resized("odd", {size: length})
            if base.elements < variant.elements <= max(1300, 8 * base.elements):
                yield variant
    yield base.resized("odd", {size: 3 * size for size in sizes})


def aligned(base: Variant) -> Iterator[Variant]:
    """Offer shapes that fill whole vectors, for which kernels have fast paths."""
    sizes = base.sizes
    for choice in ((128, 16, 32), (32, 16, 16), (16, 4, 2, 2), (16,)):
        variant = base.resized("round", dict(zip(sizes, choice, strict=False)), group="size")
        if variant.elements <= (1100 if variant.is_square else 5000):
            yield variant


def large(base: Variant, elements: int) -> Iterator[Variant]:
    """Offer shapes of about so many elements, and then smaller ones."""
    sizes = base.sizes
    for target in (elements, elements // 8, elements // 64):
        for grown in (sizes, *([size] for size in sizes)):
            for parity in (1, 0):
                variant = _grown(base, grown, target, parity)
                if variant.elements > base.elements:
                    yield variant


def _grown(base: Variant, sizes: list[int], target: int, parity: int) -> Variant:
    factors = []
    for shape in base.shapes:
        count = sum(n in sizes for n in shape or ())
        if shape and count and 0 not in shape:
            factors.append((target / math.prod(shape)) ** (1 / count))
    factor = max(min(factors, default=1), 1)
    changed = {size: math.ceil(size * factor / 2) * 2 + parity for size in sizes}
    return base.resized("large", changed, group="size", origin=base)


def long(base: Variant, size: int) -> Iterator[Variant]:
    """Offer shapes in which one size is past any block, and the others are small."""
    for length in (2053, 2052, 131):
        variant = base.resized(
            f"long{size}", {size: length}, group="size", values="level", origin=base
        )
        if variant.elements <= (5000 if variant.is_square else 40_000):
            yield variant


def is_axis(name: str) -> bool:
    return bool(_AXIS.fullmatch(name))


def _other_numbers(value: float) -> list[float]:
    """Go far enough to matter, as an eps of 1e-5 does not, and to each side of 0 and 1."""
    near = [float(f"{value * 0.7:.3g}")] if value else []
    return [other for other in (*near, 0.25, 2.5, 1.0, 0.0) if other != value]


def attribute_choices(
    base: Variant, peers: Sequence[Mapping[str, Any]]
) -> dict[Dimension, list[Any]]:
    """List other values for the attributes that are no sizes, from other examples too."""
    found = {}
    for name, value in base.attributes.items():
        others = [peer[name] for peer in peers]
        if isinstance(value, bool):
            others = [not value]
        elif is_axis(name) and (value is None or isinstance(value, int)):
            others += range(-base.rank, base.rank)
        elif isinstance(value, float) and math.isfinite(value):
            others += _other_numbers(value)[:2]
        elif isinstance(value, int | tuple) and not is_axis(name):
            continue
        distinct = {repr(other): other for other in others if repr(other) != repr(value)}
        if distinct:
            found[Dimension(value, ((name, None),), name, is_size=False)] = [*distinct.values()]
    return found


def other_attributes(
    base: Variant, defaults: Mapping[str, Any], indices: Sequence[int]
) -> Iterator[Variant]:
    """Change one attribute at a time, within its type.

    An integer also takes the value of `indices` that the inputs hold, as a label to ignore does.
    """

    def having(name: str, value: Any, **changes: Any) -> Variant:
        label = re.sub(r"[^\w.,+-]", "", str(value))
        attributes = {**base.attributes, name: value}
        return base.but(f"{name}={label}", attributes=attributes, group="attribute", **changes)

    rank = base.rank
    for name, value in base.attributes.items():
        if name in defaults and repr(defaults[name]) != repr(value):
            yield attrs.evolve(having(name, defaults[name], guess=True), name=f"{name}=default")
        if isinstance(value, bool):
            yield having(name, not value)
        elif is_axis(name) and (value is None or isinstance(value, int)):
            for axis in (*range(rank), *range(-rank, 0)):
                same = {**base.attributes, name: axis + rank} if axis < 0 else None
                yield having(name, axis, equivalent=same, guess=value is None)
        elif is_axis(name) and isinstance(value, tuple):
            if value and all(type(axis) is int for axis in value):
                other_end = tuple(axis - rank if axis >= 0 else axis + rank for axis in value)
                yield having(name, other_end, guess=True)
                yield having(name, value[::-1], guess=True)
        elif isinstance(value, float) and math.isfinite(value):
            yield from (having(name, other, guess=True) for other in _other_numbers(value))
            if 0 < value < 1e-2:  # It may guard a division, which shows only for small values.
                yield having(name, value / 1e6, guess=True, values="small")
        elif isinstance(value, int):
            others = dict.fromkeys(
                [value + 1, 2 * value + 2, value - 1 if value > 1 else value + 1, *indices]
            )
            yield from (having(name, other, guess=True) for other in others)
