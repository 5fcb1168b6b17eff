"""Holding compiled graphs to the CPU's eager results, and finding the least that goes wrong.

A result that the device gets wrong unfused too is left to that op's checks. The cache is blamed
only if a group is right when it is compiled first, and wrong when its twin is.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy

from opreg.conformance import _compare as compare
from opreg.conformance import _diagnose as diagnose
from opreg.conformance._faults import Fault, NotApplicable
from opreg.conformance._fusion import groups, stateful
from opreg.conformance._fusion.recipe import Outcome, Recipe, shrink
from opreg.conformance._rig import Cases, Rig, granted, joins_ops
from opreg.conformance._room import room
from opreg.conformance._values import Array
from opreg.core.context import Context, cpu
from opreg.core.dtypes import BOOL, FLOAT32, DType, kind

_RANDOM_PROGRAMS = {"standard": 8, "deep": 100}
_MOST_NAMES = 6
_BYTES_AN_ELEMENT = 160  # With the results of three runs, and their errors in float64.


def fusion(rig: Rig) -> Cases:
    if not joins_ops(rig.context) or FLOAT32 not in rig.held():
        return
    held = [dtype for dtype in rig.held() if kind(dtype) != "c"]

    def case(name: str, make: Callable[..., Recipe], *args: Any) -> tuple[str, Callable[[], None]]:
        return name, lambda: _check(rig, make(rig.rng(name), *args))

    # Twins come first, since what a confused cache does to later cases tells nothing.
    salts = itertools.count(1)
    for name in groups.TWINS:
        yield f"twins-{name}", partial(_check_twins, rig, name, salts)
    for dtype in held:
        yield case(f"{dtype.name}/ops", groups.every_op, dtype, held)
        if dtype != BOOL and (rig.is_deep or kind(dtype) == "f" or dtype.name in ("int8", "int32")):
            yield case(f"{dtype.name}/special", lambda _, d: groups.special_values(d), dtype)
    floats = [dtype for dtype in held if kind(dtype) == "f"]
    for name, form in [*groups.FORMS.items(), *groups.sized(rig.is_deep)]:
        everywhere = rig.is_deep or name in ("outputs", "size70001", "reduce3x8259")
        for dtype in floats if everywhere else [FLOAT32]:
            yield case(f"{dtype.name}/{name}", form.recipe, dtype)
    yield from stateful.cases(rig)
    for number in range(_RANDOM_PROGRAMS[rig.options.level]):
        yield case(f"random{number}", groups.at_random, held)


def _check(rig: Rig, recipe: Recipe) -> None:
    size = max(x.size for x in recipe.calls[0])
    with room(rig.context, size * _BYTES_AN_ELEMENT):
        if (fault := _examine(rig, recipe, rig.context)) is not None:
            raise _shrunk(rig, recipe, rig.context, fault)


def _shrunk(rig: Rig, recipe: Recipe, context: Context, fault: Fault) -> Fault:
    def fails(candidate: Recipe) -> bool:
        nonlocal fault
        try:
            found = _examine(rig, candidate, context)
        except NotApplicable:
            return False
        fault = found or fault
        return found is not None

    recipe = shrink(recipe, fails)
    names = list(dict.fromkeys(step.op.name for step in recipe.steps.values()))
    shown = ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))
    operands = ", ".join(dict.fromkeys(f"{x.dtype}{list(x.shape)}" for x in recipe.calls[0]))
    count = f"{len(recipe.steps)} op{'s' * (len(recipe.steps) > 1)}"
    cause = f"a fused group of {count} ({shown}) on {operands} fails, and is right unfused"
    detail = [_shown("the smallest group that was found to fail", recipe), fault.detail]
    return Fault(f"{cause}: {fault.cause}", "\n".join(detail))


def _shown(title: str, recipe: Recipe) -> str:
    return f"{title}:\n{textwrap.indent(str(recipe), '    ')}"


def _check_twins(rig: Rig, name: str, salts: Iterator[int]) -> None:
    difference, twins = groups.TWINS[name]
    devices = [d for d in rig.devices(FLOAT32) if joins_ops(d)]

    def in_turn(order: Sequence[groups.Twin], salt: int = 0) -> list[tuple[Recipe, Fault | None]]:
        recipes = [twin.recipe(rig.rng(name), salt) for twin in order]
        pairs = zip(recipes, order, strict=True)
        return [(recipe, _examine(rig, recipe, devices[twin.device])) for recipe, twin in pairs]

    for position, (recipe, fault) in enumerate(in_turn(twins)):
        if fault is None:
            continue
        # The cache is to blame if the group is right when it comes first, and wrong when second.
        own, other = twins[position], twins[1 - position]
        (earlier, early_fault), (later, late_fault) = in_turn([other, own], next(salts))
        if late_fault and not early_fault and not in_turn([own], next(salts))[0][1]:
            cause = (
                f"the fuser's cache confuses two groups that differ only in {difference}: "
                f"the one that is compiled second is wrong ({late_fault.cause})"
            )
            shown = [_shown("first, and right", earlier), _shown("then", later)]
            raise Fault(cause, "\n".join([*shown, late_fault.detail]))
        raise _shrunk(rig, recipe, devices[own.device], fault)


def _is_held(recipe: Recipe, held: Sequence[DType]) -> bool:
    graph = recipe.graph
    made = (value for node in graph.nodes for value in node.outputs)
    return all(value.dtype in held for value in (*graph.inputs, *made))


def _examine(rig: Rig, recipe: Recipe, context: Context) -> Fault | None:
    """Return what is wrong fused, unless the device gets it wrong one op at a time too."""
    rig.tick()
    if not granted(lambda: _is_held(recipe, rig.held(context))):
        raise NotApplicable
    eager = cache(lambda: granted(lambda: recipe.run(context, fused=False)))
    try:
        fused = recipe.run(context, fused=True)
    except MemoryError:
        raise
    except Exception as error:
        eager()
        return Fault(*diagnose.raised(error))
    if (fault := _overwritten(recipe, fused)) is not None:
        return None if _overwritten(recipe, eager()) else fault
    expected, bounds = recipe.run(cpu(), fused=False).results, cache(recipe.bounds)

    def wrong(found: Array, wanted: Array, call: int, position: int) -> Array:
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return numpy.ones((), bool)
        if compare.identical(found, wanted):
            return numpy.zeros((), bool)
        allowed = bounds(call)[position] * rig.options.scale("fusion", wanted.dtype.name, rig.case)
        return numpy.asarray(compare.distance(found, wanted) > allowed)

    for call, (position, label) in itertools.product(
        range(len(expected)), enumerate(recipe.labels)
    ):
        found, wanted = fused.results[call][position], expected[call][position]
        if not (places := wrong(found, wanted, call, position)).any():
            continue
        unfused = eager().results[call][position]
        places = places & wrong(found, unfused, call, position)
        if not places.any() or wrong(unfused, wanted, call, position).any():
            continue
        label = f"in call {call + 1}, {label}" if call else label
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            kinds = [f"{x.dtype}{list(x.shape)}" for x in (found, wanted)]
            return Fault(f"{label} is {kinds[0]}, not {kinds[1]}")
        mismatch = compare.Mismatch(position, wanted, found, numpy.asarray(places))
        inputs = {f"x{i}": x for i, x in enumerate(recipe.calls[call])}
        beside = len(inputs) < 4 and all(x.shape == found.shape for x in inputs.values())
        beside = beside and all(step.op._elementwise for step in recipe.steps.values())
        cause = f"{label}: {diagnose.likely_cause(mismatch, {})}"
        return Fault(cause, diagnose.table(mismatch, inputs, beside))
    return None


def _overwritten(recipe: Recipe, outcome: Outcome) -> Fault | None:
    for arrays, (results, at_the_end, inputs) in zip(
        recipe.calls, zip(*outcome, strict=True), strict=True
    ):
        for position, (before, after) in enumerate(zip(arrays, inputs, strict=True)):
            if not compare.identical(after, before):
                detail = diagnose.listing({"before": before, "after": after})
                return Fault(f"input x{position} is overwritten", detail)
        for label, before, after in zip(recipe.labels, results, at_the_end, strict=True):
            if not compare.identical(after, before):
                detail = diagnose.listing({"before": before, "after": after})
                return Fault(f"a later call overwrites {label}", detail)
    return None
