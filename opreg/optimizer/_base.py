"""What every optimizer shares, and finding one by name."""

import difflib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from opreg import _absent
from opreg import lr_scheduler as schedules
from opreg._numpy_code import HALVES
from opreg.core import trace
from opreg.core.array import NDArray
from opreg.core.dtypes import FLOAT32, as_scalar
from opreg.errors import ArgumentError
from opreg_ops import comparison


class _ScheduledRateError(ArgumentError, UserWarning):
    """Also a UserWarning, because that is what MXNet raises."""


class Multipliers(Protocol):
    """What an optimizer needs of a Parameter."""

    lr_mult: float
    wd_mult: float


def checked(name: str, value: Any, *, below: float = math.inf) -> float:
    """Return a setting that must be a number from 0 up to, but not including, `below`."""
    number = as_scalar(value.item() if isinstance(value, NDArray) else value)
    if not isinstance(number, int | float) or not 0 <= number < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise ArgumentError(f"{name} must be a number, 0 or more and {bound}; got {value!r}")
    return float(number)


def checked_limit(name: str, value: Any) -> float | None:
    """Return a clipping bound. As in MXNet, 0 and negative numbers switch clipping off."""
    number = as_scalar(value)
    if value is None or (isinstance(number, int | float) and (number <= 0 or number == math.inf)):
        return None
    return checked(name, value)


class Optimizer:
    """The base of optimizers. A subclass defines `update`, and `create_state` if it needs one.

    Gradients are multiplied by `rescale_grad`, and each element is limited to `clip_gradient` in
    size. `wd` is the weight decay. `lr_scheduler` maps an update's number to its rate. With
    `multi_precision`, float16 and bfloat16 weights are updated through a float32 copy.

    In the subclasses' formulas, `g` is the rescaled gradient, `h` is `clip(g + wd w)`, `t` is the
    number of the parameter's update, `m`, `v` and `d` start at zero, and `m̂` and `v̂` are
    corrected for that bias.
    """

    # Where MXNet has a default of its own for a class, that default also rules over a schedule.
    _own_rate: ClassVar[float | None] = None
    # Whether an update takes random keys, which the ranks of a job must then share.
    _draws: ClassVar[bool] = False

    create_optimizer = _absent.Attribute()
    register = _absent.Attribute()
    set_lr_mult = _absent.Attribute()
    set_wd_mult = _absent.Attribute()

    def __init__(
        self,
        *,
        learning_rate: float | None = None,
        wd: float = 0.0,
        rescale_grad: float = 1.0,
        clip_gradient: float | None = None,
        lr_scheduler: Callable[[int], float] | None = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[int, Multipliers] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ArgumentError(
                f"{type(self).__name__} has no setting {', '.join(map(repr, unknown))}; "
                f"help(opreg.optimizer.{type(self).__name__}) lists those that it has"
            )
        if not (lr_scheduler is None or callable(lr_scheduler)):
            raise ArgumentError(
                f"lr_scheduler must be callable, as opreg.lr_scheduler's are; got {lr_scheduler!r}"
            )
        rate = self._own_rate if learning_rate is None else checked("learning_rate", learning_rate)
        if rate is not None and hasattr(lr_scheduler, "base_lr"):
            _rebase(lr_scheduler, rate, is_default=learning_rate is None)
        self.lr = 0.01 if rate is None else rate
        self.lr_scheduler = lr_scheduler
        self.wd = checked("wd", wd)
        self.rescale_grad = float(rescale_grad)
        self.clip_gradient = checked_limit("clip_gradient", clip_gradient)
        self.multi_precision = bool(multi_precision)
        self.begin_num_update = int(checked("begin_num_update", begin_num_update))
        self.num_update = self.begin_num_update
        self.param_dict = param_dict or {}
        self._index_update_count: dict[int, int] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        trace.require_eager("changing an optimizer's settings")
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> float:
        """The rate of the latest update."""
        return self._rate_at(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Set the rate of later updates."""
        if self.lr_scheduler is not None:
            raise _ScheduledRateError(
                "set_learning_rate: this optimizer takes its rate from an lr_scheduler; "
                "set optimizer.lr_scheduler = None first"
            )
        self.lr = checked("learning_rate", lr)

    def create_state(self, index: int, weight: NDArray) -> Any:
        """Return what `update` keeps for a weight: None, an array, or a tuple or list of those."""
        return None

    def update(self, index: int, weight: NDArray, grad: NDArray, state: Any) -> None:
        """Change `weight` and `state` in place. `index` tells the parameters apart.

        Call `self._update_count(index)` first; `self._get_lr(index)` and `self._get_wd(index)`
        then give this parameter's rate and decay.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(index, weight, grad, state)"
        )

    def create_state_multi_precision(self, index: int, weight: NDArray) -> Any:
        """Return `create_state`'s result, paired behind a float32 master weight if one is due."""
        if not self._needs_master(weight):
            return self.create_state(index, weight)
        master = weight.detach().astype(FLOAT32)
        return master, self.create_state(index, master)

    def update_multi_precision(
        self, index: int, weight: NDArray, grad: NDArray, state: Any
    ) -> None:
        """Run `update`, on the master weight if there is one."""
        self._through_master(lambda *arrays: self.update(index, *arrays), weight, grad, state)

    def _through_master(
        self, update: Callable[..., None], weight: NDArray, grad: NDArray, state: Any
    ) -> None:
        if not self._needs_master(weight):
            return update(weight, grad, state)
        master, inner = state
        # A weight that was set or loaded since the last update overrides its master.
        unchanged = master.astype(weight.dtype) == weight
        master[...] = comparison.where(unchanged, master, weight.astype(FLOAT32))
        update(master, grad.astype(FLOAT32), inner)
        weight[...] = master.astype(weight.dtype)

    def _needs_master(self, weight: NDArray) -> bool:
        return self.multi_precision and weight.dtype in HALVES

    def _rate_at(self, num_update: int) -> float:
        return self.lr if self.lr_scheduler is None else float(self.lr_scheduler(num_update))

    # MXNet's names, which its users' subclasses call.

    def _update_count(self, index: int) -> None:
        count = self._index_update_count.get(index, self.begin_num_update) + 1
        self._index_update_count[index] = count
        self.num_update = max(self.num_update, count)

    def _get_lr(self, index: int) -> float:
        parameter = self.param_dict.get(index)
        return self.learning_rate * (1.0 if parameter is None else parameter.lr_mult)

    def _get_wd(self, index: int) -> float:
        parameter = self.param_dict.get(index)
        return self.wd * (1.0 if parameter is None else parameter.wd_mult)


def _rebase(scheduler: Any, rate: float, is_default: bool) -> None:
    """Give a schedule the optimizer's rate, with a warning where MXNet's outcome would surprise."""
    name = type(scheduler).__name__
    if isinstance(scheduler, schedules.PolyScheduler | schedules.CosineScheduler):
        if not is_default and rate != scheduler.base_lr:
            warnings.warn(
                f"learning_rate={rate} has no effect: {name} starts from its own base_lr, "
                f"{scheduler.base_lr}; pass base_lr={rate} to it",
                stacklevel=4,
            )
        return
    if is_default and rate != scheduler.base_lr:
        warnings.warn(
            f"the optimizer's default learning_rate, {rate}, replaces the base_lr of {name}, "
            f"{scheduler.base_lr}; pass learning_rate to choose",
            stacklevel=4,
        )
    scheduler.base_lr = rate


_Class = TypeVar("_Class", bound=type[Optimizer])
_by_name: dict[str, type[Optimizer]] = {}
_offered: set[type[Optimizer]] = set()


def register(optimizer: _Class) -> _Class:
    """Make a subclass of Optimizer known by its name, in any case. Use it as a decorator."""
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise ArgumentError(f"register: expected a subclass of Optimizer, got {optimizer!r}")
    name = optimizer.__name__.lower()
    old = _by_name.get(name, optimizer)
    if old.__module__ != optimizer.__module__ and old not in _offered:
        warnings.warn(
            f"the optimizer {name!r} of {optimizer.__module__} replaces that of {old.__module__}",
            stacklevel=2,
        )
    _by_name[name] = optimizer
    return optimizer


def offer(optimizer: _Class) -> _Class:
    """Register a built-in that yields its name without a warning: programs have their own."""
    _offered.add(optimizer)
    return register(optimizer)


def create(name: str, **settings: Any) -> Optimizer:
    """Make the optimizer of this name, such as "sgd" or "adam"."""
    key = str(name).lower()
    if key not in _by_name:
        swapped = [known for known in _by_name if sorted(known) == sorted(key)]
        close = swapped or difflib.get_close_matches(key, _by_name, n=1)
        raise ArgumentError(
            f"there is no optimizer {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}; "
            f"use one of {', '.join(sorted(_by_name))}, or an Optimizer"
        )
    return _by_name[key](**settings)
