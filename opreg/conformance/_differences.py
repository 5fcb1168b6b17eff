"""Holding a gradient to finite differences, without being misled by kinks or by rounding.

Each difference comes with an estimate of its own error, and outputs for which that is large get a
head of zero. A discrepancy counts only if three step sizes find the same one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy

from opreg.conformance import _values as values
from opreg.conformance._compare import Mismatch, magnitude, typical
from opreg.conformance._definition import Arrays
from opreg.conformance._values import Array, Random, widen
from opreg.core.context import Shape

_STEPS = tuple(2.0**-14 * factor for factor in (1, 1 / 3.7, 2.9, 1 / 47, 1 / 173, 1 / 611))
_ROUNDING = 32 * 2.0**-52
_SHOWN = 24
_JITTERS = 16


@attrs.frozen(eq=False)
class Problem:
    """A function in float64, and a claim about its gradient."""

    function: Callable[[Arrays], list[Any]]
    pull: Callable[[Arrays], list[Any]]
    """Maps heads, which are None for unused outputs, to a gradient per input."""
    raw: Arrays
    domains: Mapping[int, Callable[[Any], Any]]
    """Functions that make an input of a raw array. Steps go through them, to stay valid."""
    wanted: Sequence[int]
    heads: Arrays
    tolerance: float
    elementwise: bool = False
    tied: bool = False

    def at(self, moves: Mapping[int, Array]) -> list[Any]:
        raw = [numpy.asarray(x + moves[i]) if i in moves else x for i, x in enumerate(self.raw)]
        return [
            values.through(self.domains[i], x).astype(x.dtype) if i in self.domains else x
            for i, x in enumerate(raw)
        ]


@attrs.frozen(eq=False)
class _Slope:
    """A derivative along one direction."""

    value: Array
    error: Array
    reliable: Array


def _slope(center: Array, sides: Sequence[Array], step: float, unit: float) -> _Slope:
    if any(side.shape != center.shape for side in sides):
        raise ArithmeticError("the shape of the result changes with the step")
    ahead, behind, half_ahead, half_behind = (side - center for side in sides)
    coarse, fine = (ahead - behind) / (2 * step), (half_ahead - half_behind) / step
    # Zero to second order for a smooth function, and the jump in slope at a kink.
    bend = ((ahead + behind) - 4 * (half_ahead + half_behind)) / step
    error = numpy.asarray(abs(coarse - fine) + abs(bend))
    value = numpy.asarray((4 * fine - coarse) / 3)
    size = magnitude(value)
    rounding = _ROUNDING * (magnitude(center) + unit) / step
    usual = float(numpy.median(size)) if size.size else 0.0
    reliable = numpy.isfinite(error) & (error <= 1e-5 * (size + usual) + rounding)
    return _Slope(
        numpy.where(reliable, value, 0), numpy.where(reliable, 4 * error + rounding, 0), reliable
    )


def _summed_to(array: Array, shape: Shape) -> Array:
    extra = array.ndim - len(shape)
    axes = tuple(i for i in range(array.ndim) if i < extra or shape[i - extra] == 1)
    return numpy.asarray(array.sum(axis=axes)).reshape(shape)


@attrs.frozen(eq=False)
class _Reading:
    """One input's gradient against one step size: per element, or else along one direction."""

    expected: Array
    actual: Array
    wrong: Array
    heads: Arrays
    gradient: Array


class Differences:
    """Checks a `Problem`. `measured` says afterwards whether any difference could be trusted."""

    def __init__(self, problem: Problem, rng: Random) -> None:
        self.problem = problem
        self.inputs = problem.at({})
        self.center = problem.function(self.inputs)
        self.used = [k for k, head in enumerate(problem.heads) if head is not None]
        self.measured = False
        self.rng = rng
        self.stable: dict[int, Array] = {k: numpy.ones((), bool) for k in self.used}
        self.directions = {}
        for i in problem.wanted:
            size = magnitude(problem.raw[i])
            reach = size + (0.1 * typical(size) or 1.0)
            turn = values.head(rng, size.shape, problem.raw[i].dtype)
            self.directions[i] = numpy.asarray(reach * turn)
        sizes = [magnitude(self.inputs[i]).max(initial=0) for i in problem.wanted]
        self.unit = min(1.0, max(sizes, default=0.0)) or 1.0

    def _along(self, moves: Mapping[int, Array], step: float) -> tuple[dict[int, _Slope], Arrays]:
        """Differentiate the outputs along a direction, and say how the inputs moved."""
        points = [
            self.problem.at({i: move * step * part for i, move in moves.items()})
            for part in (1, -1, 0.5, -0.5)
        ]
        sides = [self.problem.function(point) for point in points]
        slopes = {
            k: _slope(self.center[k], [side[k] for side in sides], step, self.unit)
            for k in self.used
        }
        moved = [
            _slope(x, [point[i] for point in points], step, self.unit)
            if i in moves and i in self.problem.domains
            else None
            for i, x in enumerate(self.inputs)
        ]
        if any(slope and not slope.reliable.all() for slope in moved):
            raise ArithmeticError("the domain function is not smooth here")
        return slopes, [slope.value if slope else moves.get(i) for i, slope in enumerate(moved)]

    def _read(self, step: float) -> tuple[dict[int, _Reading], bool]:
        problem = self.problem
        try:
            found = {i: self._along({i: move}, step) for i, move in self.directions.items()}
            every = [slopes for slopes, _ in found.values()]
            if problem.tied and len(found) > 1:  # Some kinks show only when inputs move together.
                every.append(self._along(self.directions, step)[0])
        except Exception:  # A step left what the definition takes.
            return {}, False
        smooth = {k: numpy.logical_and.reduce([s[k].reliable for s in every]) for k in self.used}
        smooth = {k: numpy.asarray(mask & self.stable[k]) for k, mask in smooth.items()}
        heads = [
            None if head is None else numpy.where(smooth[k], head, numpy.zeros_like(head))
            for k, head in enumerate(problem.heads)
        ]
        count = sum(int(mask.sum()) for mask in smooth.values())
        total = sum(mask.size for mask in smooth.values())
        if total and not count:
            return {}, False
        self.measured = True
        gradients = problem.pull(heads)
        compare = self._per_element if problem.elementwise else self._directional
        readings = {
            i: compare(gradients[i], moved[i], slopes, heads, smooth)
            for i, (slopes, moved) in found.items()
        }
        return readings, 2 * count >= total

    def _per_element(
        self,
        gradient: Array,
        move: Array,
        slopes: Mapping[int, _Slope],
        heads: Arrays,
        smooth: Mapping[int, Array],
    ) -> _Reading:
        def total(terms: Sequence[Any]) -> Array:
            return _summed_to(numpy.asarray(sum(terms)), gradient.shape)

        terms = [widen(heads[k]) * slopes[k].value / move for k in self.used]
        error = total([abs(widen(heads[k]) * slopes[k].error / move) for k in self.used])
        size = total([abs(term) for term in terms])
        if gradient.dtype.itemsize < 8:
            size = size + typical(size)
        expected, actual = total(terms), widen(gradient)
        # Zero times an infinite slope is NaN, so elements that touch a kink are not held to it.
        clean = total([~smooth[k] for k in self.used]) == 0
        close = abs(actual - expected) <= self.problem.tolerance * size + error
        wrong = ~close & (clean | numpy.isfinite(actual))
        return _Reading(expected, actual, numpy.asarray(wrong), heads, gradient)

    def _directional(
        self,
        gradient: Array,
        move: Array,
        slopes: Mapping[int, _Slope],
        heads: Arrays,
        smooth: Mapping[int, Array],
    ) -> _Reading:
        claimed = (widen(gradient).conj() * move).real
        terms = [(widen(heads[k]).conj() * slopes[k].value).real for k in self.used]
        error = sum((abs(widen(heads[k])) * slopes[k].error).sum() for k in self.used)
        size = numpy.sqrt(sum((term**2).sum() for term in (*terms, magnitude(claimed))))
        expected = numpy.asarray(sum(term.sum() for term in terms))
        actual = numpy.asarray(claimed.sum())
        clean = all(mask.all() for mask in smooth.values())
        close = abs(actual - expected) <= self.problem.tolerance * size + error
        wrong = ~close & (clean | numpy.isfinite(actual))
        return _Reading(expected, actual, numpy.asarray(wrong), heads, gradient)

    def find(self) -> Mismatch | None:
        mismatch = self._search()
        if mismatch is not None and self._exclude_corners(mismatch.position):
            return self._search()
        return mismatch

    def _exclude_corners(self, i: int) -> bool:
        """Leave out the outputs whose slope jumps nearby, and say whether there are any.

        The middle one of three equal values is smooth along every line, yet has no gradient.
        """
        problem, step, move = self.problem, _STEPS[-1], self.directions[i]
        slopes = self._along({i: move}, _STEPS[0])[0]
        for _ in range(_JITTERS):
            shift = {
                j: _STEPS[0] * self.rng.uniform(-1, 1, direction.shape) * abs(direction)
                for j, direction in self.directions.items()
            }
            try:
                ahead, behind = (
                    problem.function(problem.at(shift | {i: shift[i] + side * step * move}))
                    for side in (1, -1)
                )
                changes = {k: (ahead[k] - behind[k]) / (2 * step) - slopes[k].value for k in slopes}
            except Exception:  # The shift left what the definition takes.
                continue
            for k, change in changes.items():
                jumps = abs(change) > 0.01 * (abs(slopes[k].value) + self.unit)
                self.stable[k] = self.stable[k] & ~(jumps & slopes[k].reliable)
        return not all(mask.all() for mask in self.stable.values())

    def _search(self) -> Mismatch | None:
        history: dict[int, list[_Reading]] = {i: [] for i in self.directions}
        for turn, step in enumerate(_STEPS):
            readings, mostly_smooth = self._read(step)
            for i, reading in readings.items():
                confirmed = _confirmed(reading, history[i])
                if confirmed.any():
                    return self._located(i, reading, confirmed, step)
                history[i].append(reading)
            doubt = any(reading.wrong.any() for reading in readings.values())
            # At a tie, no smaller step will find the function smooth.
            if not doubt and (mostly_smooth or (self.problem.tied and turn)):
                break
        return None

    def _located(self, i: int, reading: _Reading, wrong: Array, step: float) -> Mismatch:
        """Turn a wrong directional derivative into wrong elements, if some can be found."""
        if self.problem.elementwise:
            return Mismatch(i, reading.expected, reading.gradient, wrong)
        actual = widen(reading.gradient)
        expected, marked = actual.copy(), numpy.zeros(actual.shape, bool)
        places = sorted({*range(actual.size)[:_SHOWN], *range(actual.size)[-_SHOWN:]})
        for place in places if i not in self.problem.domains else ():
            parts, error = [], 0.0
            reach = abs(self.directions[i].flat[place])
            for turn in (1, 1j) if actual.dtype.kind == "c" else (1,):
                move = numpy.zeros_like(actual)
                move.flat[place] = turn * reach
                slopes = self._along({i: move}, step)[0]
                pairs = [(widen(reading.heads[k]), slopes[k]) for k in self.used]
                parts.append(turn * sum((h.conj() * s.value).real.sum() for h, s in pairs) / reach)
                error += sum((abs(h) * s.error).sum() for h, s in pairs) / reach
            expected.flat[place] = sum(parts)
            allowed = self.problem.tolerance * abs(sum(parts)) + error
            marked.flat[place] = not abs(actual.flat[place] - sum(parts)) <= allowed
        if marked.any():
            return Mismatch(i, expected, reading.gradient, marked)
        return Mismatch(i, reading.expected, reading.actual, wrong)


def _confirmed(reading: _Reading, earlier: Sequence[_Reading]) -> Array:
    gap = reading.actual - reading.expected
    votes = sum(
        other.wrong
        & (~numpy.isfinite(gap) | (abs(other.actual - other.expected - gap) < 0.1 * abs(gap)))
        for other in earlier
    )
    return numpy.asarray(reading.wrong & (numpy.asarray(votes) >= 2))


def behaves_as_float32(
    function: Callable[[Arrays], list[Array]], inputs: Arrays
) -> Mismatch | None:
    """Find a function that is smooth in the large but a staircase below float32's resolution.

    Comparing with the definition cannot see this when it is the definition that rounds.
    """
    floats = [x is not None and x.dtype == numpy.float64 for x in inputs]
    rng = values.generator(0, "stairs")
    start = [widen(x.astype("f")) if real else x for x, real in zip(inputs, floats, strict=True)]
    center = function(start)
    for i in numpy.flatnonzero(floats).tolist():
        move = start[i] * values.head(rng, start[i].shape, start[i].dtype)
        sides = {
            step: function([*start[:i], numpy.asarray(start[i] + step * move), *start[i + 1 :]])
            for step in (2.0**-11, 2.0**-14, 2.0**-29, 2.0**-31)
        }
        for k, out in enumerate(center):
            if out.dtype != numpy.float64 or any(s[k].shape != out.shape for s in sides.values()):
                continue
            large, medium, small, least = ((s[k] - out) / step for step, s in sides.items())
            moving = abs(large - medium) < 0.02 * abs(large)
            steady = abs(small - least) < 0.002 * abs(large)
            stairs = numpy.asarray(moving & steady & (abs(small - medium) > 0.04 * abs(large)))
            # Curvature moves the slope by as little between the last steps as between the first.
            stairs &= abs(small - medium) > 20 * abs(large - medium)
            if stairs.sum() > max(0.3 * moving.sum(), 0.1 * out.size):
                cause = "lost precision: behaves as float32 (a tiny step has the wrong effect)"
                found = sides[2.0**-29][k]
                return Mismatch(k, numpy.asarray(out + medium * 2.0**-29), found, stairs, cause)
    return None
