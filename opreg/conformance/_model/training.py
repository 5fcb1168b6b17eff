"""Training the built-in networks on a device, beside the CPU in float64.

Where `check_model` finds no op at fault, a network fails only if it diverges on two more draws of
weights and data. A device that declares a lower `matmul_precision` gets more room, and in return
each network always goes through `check_model`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs
import numpy

from opreg import autograd, init
from opreg.conformance import _compare as compare
from opreg.conformance import _values as values
from opreg.conformance._engine import BeforeCase, Tally, neutral
from opreg.conformance._faults import Fault
from opreg.conformance._model import plans, run
from opreg.conformance._model.inquiry import Inquiry, as_fault
from opreg.conformance._model.networks import NETWORKS
from opreg.conformance._model.tracing import own_keys
from opreg.conformance._results import (
    NETWORK_CHECKS,
    PRODUCT_EPSILONS,
    THE_NETWORKS,
    Options,
    Report,
)
from opreg.conformance._values import Array
from opreg.core import host
from opreg.core.array import NDArray
from opreg.core.context import Context, cpu
from opreg.core.dtypes import FLOAT32, FLOAT64
from opreg.gluon import HybridBlock, ParameterDict, Trainer
from opreg.gluon._naming import NameScope

_STEPS = 3
_DRAWS = 3
_LOSS_TOLERANCE = 1e-4
_STEP_TOLERANCE = 1e-3  # Of the furthest that an element of the parameter has moved.
_ROUNDED_PRODUCTS = 2**17  # Times their epsilon is the factor on both: 128 for TF32.


@attrs.frozen
class _Lesson:
    """A network with its first weights, its batches and its random keys."""

    name: str
    seed: int
    draw: int

    @property
    def keys(self) -> int:
        return self.seed * _DRAWS + self.draw

    def batches(self, context: Context, wide: bool = False) -> list[list[NDArray]]:
        rng = values.generator(self.keys, self.name)
        drawn = (NETWORKS[self.name].batch(rng) for _ in range(_STEPS))
        return [
            [host.from_host(values.widen(x) if wide else x, None, context) for x in batch]
            for batch in drawn
        ]

    def network(self, context: Context, wide: bool = False) -> HybridBlock:
        with NameScope("", ParameterDict()).entered():  # The caller's blocks keep their numbers.
            net = NETWORKS[self.name].build()
        with own_keys(self.keys):
            net.initialize(init.Xavier(magnitude=6), cpu())
            net.infer_shape(*self.batches(cpu())[0])
        net.cast(FLOAT64 if wide else FLOAT32)
        net.reset_ctx(context)
        return net

    def train(
        self, context: Context, hybridized: bool, pulse: Callable[[], object], wide: bool = False
    ) -> _Progress:
        """`pulse` tells that work goes on, since a first pass may compile for long."""
        net, recipe = self.network(context, wide), NETWORKS[self.name]
        net.hybridize(hybridized)
        parameters = net._collect_params_with_prefix()
        first = {name: values.widen(p.data().asnumpy()) for name, p in parameters.items()}
        trainer = Trainer(net.collect_params(), recipe.optimizer, dict(recipe.settings))
        losses = []
        with own_keys(self.keys + 1):
            for batch in self.batches(context, wide):
                with autograd.record():
                    losses.append(net(*batch))
                pulse()
                losses[-1].backward()
                pulse()
                trainer.step(len(batch[0]))
        moves = {name: p.data().asnumpy() - first[name] for name, p in parameters.items()}
        return _Progress([loss.asnumpy() for loss in losses], moves)


@attrs.frozen(eq=False)
class _Progress:
    losses: Sequence[Array]
    moves: dict[str, Array]
    """How far each parameter has come from its first values."""

    def difference(self, due: _Progress, scale: float) -> str:
        for step, (found, wanted) in enumerate(zip(self.losses, due.losses, strict=True), 1):
            error = compare.distance(found, wanted)
            if (error > scale * _LOSS_TOLERANCE * wanted).any():
                at = error.argmax()
                return (
                    f"a loss at step {step} is {found[at]:.7g}, and the CPU's is {wanted[at]:.7g}"
                )
        # A gradient may be zero but for rounding, as that of the keys' bias is.
        floor = 0.01 * float(numpy.median([abs(move).max() for move in due.moves.values()]))
        for name, move in due.moves.items():
            error, reach = compare.distance(self.moves[name], move).max(), abs(move).max()
            if error > scale * _STEP_TOLERANCE * (reach + 10 * floor):
                return f"{name} is off by {error:.3g} after steps that move it by {reach:.3g}"
        return ""


@functools.lru_cache(len(NETWORKS))
def _on_cpu(lesson: _Lesson) -> _Progress:
    return lesson.train(cpu(), hybridized=False, pulse=lambda: None, wide=True)


def _check(name: str, hybridized: bool, inquiry: Inquiry, scale: float) -> None:
    context = inquiry.context
    rounding = PRODUCT_EPSILONS[inquiry.options.matmul_precision]
    scale *= max(1.0, _ROUNDED_PRODUCTS * rounding)
    lessons = [_Lesson(name, inquiry.options.seed, draw) for draw in range(_DRAWS)]
    pulse = functools.partial(inquiry.before_case, "", "")

    def difference(lesson: _Lesson) -> str:
        pulse()
        return lesson.train(context, hybridized, pulse).difference(_on_cpu(lesson), scale)

    lesson = lessons[0]
    try:
        fault, raised = Fault(difference(lesson)), False
    except Exception as error:
        fault, raised = as_fault(error), True
    # Rounded products carry many units across kinks, so then only single kernels tell much.
    if not (fault.cause or (rounding and hybridized)):
        return
    run.examine(inquiry, lesson.network(cpu()), tuple(lesson.batches(cpu())[0]))
    if not (
        inquiry.failures or raised
    ):  # The optimizer has plans too, and later steps other values.
        plans.watch(inquiry, functools.partial(lesson.train, context, hybridized, pulse))
    if inquiry.failures:
        first = inquiry.report().failures[0]
        raise Fault(
            f"{first.op} is at fault, at {first.cause}", f"{fault.cause}\n{first.detail}".strip()
        )
    # Rounding may put one unit on the other side of a kink, but not in every draw.
    if raised or (fault.cause and all(map(difference, lessons[1:]))):
        raise Fault(f"{fault.cause}, though each of its kernels is right alone", fault.detail)


def check(context: Context, options: Options, before_case: BeforeCase | None = None) -> Report:
    tally = Tally(THE_NETWORKS, context, options, NETWORK_CHECKS)
    inner = Options(options.seed, matmul_precision=options.matmul_precision)
    for name in NETWORKS if tally.failures else ():
        for mode in ("eager", "hybridized"):
            case = f"{name}/{mode}"
            if not options.selects(case):
                continue

            def pulse(*_: str, case: str = case) -> None:
                if before_case is not None:
                    before_case("training", case)

            tally.cases["training"] += 1
            scale = options.scale("training", "float32", case)
            try:
                with neutral():
                    _check(name, mode == "hybridized", Inquiry(context, inner, pulse), scale)
            except Exception as error:
                fault = as_fault(error)
                tally.fail("training", case, fault.cause, fault.detail, "float32")
                break  # The other mode would say the same.
    return tally.report("native" if tally.cases else "not run")
