"""More optimizers that scale each element's step. Every other keyword argument is `Optimizer`'s."""

import warnings
from typing import Any

from opreg.core.array import NDArray
from opreg.optimizer._base import checked, checked_limit, offer
from opreg.optimizer._formula import (
    Arrays,
    Coefficients,
    FormulaOptimizer,
    clipped,
    decayed,
    zeros_for,
)
from opreg_ops.arithmetic import maximum, minimum
from opreg_ops.comparison import where
from opreg_ops.exponential import sqrt

_NEGLIGIBLE = 2.0**-54  # Taking this from 1 changes nothing, even in double precision.


@offer
class AdaDelta(FormulaOptimizer):
    """AdaDelta; `rho` is the decay of its averages. As in MXNet, the rate plays no part.

    `v` averages `clip(g)²`; `s = clip(g) √(d + epsilon) / √(v + epsilon)`; `d` averages `s²`;
    `w -= s + wd w`
    """

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **settings: Any) -> None:
        super().__init__(**settings)
        self.rho = checked("rho", rho, below=1)
        self.epsilon = checked("epsilon", epsilon)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight), zeros_for(weight)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "decay": decay or None,
            "clip": self.clip_gradient,
            "rho": self.rho,
            "rest": 1 - self.rho,
            "epsilon": self.epsilon,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(grad, numbers["clip"])
        square = numbers["rho"] * state[0] + numbers["rest"] * (grad * grad)
        descent = sqrt(state[1] + numbers["epsilon"]) / sqrt(square + numbers["epsilon"]) * grad
        moved = numbers["rho"] * state[1] + numbers["rest"] * (descent * descent)
        return weight - decayed(descent, weight, numbers["decay"]), square, moved


class _WithBetas(FormulaOptimizer):
    def __init__(self, beta1: float, beta2: float, **settings: Any) -> None:
        super().__init__(**settings)
        self.beta1 = checked("beta1", beta1, below=1)
        self.beta2 = checked("beta2", beta2, below=1)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight), zeros_for(weight)

    def _shared(self, decay: float) -> Coefficients:
        return {
            "decay": decay or None,
            "clip": self.clip_gradient,
            "beta1": self.beta1,
            "beta2": self.beta2,
            "rest1": 1 - self.beta1,
            "rest2": 1 - self.beta2,
        }


def _mean(old: NDArray, grad: NDArray, numbers: dict[str, NDArray]) -> NDArray:
    return numbers["beta1"] * old + numbers["rest1"] * grad


def _square(old: NDArray, grad: NDArray, numbers: dict[str, NDArray]) -> NDArray:
    return numbers["beta2"] * old + numbers["rest2"] * (grad * grad)


@offer
class Adamax(_WithBetas):
    """Adam with a fading maximum in place of the root mean square. The default rate is 0.002.

    `m` averages `h`; `v = max(beta2 v, abs(h))`; `w -= lr m̂ / v`. An element that has had no
    gradient stays, where MXNet gives NaN.
    """

    _own_rate = 0.002

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        **settings: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **settings)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return self._shared(decay) | {"rate": rate / (1 - self.beta1**count)}

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(decayed(grad, weight, numbers["decay"]), numbers["clip"])
        mean, peak = _mean(state[0], grad, numbers), maximum(numbers["beta2"] * state[1], abs(grad))
        # An element that has had no gradient yet would become 0 / 0.
        return weight - numbers["rate"] * mean / where(peak == 0, 1, peak), mean, peak


@offer
class Nadam(_WithBetas):
    """Adam with Nesterov's momentum, which grows by `schedule_decay`. The default rate is 0.001.

    The momentum is `beta1 (1 - 0.96^(t schedule_decay) / 2)`. Each parameter's bias is corrected by
    its own product of momenta, as in PyTorch. MXNet has one product for all.
    """

    _own_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **settings: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **settings)
        self.epsilon = checked("epsilon", epsilon)
        self.schedule_decay = checked("schedule_decay", schedule_decay)

    def _momentum_at(self, count: int) -> float:
        return float(self.beta1 * (1 - 0.5 * 0.96 ** (count * self.schedule_decay)))

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        product = 1.0  # Worked out afresh, so that the count is all there is to save or undo.
        for earlier in range(self.begin_num_update + 1, count + 1):
            product *= self._momentum_at(earlier)
            if product < _NEGLIGIBLE:
                break
        now, following = self._momentum_at(count), self._momentum_at(count + 1)
        return self._shared(decay) | {
            "grad_rate": rate * (1 - now) / (1 - product),
            "mean_rate": rate * following / (1 - product * following),
            "unbias2": 1 / (1 - self.beta2**count),
            "epsilon": self.epsilon,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(decayed(grad, weight, numbers["decay"]), numbers["clip"])
        mean, square = _mean(state[0], grad, numbers), _square(state[1], grad, numbers)
        ahead = numbers["grad_rate"] * grad + numbers["mean_rate"] * mean
        descent = ahead / (sqrt(square * numbers["unbias2"]) + numbers["epsilon"])
        return weight - descent, mean, square


@offer
class LAMB(_WithBetas):
    """Adam's direction, scaled to the norm of each parameter. The default rate is 0.001.

    That norm is kept between `lower_bound` and `upper_bound`.

    `s = m̂ / (√v̂ + epsilon) + wd w`; `w -= lr s ‖w‖ / ‖s‖`
    """

    _own_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **settings)
        self.epsilon = checked("epsilon", epsilon)
        self.lower_bound = checked_limit("lower_bound", lower_bound)
        self.upper_bound = checked_limit("upper_bound", upper_bound)
        self.bias_correction = bool(bias_correction)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return self._shared(decay) | {
            "rate": rate,
            "unbias1": 1 / (1 - self.beta1**count) if self.bias_correction else 1.0,
            "unbias2": 1 / (1 - self.beta2**count) if self.bias_correction else 1.0,
            "epsilon": self.epsilon,
            "lower": self.lower_bound,
            "upper": self.upper_bound,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        grad = clipped(grad, numbers["clip"])
        mean, square = _mean(state[0], grad, numbers), _square(state[1], grad, numbers)
        spread = sqrt(square * numbers["unbias2"]) + numbers["epsilon"]
        direction = decayed(mean * numbers["unbias1"] / spread, weight, numbers["decay"])
        size, length = sqrt((weight * weight).sum()), sqrt((direction * direction).sum())
        if numbers["lower"] is not None:
            size = maximum(size, numbers["lower"])
        if numbers["upper"] is not None:
            size = minimum(size, numbers["upper"])
        trust = where(minimum(size, length) == 0, 1, size / length)
        return weight - numbers["rate"] * trust * direction, mean, square


@offer
class FTML(_WithBetas):
    """Follow the moving leader. The default `learning_rate` is 0.01.

    `v` averages `h²`; `s = (1 - beta1ᵗ) (√v̂ + epsilon) / lr`;
    `m = beta1 m + (1 - beta1) h - (s - beta1 d) w`; `d = s`; `w = -m / d`
    """

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **settings: Any
    ) -> None:
        super().__init__(beta1, beta2, **settings)
        self.epsilon = checked("epsilon", epsilon)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return tuple(zeros_for(weight) for _ in range(3))

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return self._shared(decay) | {
            "inertia": (1 - self.beta1**count) / rate if rate else None,
            "unbias2": 1 / (1 - self.beta2**count),
            "epsilon": self.epsilon,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        if numbers["inertia"] is None:  # The formula divides by the rate.
            return weight, *state
        grad = clipped(decayed(grad, weight, numbers["decay"]), numbers["clip"])
        square = _square(state[1], grad, numbers)
        divisor = numbers["inertia"] * (sqrt(square * numbers["unbias2"]) + numbers["epsilon"])
        linear = _mean(state[2], grad, numbers) - (divisor - numbers["beta1"] * state[0]) * weight
        return -linear / divisor, divisor, square, linear


@offer
class Ftrl(FormulaOptimizer):
    """Follow the regularized leader, with the L1 penalty `lamda1`. The default rate is 0.1.

    As in MXNet, a schedule keeps its own `base_lr`.

    `v += clip(g)²`; `m += clip(g) - w Δ√v / lr`;
    `w = -sign(m) max(abs(m) - lamda1, 0) / ((beta + √v) / lr + wd)`
    """

    def __init__(
        self,
        lamda1: float = 0.01,
        learning_rate: float | None = None,
        beta: float = 1,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.lamda1 = checked("lamda1", lamda1)
        self.beta = checked("beta", beta)
        self.lr = 0.1 if learning_rate is None else checked("learning_rate", learning_rate)
        if learning_rate is not None and getattr(self.lr_scheduler, "base_lr", self.lr) != self.lr:
            warnings.warn(
                f"learning_rate={self.lr} has no effect: Ftrl follows its lr_scheduler; "
                f"pass base_lr={self.lr} to that",
                stacklevel=2,
            )

    def create_state(self, index: int, weight: NDArray) -> Any:
        return zeros_for(weight), zeros_for(weight)

    def _coefficients(self, rate: float, decay: float, count: int) -> Coefficients:
        return {
            "rate": rate or None,
            "decay": decay,
            "clip": self.clip_gradient,
            "lamda1": self.lamda1,
            "beta": self.beta,
        }

    def _formula(self, weight: NDArray, grad: NDArray, *state: NDArray, **numbers: Any) -> Arrays:
        if numbers["rate"] is None:  # The formula divides by the rate.
            return weight, *state
        grad = clipped(grad, numbers["clip"])
        history = state[1] + grad * grad
        linear = state[0] + (grad - (sqrt(history) - sqrt(state[1])) * weight / numbers["rate"])
        divisor = (numbers["beta"] + sqrt(history)) / numbers["rate"] + numbers["decay"]
        excess = clipped(linear, numbers["lamda1"]) - linear
        return where(excess == 0, 0, excess / divisor), linear, history
