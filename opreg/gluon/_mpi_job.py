"""This process's part in an MPI job, which must end with a message rather than hang.

Every exchange starts with a meeting, at which each rank says what it is about to do. How the
others learn that a rank has left depends on how far it came:

- With a Trainer, it attends one last meeting.
- With only MPI started, it publishes a name, which no message of the program can be mistaken for.
- Before that, it leaves a note in the launcher's folder. It cannot start MPI to say so, because
  that waits for all ranks, and the program may have no use for MPI.

Exceptions and exits are noticed from the import of `opreg.gluon` on. An exit before MPI has started
is noticed only by ranks on the same Linux machine, and only if Open MPI's `mpiexec` runs Python
directly.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opreg import random
from opreg.errors import DistributedError

# Where launchers put the number of ranks. `mpiexec` may itself run under Slurm, so that comes last.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_NAMES = f"opreg-{os.environ.get('PMIX_NAMESPACE', '')}-"  # Jobs may share a name server.
_FOLDER = os.environ.get("PMIX_SERVER_TMPDIR")  # One on each machine, deleted with the job.
_LEFT_EARLY = "has exited before making its Trainer, while others start MPI; all must make one"
_PROCESS = os.getpid()


def _launched() -> tuple[str, int]:
    """Return the launcher's variable, if any, and how many ranks it shows there to be at least."""
    for name in (*_SIZES, "PMIX_RANK"):
        if os.environ.get(name, "").isdecimal():
            return name, int(os.environ[name]) + (name not in _SIZES)
    return "", 1


def _running() -> Any:
    """Return mpi4py's MPI, if it is running with several ranks."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_on = mpi and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if is_on and mpi.COMM_WORLD.size > 1 else None


def _abort(cause: str) -> None:
    """End the whole job, if this process is one of several ranks."""
    if mpi := _running():
        try:
            # In one write, because the tracebacks of several ranks interleave.
            sys.stderr.write(f"opreg: rank {mpi.COMM_WORLD.rank} ends the job after {cause}\n")
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            mpi.COMM_WORLD.Abort(1)


@contextlib.contextmanager
def in_lockstep() -> Iterator[None]:
    """Between meetings the others cannot be told of an error, so it ends the job at once."""
    try:
        yield
    except BaseException as error:
        if _running():
            traceback.print_exc()
            _abort(f"{type(error).__name__}: {error}")
        raise


def _published(mpi: Any, name: str) -> str | None:
    try:
        return str(mpi.Lookup_name(_NAMES + name))
    except mpi.Exception:
        return None


def _seconds_until(is_done: Callable[[], object], pause: float) -> Iterator[int]:
    start, seconds = time.monotonic(), 0
    while not is_done():
        time.sleep(pause)
        if time.monotonic() - start > seconds + 1:
            seconds += 1
            yield seconds


class Job:
    """The ranks, once every one of them has come to make a Trainer."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except DistributedError:
            raise
        except (ImportError, RuntimeError) as error:
            raise DistributedError(
                f"kvstore='mpi' needs mpi4py and an MPI library, but: {error}. Install opreg's "
                "`mpi` extra, and an MPI such as Open MPI"
            ) from error
        variable, size = _launched()
        if size > 1 and MPI.COMM_WORLD.size == 1:
            raise DistributedError(
                f"this process was launched as one of several ranks ({variable}="
                f"{os.environ[variable]}), but mpi4py's {MPI.get_vendor()[0]} sees a world of one, "
                "so each would train alone. Start the job with that MPI's own mpiexec"
            )
        _watch_exit()
        _watch_finalize()
        self.mpi: Any = MPI
        self.rank: int = MPI.COMM_WORLD.rank
        duplicate, request = MPI.COMM_WORLD.Idup()  # Apart from the program's own messages.
        for _ in _seconds_until(request.Test, 0.001):
            if departed := _published(MPI, "departed"):
                raise DistributedError(
                    f"rank {departed} has exited before making its Trainer, "
                    f"while rank {self.rank} waits for it; every rank must make one"
                )
        self.world: Any = duplicate
        self.trainers = itertools.count()
        self.stream = random._Cursor(0)  # One for all Trainers, or their models would draw alike.
        self._departed: int | None = None

    def meet(self, message: Any) -> list[Any]:
        if self._departed is None:
            messages: list[Any] = self.world.allgather(message)
            if None not in messages:
                return messages
            self._departed = messages.index(None)
        raise DistributedError(
            f"rank {self._departed} has exited while rank {self.rank} is still training; "
            "every rank must call step() equally often, even without data"
        )

    def leave(self) -> None:
        if self._departed is None:
            self.world.allgather(None)


join = functools.cache(Job)


def own_rank() -> int:
    """Return this process's rank if it trains on MPI, and otherwise 0."""
    return join().rank if join.cache_info().currsize else 0


@functools.cache
def _leave() -> None:
    if os.getpid() != _PROCESS:
        return
    if mpi := _running():
        if join.cache_info().currsize:
            join().leave()
        else:
            with contextlib.suppress(mpi.Exception):  # Another rank has left before.
                mpi.Publish_name(f"{_NAMES}departed", str(mpi.COMM_WORLD.rank))
    elif not _Start.is_tried and _is_whole_rank() and _swap_notes("exited", "starting"):
        try:
            rank = os.environ["PMIX_RANK"]
            sys.stderr.write(f"opreg: rank {rank} {_LEFT_EARLY}\n")
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)  # It is too late for any other way to fail, on which the launcher acts.


def _swap_notes(own: str, other: str) -> str | None:
    """Leave a note, and name a rank that left the other. Of two ranks, one sees the other's."""
    if _FOLDER and (rank := os.environ.get("PMIX_RANK")):
        with contextlib.suppress(OSError):
            Path(_FOLDER, f"{_NAMES}{own}.{rank}").touch()
            for note in Path(_FOLDER).glob(f"{_NAMES}{other}.*"):
                return note.suffix[1:]
    return None


class _Start:
    """Sees the import that starts MPI, which would wait forever for a rank that has exited."""

    is_tried = "mpi4py.MPI" in sys.modules

    @classmethod
    def find_spec(cls, name: str, *_: object) -> None:
        if name == "mpi4py.MPI":
            cls.is_tried = True
            if sys.modules["mpi4py"].rc.initialize and (rank := _swap_notes("starting", "exited")):
                raise DistributedError(f"rank {rank} {_LEFT_EARLY}")


def _is_whole_rank() -> bool:
    """Say whether the launcher started this very process, so that the rank ends with it."""
    try:
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False
    return b"\0PMIX_RANK=" not in b"\0" + inherited


@functools.cache
def _watch_exit() -> None:
    report = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        try:
            report(kind, error, frames)
        finally:
            _abort(f"{kind.__name__}: {error}")

    sys.excepthook = report_and_abort
    atexit.register(_leave)


def _watch_finalize() -> None:
    """`MPI.Finalize()` waits for the others, but first deletes the attributes of COMM_SELF."""
    if mpi := _running():
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave()), True)


# A rank can leave before it makes its Trainer, while the others already wait in theirs.
if _launched()[0]:
    sys.meta_path.insert(0, _Start)
    _watch_exit()
    _watch_finalize()
