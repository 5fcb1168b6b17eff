"""Running checks in other processes, so that a crash or a hang costs only its own case."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from opreg.conformance import _engine, _targets
from opreg.conformance._model import run as model
from opreg.conformance._model import training
from opreg.conformance._results import (
    BACKEND_ITSELF,
    CHECKS,
    CRASHED,
    HUNG,
    NOT_OPS,
    THE_NETWORKS,
    USERS_MODEL,
    CheckResult,
    Failure,
    Options,
    Report,
    dtype_of,
)
from opreg.core import kernels, registry
from opreg.core.context import Context

# Each loss restarts a worker, and a hang also costs the timeout, so an op gets only so many.
_LOSSES_ALLOWED = 6
_COST_OF_A_HANG = 3
_SECONDS_TO_START = 120.0
_SETUP = "setup"
_MEMORY_SIGNS = ("SIGSEGV", "SIGBUS", "SIGABRT")
_MEMORY_HINT = (
    "If a kernel is not on this stack, one that ran earlier may have written outside its buffers.\n"
    "Inputs may be 0-d or empty. A kernel of @op.kernel also gets strided ones, and every dtype "
    "unless dtypes=[...] limits it."
)


@attrs.frozen
class Task:
    """One op, or one of `NOT_OPS`, on one backend."""

    op: str
    backend: str
    options: Options
    host_fallback: bool = False
    model: str | None = None
    losses: tuple[Failure, ...] = ()
    """The cases that took a worker down."""
    patience: int = _LOSSES_ALLOWED

    @property
    def context(self) -> Context:
        return Context(registry.find_backend("backend", self.backend).device_type, 0)

    @property
    def is_huge(self) -> bool:
        """Whether it may take all the memory that a run has, and so must run alone."""
        return self.op == BACKEND_ITSELF and self.options.level == "deep"

    @property
    def checks(self) -> list[str]:
        known = NOT_OPS.get(self.op, CHECKS)
        return [check for check in known if self.options.wants(check)]


def run_all(tasks: Iterable[Task], jobs: int, timeout: float) -> Iterator[tuple[Task, Report]]:
    """Yield each task's report as it arrives. `timeout` is for one check of one case."""
    waiting = deque(tasks)
    with tempfile.TemporaryDirectory(prefix="opreg-") as folder, contextlib.ExitStack() as stack:
        count = min(jobs, len(waiting))
        workers = [_Worker(Path(folder, str(number)), timeout) for number in range(count)]
        for worker in workers:
            stack.callback(worker.stop)
        while True:
            for worker in workers:
                if waiting and worker.task is None and _may_start(waiting[0], workers):
                    worker.assign(waiting.popleft())
            busy = [(worker, worker.task) for worker in workers if worker.task is not None]
            if not busy:
                return
            multiprocessing.connection.wait([worker.pipe for worker, _ in busy], timeout=0.2)
            for worker, task in busy:
                outcome = worker.poll()
                if isinstance(outcome, Report):
                    if task.is_huge:  # A device's pool would keep what it took.
                        worker.stop()
                    yield task, _with_losses(outcome, task)
                elif outcome is not None:
                    task = _after_loss(task, outcome)
                    if task.patience > 0:
                        waiting.appendleft(task)
                    else:
                        yield task, _abandoned(task)


def _may_start(task: Task, workers: Iterable[_Worker]) -> bool:
    running = [worker.task for worker in workers if worker.task is not None]
    return not (running and any(other.is_huge for other in (task, *running)))


@attrs.frozen
class _Loss:
    check: str
    case: str
    cause: str
    detail: str
    cost: int


def _after_loss(task: Task, loss: _Loss) -> Task:
    # Skipping the case cannot help if it was skipped already, or if no case had begun.
    hopeless = loss.case == _SETUP or loss.case in task.options.skip
    patience = 0 if hopeless else task.patience - loss.cost
    # The last loss stands for all that never ran, so no manifest entry for one dtype covers it.
    dtype = dtype_of(loss.case) if patience > 0 else None
    cause, detail = loss.cause, loss.detail
    if task.op == USERS_MODEL and loss.case.startswith("node"):
        cause += f" ({loss.case})"
        detail += "\nThe check `plan` is left out, since it would run this node too."
    failure = Failure(
        op=task.op,
        backend=task.backend,
        check=loss.check or task.checks[0],
        case=loss.case,
        cause=cause,
        detail=detail.strip(),
        dtype=dtype,
        seed=task.options.seed,
    )
    options = attrs.evolve(task.options, skip=task.options.skip | {loss.case})
    return attrs.evolve(task, options=options, losses=(*task.losses, failure), patience=patience)


def _with_losses(report: Report, task: Task) -> Report:
    results = {result.check: result for result in report.results}
    for failure in reversed(task.losses):
        old = results.get(failure.check, CheckResult(failure.check, 0))
        results[old.check] = CheckResult(old.check, old.cases + 1, (failure, *old.failures))
    return attrs.evolve(report, results=tuple(results.values()))


def _abandoned(task: Task) -> Report:
    backend = registry.find_backend("backend", task.backend)
    native = task.op in NOT_OPS or _targets.is_native(registry.get_op(task.op), backend)
    report = Report(
        op=task.op,
        backend=task.backend,
        context=str(task.context),
        how="native" if native else "decomposed",
        results=tuple(CheckResult(check, 0) for check in task.checks),
        seed=task.options.seed,
        reason=f"its other cases were left out after {len(task.losses)} that ended a worker",
    )
    return _with_losses(report, task)


class _Worker:
    """The parent's handle on one process, which is replaced whenever it is lost."""

    pipe: Any

    def __init__(self, stack_file: Path, timeout: float) -> None:
        self.task: Task | None = None
        self._stack_file = stack_file
        self._timeout = timeout
        self._process: Any = None
        # Spawned, because device runtimes do not survive a fork.
        self._spawn = multiprocessing.get_context("spawn")
        # Where the process is. Shared memory outlives a crash, and costs less than a message.
        self._place = self._spawn.RawArray("c", 4096)
        self._seen, self._seen_at = b"", 0.0

    def assign(self, task: Task) -> None:
        self._place.value = b""
        if self._process is None:
            self.pipe, theirs = self._spawn.Pipe()
            process = self._spawn.Process(
                target=_serve, args=(theirs, self._place, self._stack_file)
            )
            process.start()
            self._process = process
            theirs.close()
        self.task, self._seen, self._seen_at = task, b"", time.monotonic()
        with contextlib.suppress(OSError):  # If it has died, poll() says so.
            self.pipe.send(task)

    def poll(self) -> Report | _Loss | None:
        """Return the end of the task, or None if it is still under way."""
        alive = self._process.is_alive()
        if self.pipe.poll():
            try:
                reply = self.pipe.recv()
            except (EOFError, OSError):
                alive = False
            else:
                if isinstance(reply, Report):
                    self.task = None
                    return reply
                return self._lose(f"raised {reply.strip().splitlines()[-1]}", reply)
        if not alive:
            self._process.join(5)
            return self._lose(f"{CRASHED}the process {_ending(self._process.exitcode)}")
        if self._place.value != self._seen:
            self._seen, self._seen_at = self._place.value, time.monotonic()
        limit = self._timeout if self._seen else max(self._timeout, _SECONDS_TO_START)
        if time.monotonic() - self._seen_at <= limit:
            return None
        self._process.terminate()
        self._process.join(2)
        cause = f"{HUNG}no result after {limit:g} s (if it is only slow, raise --timeout)"
        return self._lose(cause, cost=_COST_OF_A_HANG)

    def _lose(self, cause: str, detail: str = "", cost: int = 1) -> _Loss:
        self.stop()
        if not detail and self._stack_file.exists():
            lines = self._stack_file.read_text(encoding="utf-8", errors="replace").splitlines()
            detail = "\n".join([line for line in lines if line][:8])
        if cause.endswith(_MEMORY_SIGNS):
            detail += f"\n{_MEMORY_HINT}"
        _, check, case = (self._place.value.decode() or f"0  {_SETUP}").split(" ", 2)
        return _Loss(check, case, cause, detail.strip(), cost)

    def stop(self) -> None:
        if self._process is not None:
            self.pipe.close()
            # An idle process leaves by itself, and so runs its exit handlers.
            self._process.join(5 if self.task is None else 0)
            self._process.kill()
            self._process.join()
        self._process = self.task = None


def _ending(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def _serve(pipe: Any, place: Any, stack_file: Path) -> None:
    """The worker process: run tasks until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=_follow_parent, daemon=True).start()
    serial = itertools.count()

    def before_case(check: str, case: str) -> None:
        place.value = f"{next(serial)} {check} {case}".encode()

    with stack_file.open("w") as stacks:
        faulthandler.enable(stacks, all_threads=False)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, stacks, all_threads=False, chain=True)
        registry.list_ops()
        while True:
            try:
                task = pipe.recv()
            except EOFError:
                return
            before_case("", _SETUP)
            try:
                pipe.send(noting_cases(partial(_perform, task), task.options, before_case))
            except BaseException:  # A kernel may even call sys.exit().
                pipe.send(traceback.format_exc(limit=-4))


def _follow_parent() -> None:
    """Never leave a hung kernel running after the parent has been killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def noting_cases(
    run: Callable[[_engine.BeforeCase], Report],
    options: Options,
    before_case: _engine.BeforeCase = lambda check, case: None,
) -> Report:
    """Note which cases a run tries, of those that are expected to fail."""
    tried: dict[str, None] = {}

    def note(check: str, case: str) -> None:
        tried[case] = None
        before_case(check, case)

    report = run(note)
    return attrs.evolve(report, _named_cases=tuple(filter(options.excuses, tried)))


def _perform(task: Task, before_case: Callable[[str, str], None]) -> Report:
    if task.op == BACKEND_ITSELF:
        return _engine.run_backend(task.context, task.options, before_case)
    with kernels.host_fallback() if task.host_fallback else contextlib.nullcontext():
        if task.op == THE_NETWORKS:
            return training.check(task.context, task.options, before_case)
        if task.op == USERS_MODEL:
            return model.from_file(str(task.model), task.context, task.options, before_case)
        return _engine.run_op(registry.get_op(task.op), task.context, task.options, before_case)
