"""Trainer: applies an optimizer to parameters, across contexts and machines."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from opreg import _absent
from opreg import optimizer as optimizers
from opreg._autograd.journal import journal
from opreg._storage import FilePath
from opreg.core import tape, trace, tree, views
from opreg.core.array import NDArray
from opreg.core.state import Scope, current
from opreg.errors import ArgumentError, AutogradError
from opreg.gluon import _trainer_mpi, _trainer_states
from opreg.gluon._loss_scale import LossScale
from opreg.gluon._parameter import Parameter
from opreg.gluon._trainer_member import Member
from opreg.optimizer._base import checked
from opreg.optimizer._updater import Updater

_LOCAL_STORES = (
    *(None, "device", "local", "nccl"),
    *("local_allreduce_cpu", "local_allreduce_device", "local_update_cpu"),
)


class _StaleGradientError(AutogradError, UserWarning):
    """Also a UserWarning, because that is what MXNet raises."""


class Trainer:
    """Update parameters from their gradients.

    `params` is a ParameterDict, a dict or a list. `optimizer` is an Optimizer, or the name of one
    to make with `optimizer_params`. `kvstore="mpi"` also sums gradients over the ranks of an MPI
    job. MXNet's names for one machine all mean the same, and `update_on_kvstore` changes nothing.

    `loss_scale` is "dynamic" or a number. Call `backward()` on `scale(loss)` then.
    """

    _optimizer = _absent.Attribute()

    def __init__(
        self,
        params: Mapping[str, Parameter] | Iterable[Parameter] | Any,
        optimizer: str | optimizers.Optimizer,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: str | None = "device",
        compression_params: None = None,
        update_on_kvstore: bool | None = None,
        *,
        loss_scale: str | float | None = None,
    ) -> None:
        self._scale = None if loss_scale is None else LossScale(loss_scale)
        self._parameters = _parameters_of(params)
        if not isinstance(optimizer, optimizers.Optimizer):
            optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        elif optimizer_params:
            raise ArgumentError(
                "Trainer: optimizer_params goes with an optimizer's name; "
                "give an Optimizer its settings when you make it"
            )
        if kvstore != "mpi" and kvstore not in _LOCAL_STORES:
            raise ArgumentError(
                f"Trainer: there is no kvstore {kvstore!r}; use 'device' on one machine, "
                "or 'mpi' under mpiexec"
            )
        if compression_params:
            raise ArgumentError("Trainer: gradients are not compressed; drop compression_params")
        self._updater = Updater(optimizer, self._parameters)
        self._seen: list[tuple[Parameter, object]] = []
        self._members: list[Member] = []
        self._unready: list[Parameter] = []
        self._are_alone = False
        self._peers = _trainer_mpi.Peers(self._parameters) if kvstore == "mpi" else None
        self._enrol()

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return self._updater.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate that was set, or that the schedule gave the latest update."""
        return self.optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Set the rate of later updates."""
        self.optimizer.set_learning_rate(lr)

    @property
    def loss_scale(self) -> float:
        """The factor that `scale` applies now, and so that of the gradients until `step`."""
        return 1.0 if self._scale is None else self._scale.value

    def scale(self, loss: Any) -> Any:
        """Multiply a loss, or a list of losses, by `loss_scale`. The result is at least float32."""
        if not tree.arrays(loss):
            raise ArgumentError(
                f"Trainer.scale takes a loss or a list of losses, not a {type(loss).__name__}"
            )
        if self._scale is None:
            return loss
        return self._scale.applied(loss)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update the parameters from their gradients, summed and divided by `batch_size`.

        `batch_size` counts the samples of all contexts and ranks. One that ran no backward since
        the last step adds nothing. A parameter with no fresh gradient anywhere is an error, unless
        `ignore_stale_grad` skips it. If this raises, it has updated every parameter or none.
        With a `loss_scale`, a step whose sums are not all finite updates none.
        """
        state = current()
        if state.trace is not None or state.recording:
            with Scope(recording=False):
                step = Trainer.step if state.trace is None else Trainer._trace_step
                return step(self, batch_size, ignore_stale_grad)
        if batch_size.__class__ is not int or batch_size <= 0:
            batch_size = _checked_batch_size(batch_size)
        scale = self._scale
        if scale and not scale.was_applied and self._has_fresh_gradient():
            raise AutogradError(
                "Trainer.step: this Trainer has a loss_scale, but the gradients are not scaled; "
                "call backward() on trainer.scale(loss)"
            )
        members = self._members
        if not self._is_plain_step():
            members = self._gather(batch_size, ignore_stale_grad)
            if not members:
                return

        slots, factor, overflowed = tuple([member.slot for member in members]), 1.0, False
        if scale:
            # Every rank has the same sums, and so comes to the same choice.
            factor, overflowed = scale.value, scale.overflows([slot.grad for slot in slots])
            following = scale.after(overflowed)

        def mark_used() -> None:
            if scale:
                (scale.value, scale.steady), scale.was_applied = following, False
            for member in members:
                if member.is_reduced:
                    member.unrounded, member.is_reduced = {}, False
                for variable in member.variables:
                    variable.fresh, variable.spent = False, True

        if overflowed:
            return mark_used()
        if self._peers is not None and self.optimizer._draws:  # Or the replicas would part.
            with self._peers.drawing_alike():
                return self._updater.run(slots, 1 / (batch_size * factor), mark_used)
        self._updater.run(slots, 1 / (batch_size * factor), mark_used)

    def _trace_step(self, batch_size: float, ignore_stale_grad: bool) -> None:
        """Make the step a part of the graph, or else have it follow each call of that."""
        active = journal()
        if active is None:
            return trace.require_eager("Trainer.step")
        active.is_used = True
        batch_size, optimizer = _checked_batch_size(batch_size), self.optimizer
        moving = [(optimizer, "num_update"), *[(self, "loss_scale")] * bool(self._scale)]
        if optimizer.lr_scheduler is not None:
            moving += [(optimizer, "learning_rate"), (self, "learning_rate")]
        active.changed.update((id(owner), name) for owner, name in moving)
        if self._peers or self._scale or not self._updater.is_formula:
            replicas = [x for parameter in self._parameters for x in parameter._replicas.values()]
            grads = [v.grad for v in map(tape.variable_of, replicas) if v is not None]
            step = partial(Trainer.step, self, batch_size, ignore_stale_grad)
            what = "a step with MPI, a loss scale or a user's optimizer"
            return active.put_off(step, (*replicas, *grads), what)
        with trace.untraced():
            self._enrol()
        for parameter in self._parameters:
            trace.watch(parameter, "_replicas")
        for member in self._members:
            member.watch(active, "fresh")
            if member.is_reduced:
                trace.require_eager("the step that follows allreduce_grads()")
            active.arrays.append(member.slot.grad)
        members = self._gather(batch_size, ignore_stale_grad)
        for variable in (variable for member in members for variable in member.variables):
            active.touch(variable)
            variable.fresh, variable.spent = False, True
        if members:
            slots = tuple(member.slot for member in members)
            self._updater.trace(active, slots, 1 / batch_size)

    def allreduce_grads(self) -> None:
        """Put the sum of each parameter's fresh gradients into its gradient on every context.

        Use it to read or clip the sums. `update` then takes those on the first context. They are
        still multiplied by `loss_scale`.

        Half-precision gradients are summed in float32, and `p.grad()` shows that rounded, which in
        float16 is infinite past 65,504. `clip_global_norm` and `update` still use the float32 sum,
        unless something else has written to the gradient. If that leaves an overflow, they warn.
        """
        trace.require_eager("Trainer.allreduce_grads")
        keeps_sum = self._peers is None or self._peers.rank == 0
        with Scope(recording=False):
            fresh = self._fresh_members("allreduce_grads()")
            for member, total in self._sums(fresh):
                member.spread(total, keeps_sum)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Finish the step that `allreduce_grads` began. What it has not summed is summed now."""
        Trainer.step(self, batch_size, ignore_stale_grad)

    def save_states(self, fname: FilePath) -> None:
        """Save the optimizer's settings, counts and states. A failure leaves the old file."""
        trace.require_eager("Trainer.save_states")
        _trainer_states.save(fname, self._updater, self._parameters, self._scale)

    def load_states(self, fname: FilePath) -> None:
        """Take over what `save_states` wrote. A file that does not fit changes nothing."""
        trace.require_eager("Trainer.load_states")
        _trainer_states.load(fname, self._updater, self._parameters, self._scale)

    def _has_fresh_gradient(self) -> bool:
        self._enrol()
        return any(member.is_fresh() for member in self._members)

    def _is_plain_step(self) -> bool:
        """Say, as cheaply as can be, that every gradient is fresh and there is nothing to sum."""
        for parameter, replicas in self._seen:
            if parameter._replicas is not replicas:
                return False
        for member in self._members:
            variable = member.variables[0]
            if not variable.fresh or variable.grad is not member.slot.grad:
                return False
        return self._are_alone

    def _enrol(self) -> None:
        """Catch up with parameters that were initialized, moved, cast, frozen or thawed."""
        if (
            self._seen
            and all(parameter._replicas is replicas for parameter, replicas in self._seen)
            and all(member.is_current() for member in self._members)
        ):
            return
        kept = {member.parameter: member for member in self._members if member.is_current()}
        trained = [(i, p) for i, p in enumerate(self._parameters) if p.grad_req != "null"]
        members = [
            kept.get(parameter) or Member(index, parameter, self._peers is not None)
            for index, parameter in trained
            if parameter._replicas
        ]
        self._are_alone, self._seen = False, []
        self._updater.forget_plans()
        self._members = members
        self._unready = [parameter for _, parameter in trained if not parameter._replicas]
        self._seen = [(parameter, parameter._replicas) for parameter in self._parameters]
        self._are_alone = bool(members) and not self._unready and all(m.is_alone for m in members)

    def _fresh_members(self, call: str) -> list[Member]:
        """Return the members for which backward has written a gradient, on any rank."""
        self._enrol()
        fresh = {member.slot.index for member in self._members if member.is_fresh()}
        if self._peers is not None:
            position = f"after {self.optimizer.num_update} updates, at rate {self.learning_rate}"
            position += f" and loss scale {self.loss_scale}" if self._scale else ""
            fresh = self._peers.meet(f"{call} {position}", fresh)
            self._enrol()
        return [member for member in self._members if member.slot.index in fresh]

    def _sums(self, members: list[Member]) -> list[tuple[Member, NDArray]]:
        shared = [member for member in members if not member.is_alone]
        sums: Iterable[NDArray] = (member.local_sum() for member in shared)
        if self._peers is not None:
            sums = self._peers.add_up(sums)
        return list(zip(shared, sums, strict=True))

    def _gather(self, batch_size: float, ignore_stale_grad: bool) -> list[Member]:
        """Return the members to update, each with its whole gradient in its slot."""
        fresh = self._fresh_members(f"step({float(batch_size)})")
        due = set(fresh).union(member for member in self._members if member.is_reduced)
        for parameter in self._unready:
            parameter.list_ctx()  # Raises unless it is merely deferred.
        stale = [m.parameter for m in self._members if m not in due] + self._unready
        if stale and not ignore_stale_grad:
            others = f" (nor have {len(stale) - 1} more)" if len(stale) > 1 else ""
            raise _StaleGradientError(
                f"Trainer.step: parameter {stale[0].name!r} has no fresh gradient on any "
                f"context{others}: backward() has not reached it since the last step. If the "
                "model uses only some parameters at a time, pass ignore_stale_grad=True"
            )
        totals = {member: member.read(member.grads[0]) for member in due.difference(fresh)}
        for member, total in (totals | dict(self._sums(fresh))).items():
            views.write(member.slot.grad, total)
        return [member for member in self._members if member in due]


def _parameters_of(params: Any) -> list[Parameter]:
    given = params.values() if isinstance(params, Mapping) else params
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, set) else None
    for item in [params] if found is None else found:
        if found is None or not isinstance(item, Parameter):
            raise ArgumentError(
                "Trainer: params must be a list or dict of Parameters, such as "
                f"net.collect_params(), but found {type(item).__name__}"
            )
    return list(dict.fromkeys(found or ()))  # A shared parameter is updated once.


def _checked_batch_size(given: Any) -> float:
    try:
        size = checked("batch_size", given)
    except ArgumentError:
        size = 0
    if not size or math.isinf(1 / size):
        raise ArgumentError(
            f"Trainer.step: batch_size must be a positive number, not {given!r}; "
            "pass the number of samples on all contexts and ranks together"
        )
    return size
