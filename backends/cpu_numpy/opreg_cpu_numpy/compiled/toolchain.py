"""Finding a C compiler, and turning source into a loaded library."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import attrs

from opreg.errors import DeviceError
from opreg_cpu_numpy.compiled import cache as disk

# None of these changes a result. -fopenmp-simd reads vector pragmas and needs no OpenMP library.
_EXACT = ("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
_COMMON = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pipe", "-pthread", "-w", *_EXACT)
# A second, narrower vector loop for the last few elements would take a third of the compile time.
_VECTOR = ("-march=native", "-fopenmp-simd", "--param=vect-epilogues-nomask=0")


@attrs.frozen
class Toolchain:
    command: tuple[str, ...]
    flags: tuple[str, ...]

    def contracting(self) -> "Toolchain":
        """Allow fused multiply-add, as BLAS uses it, for sums whose order is free anyway."""
        return Toolchain(self.command, (*self.flags, "-ffp-contract=fast"))

    def load(self, source: str) -> ctypes.CDLL:
        """Load the library for some source, from the cache if it is there."""
        status = Path(self.command[0]).stat()
        identity = (self, status.st_size, status.st_mtime_ns, _processor(), platform.libc_ver())
        key = hashlib.sha256(f"{identity}{source}".encode()).hexdigest()[:32]
        cached = disk.find(key)
        if cached is not None:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(cached))
        try:
            with tempfile.TemporaryDirectory(prefix="opreg-") as scratch:
                built = self._compile(source, Path(scratch), key)
                disk.store(key, built.read_bytes())
                try:
                    return ctypes.CDLL(str(built))
                except OSError:  # The temporary folder may be on a mount that runs no code.
                    return ctypes.CDLL(str(disk.find(key) or built))
        except OSError as error:
            raise DeviceError(f"cannot build kernels with {self.command[0]}: {error}") from error

    def _compile(self, source: str, scratch: Path, key: str) -> Path:
        (scratch / "kernels.c").write_text(source, encoding="utf-8")
        command = [*self.command, "kernels.c", "-o", f"{key}.so", *self.flags, "-lm"]
        done = subprocess.run(
            command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[:2000]
            raise DeviceError(
                f"the C compiler {self.command[0]} failed with status {done.returncode}; "
                f"set OPREG_CC=none to run graphs on NumPy\n{said}"
            )
        return scratch / f"{key}.so"


def address_of(library: ctypes.CDLL, name: str) -> int:
    """Return where a library has a symbol, or 0 if it has none."""
    function = getattr(library, name, None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


@cache
def _processor() -> str:
    """Describe the instruction set, since machines may share a home folder."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {platform.node()}"


def _compiler() -> tuple[str, ...]:
    if os.name != "posix":
        raise DeviceError("kernels are compiled only on POSIX systems")
    for variable in ("OPREG_CC", "CC"):
        if os.environ.get(variable, "").strip():
            name, *options = shlex.split(os.environ[variable])
            found = shutil.which(name)
            if found is None:
                raise DeviceError(f"{variable} is {name!r}, which is no program")
            return (os.path.abspath(found), *options)
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if found is None:
        raise DeviceError("no C compiler (cc, gcc or clang) is on the PATH")
    return (found,)


def _has_vector_math() -> bool:
    try:
        return hasattr(ctypes.CDLL("libmvec.so.1"), "_ZGVdN8v_erff")  # The last to be added.
    except OSError:
        return False


def candidates() -> Iterator[Toolchain]:
    """Yield ways to compile, fastest code first; raise DeviceError if there is no compiler."""
    command = _compiler()
    if _has_vector_math():
        yield Toolchain(command, (*_COMMON, *_VECTOR, "-DVECTOR_MATH", "-lmvec"))
    yield Toolchain(command, (*_COMMON, *_VECTOR))
    yield Toolchain(command, _COMMON)
