"""The built-in optimizers. Every other keyword argument is `Optimizer`'s."""

import math
from typing import Any

from opreg.core.array import NDArray
from opreg.optimizer._base import checked, checked_limit, register
from opreg.optimizer._formula import (
    Arrays,
    Coefficients,
    FormulaOptimizer,
    clipped,
    decayed,
    zeros_for,
)
from opreg_ops.arithmetic import maximum
from opreg_ops.exponential import sqrt


class _WithMomentum(FormulaOptimizer):
    def __init__(self, momentum: float = 0.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.momentum = checked("momentum", momentum)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight) if self.momentum else None

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate,
            "decay": decay or None,
            "clip": self.clip_gradient,
            "momentum": self.momentum or None,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        descent = numbers["rate"] * decayed(
            clipped(grad, numbers["clip"]), weight, numbers["decay"]
        )
        if numbers["momentum"] is None or not state:
            return weight - descent, *(-descent for _ in state)
        velocity = numbers["momentum"] * state[0] - descent
        return weight + self._move(velocity, descent, numbers["momentum"]), velocity

    def _move(self, velocity: NDArray, descent: NDArray, momentum: NDArray) -> NDArray:
        return velocity


@register
class SGD(_WithMomentum):
    """Stochastic gradient descent, with momentum. The default `learning_rate` is 0.01.

    `lazy_update` concerns MXNet's sparse arrays, and changes nothing.

    `s = lr (clip(g) + wd w)`; `d = momentum d - s`; `w += d`
    """

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **settings: Any) -> None:
        super().__init__(momentum, **settings)


@register
class NAG(_WithMomentum):
    """Gradient descent with Nesterov's momentum. The default `learning_rate` is 0.01.

    `s` and `d` are as for SGD; `w += momentum d - s`. That is what MXNet's kernel gives out of
    place. In place, it puts the decay of the new weight into `d`.
    """

    def _move(self, velocity: NDArray, descent: NDArray, momentum: NDArray) -> NDArray:
        return momentum * velocity - descent


@register
class Adam(FormulaOptimizer):
    """Adam, with weight decay added to the gradient. The default `learning_rate` is 0.001.

    `lazy_update` concerns MXNet's sparse arrays, and changes nothing.

    `m` and `v` average `h` and `h²`; `w -= lr √(1 - beta2ᵗ) / (1 - beta1ᵗ) m / (√v + epsilon)`
    """

    _own_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        self.beta1 = checked("beta1", beta1, below=1)
        self.beta2 = checked("beta2", beta2, below=1)
        self.epsilon = checked("epsilon", epsilon)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight), zeros_for(weight)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate * math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count),
            "decay": decay or None,
            "shrink": None,
            "clip": self.clip_gradient,
            "beta1": self.beta1,
            "beta2": self.beta2,
            # Subtracted here, in double precision: float32 would lose three digits of 1 - 0.999.
            "rest1": 1 - self.beta1,
            "rest2": 1 - self.beta2,
            "epsilon": self.epsilon,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(decayed(grad, weight, numbers["decay"]), numbers["clip"])
        mean = numbers["beta1"] * state[0] + numbers["rest1"] * grad
        square = numbers["beta2"] * state[1] + numbers["rest2"] * (grad * grad)
        descent = numbers["rate"] * mean / (sqrt(square) + numbers["epsilon"])
        return weight - decayed(descent, weight, numbers["shrink"]), mean, square


@register
class AdamW(Adam):
    """Adam with decoupled weight decay: each update also takes `learning_rate * wd * weight`.

    As in PyTorch, `m` and `v` average `clip(g)` and its square;
    `w -= lr (m̂ / (√v̂ + epsilon) + wd w)`. The default rate is 0.001.
    """

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        numbers = super()._coefficients(rate, 0.0, count)
        numbers["shrink"] = rate * decay if decay else None
        numbers["epsilon"] = self.epsilon * math.sqrt(1 - self.beta2**count)
        return numbers


@register
class RMSProp(FormulaOptimizer):
    """RMSProp; if `centered`, Graves's form with momentum `gamma2`. The default rate is 0.001.

    `gamma1` is the decay of the running averages. Weights are limited to `clip_weights` in size.

    `v` averages `h²`; `w -= lr h / √(v + epsilon)`. If centered, `m` averages `h`;
    `d = gamma2 d - lr h / √(v - m² + epsilon)`; `w += d`
    """

    _own_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        self.gamma1 = checked("gamma1", gamma1, below=1)
        self.gamma2 = checked("gamma2", gamma2)
        self.epsilon = checked("epsilon", epsilon)
        self.centered = bool(centered)
        self.clip_weights = checked_limit("clip_weights", clip_weights)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return tuple(zeros_for(weight) for _ in range(3 if self.centered else 1))

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate,
            "decay": decay or None,
            "clip": self.clip_gradient,
            "clip_weights": self.clip_weights,
            "gamma1": self.gamma1,
            "rest1": 1 - self.gamma1,
            "gamma2": self.gamma2,
            "epsilon": self.epsilon,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(decayed(grad, weight, numbers["decay"]), numbers["clip"])
        square = numbers["gamma1"] * state[0] + numbers["rest1"] * (grad * grad)
        if len(state) == 1:
            descent = numbers["rate"] * (grad / sqrt(square + numbers["epsilon"]))
            return clipped(weight - descent, numbers["clip_weights"]), square
        mean = numbers["gamma1"] * state[1] + numbers["rest1"] * grad
        # Under a steady gradient, rounding can take the variance below zero.
        variance = maximum(square - mean * mean, 0)
        descent = numbers["rate"] * (grad / sqrt(variance + numbers["epsilon"]))
        velocity = numbers["gamma2"] * state[2] - descent
        return clipped(weight + velocity, numbers["clip_weights"]), square, mean, velocity


@register
class AdaGrad(FormulaOptimizer):
    """AdaGrad; `eps` is added under the root. The default `learning_rate` is 0.01.

    `v += clip(g)²`; `w -= lr (clip(g) / √(v + eps) + wd w)`
    """

    def __init__(self, eps: float = 1e-7, **settings: Any) -> None:
        super().__init__(**settings)
        self.eps = checked("eps", eps)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {"rate": rate, "decay": decay or None, "clip": self.clip_gradient, "eps": self.eps}

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(grad, numbers["clip"])
        history = state[0] + grad * grad
        direction = decayed(grad / sqrt(history + numbers["eps"]), weight, numbers["decay"])
        return weight - numbers["rate"] * direction, history
