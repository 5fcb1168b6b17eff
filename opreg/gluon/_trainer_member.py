"""A parameter as its Trainer sees it: which replicas hold a gradient that still counts."""

from __future__ import annotations

import weakref
from typing import Any

from opreg.core import autograd, backward, views
from opreg.core.array import NDArray
from opreg.gluon._parameter import Parameter
from opreg.optimizer._formula import state_dtype
from opreg.optimizer._updater import Slot

# By the id of a gradient, which its member keeps alive.
_owners: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()


class Member:
    """A parameter that has gradients, for as long as it keeps the same arrays.

    The first replica is its home, where gradients are summed and the update is computed.
    """

    def __init__(self, index: int, parameter: Parameter, has_peers: bool) -> None:
        self.parameter = parameter
        self.replicas = parameter._replicas
        home, *copies = self.replicas.values()
        self.variables: list[Any] = [autograd.variable_of(x) for x in (home, *copies)]
        self.grads: list[NDArray] = [variable.grad for variable in self.variables]
        self.is_alone = not (copies or has_peers)
        # Whether `allreduce_grads` has left the sum in every replica's gradient.
        self.is_reduced = False
        total = self.grads[0] if self.is_alone else self.grads[0].detach()
        self.slot = Slot(index, parameter, home, total, tuple(copies))
        _owners.update(dict.fromkeys(map(id, self.grads), self))

    def is_current(self) -> bool:
        return self.parameter._replicas is self.replicas and all(
            variable.grad is grad for variable, grad in zip(self.variables, self.grads, strict=True)
        )

    def is_fresh(self) -> bool:
        return any(variable.fresh for variable in self.variables)

    def local_sum(self) -> NDArray:
        """Sum what counts on this machine, in at least single precision. Idle replicas are zero."""
        home = self.variables[0]
        parts: list[NDArray] = [variable.grad for variable in self.variables if variable.fresh]
        if self.is_reduced and home.grad_req == "add" and not (home.fresh or home.spent):
            parts.insert(0, home.grad)
        context, dtype = home.spec.context, state_dtype(home.spec.dtype)
        moved = (x.as_in_context(context, copy_grad=False) for x in parts)
        wide = [x.astype(dtype, copy=False) for x in moved]
        return sum(wide[1:], wide[0]) if wide else backward.zeros(home.spec).astype(dtype)

    def spread(self, total: NDArray, keeps_sum: bool) -> None:
        """Make `total` every replica's gradient, such that a later sum takes it only once."""
        copies = [total.as_in_context(grad.context, copy_grad=False) for grad in self.grads]

        def commit() -> None:
            for variable, copy in zip(self.variables, copies, strict=True):
                views.write(variable.grad, copy)
                variable.fresh, variable.spent = False, True
            self.variables[0].spent = not keeps_sum
            self.is_reduced = True

        try:
            commit()
        except KeyboardInterrupt:
            commit()
            raise


def is_used_up(grad: NDArray) -> bool:
    """Say whether this is a parameter's gradient that a step has used, and backward not renewed."""
    member = _owners.get(id(grad))
    if member is None or member.is_reduced:
        return False
    return any(variable.grad is grad and variable.spent for variable in member.variables)
