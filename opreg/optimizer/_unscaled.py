"""Descent by signs, and descent with noise. Every other keyword argument is `Optimizer`'s."""

import math
from typing import Any

from opreg import random
from opreg.core.array import NDArray
from opreg.optimizer._base import checked, offer
from opreg.optimizer._formula import (
    Arrays,
    Coefficients,
    FormulaOptimizer,
    clipped,
    decayed,
    zeros_for,
)
from opreg_ops.arithmetic import sign


@offer
class Signum(FormulaOptimizer):
    """Steps of one size, along the sign of the momentum. The default `learning_rate` is 0.01.

    `wd` is added to the gradient, and `wd_lh` shrinks the weight directly. As in MXNet, without
    momentum `wd` too shrinks it directly.

    `m` averages `clip(g) + wd w`; `w -= lr (sign(m) + wd_lh w)`
    """

    _own_rate = 0.01

    def __init__(
        self,
        learning_rate: float | None = None,
        momentum: float = 0.9,
        wd_lh: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        self.momentum = checked("momentum", momentum, below=1)
        self.wd_lh = checked("wd_lh", wd_lh)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight) if self.momentum else None

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate,
            "decay": decay or None,
            "shrink": self.wd_lh + (0 if self.momentum else decay) or None,
            "clip": self.clip_gradient,
            "momentum": self.momentum or None,
            "rest": 1 - self.momentum,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(grad, numbers["clip"])
        if numbers["momentum"] is None or not state:
            velocity = -grad
        else:
            pull = numbers["rest"] * decayed(grad, weight, numbers["decay"])
            velocity = numbers["momentum"] * state[0] - pull
        descent = numbers["rate"] * decayed(-sign(velocity), weight, numbers["shrink"])
        return weight - descent, *(velocity for _ in state)


@offer
class SGLD(FormulaOptimizer):
    """Langevin dynamics: half a step of descent, and normal noise whose variance is the rate.

    The noise comes from `opreg.random`'s stream. The default `learning_rate` is 0.01.

    `w -= lr (clip(g) + wd w) / 2`, plus noise that is the same on every context and rank
    """

    _draws = True

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate / 2,
            "spread": math.sqrt(rate),
            "decay": decay or None,
            "clip": self.clip_gradient,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = decayed(clipped(grad, numbers["clip"]), weight, numbers["decay"])
        noise = random.normal(shape=weight.shape, dtype=weight.dtype, ctx=weight.context)
        return (weight - numbers["rate"] * grad + numbers["spread"] * noise,)
