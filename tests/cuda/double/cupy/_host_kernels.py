"""Running raw kernels: the C++ compiler stands in for NVRTC, and shim.h for the GPU.

Each kernel's CUDA source stays in the folder $SIMULATED_KERNELS, for the real NVRTC to compile.
"""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from cupy._machine import counts, thread

_SHIM = Path(__file__).with_name("shim.h").read_text()
_COMPILER = ("g++", "-xc++", "-", "-shared", "-fPIC", "-nostdlib", "-pipe", "-w", "-O0")
_SIGNATURE = re.compile(r"^(?:KERNEL|extern \"C\" __global__ void) (\w+)\(([^)]*)\)", re.MULTILINE)
_MOST_THREADS = 1024
_MOST_PARAMETERS = 4096 // 8


class NVRTCError(RuntimeError):
    pass


def _signature(text):
    """Return the kernel's name, and its parameters' types."""
    name, parameters = _SIGNATURE.search(text).groups()
    return name, [re.sub(r"\w+$", "", item).strip() for item in parameters.split(",")]


def compile_program(prog, options):
    if "--fmad=false" not in options or "--ftz=false" not in options:
        raise NVRTCError("the host can neither contract nor flush as a GPU would")
    name, types = _signature(prog.text)
    arguments = ", ".join(f"({kind})a[{place}]" for place, kind in enumerate(types))
    source = f"{_SHIM}{prog.text}\nLAUNCH({name}({arguments}))\n"
    folder = Path(os.environ["SIMULATED_KERNELS"])
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "draft")
            command = [*_COMPILER, "-ffp-contract=off", "-o", draft]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                prog.log = done.stderr
                raise NVRTCError("NVRTC_ERROR_COMPILATION")
            draft.with_suffix(".cu").write_text(prog.text)
            draft.with_suffix(".cu").replace(library.with_suffix(".cu"))
            draft.replace(library)
    prog.library = os.fsencode(library)


class Module:
    def load(self, cubin):
        self._path, self._device = Path(os.fsdecode(cubin)), thread.device

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, name):
        found, types = _signature(module._path.with_suffix(".cu").read_text())
        assert found == name and len(types) <= _MOST_PARAMETERS
        self._takes_array = [kind.endswith("*") for kind in types]
        assert all(kind.endswith(("*", "i64")) for kind in types)
        self._pack = struct.Struct(f"{len(types)}q").pack
        self._device = module._device
        # PyDLL holds the GIL, since the shim's thread numbers are globals.
        self._launch = ctypes.PyDLL(str(module._path)).launch

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        if self._device != thread.device:
            raise RuntimeError("CUDA_ERROR_INVALID_HANDLE: the module is on another device")
        if not (0 < blocks < 1 << 31 and 0 < threads <= _MOST_THREADS):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
        words, touched = [], []
        for argument, takes_array in zip(args, self._takes_array, strict=True):
            if takes_array:
                assert argument._values.flags.c_contiguous, "a raw kernel ignores strides"
                argument.data.mem._use()
                touched.append(argument.data.mem)
            else:
                assert type(argument) is int, "only a Python int is sure to arrive as an int64"
            words.append(argument.data.ptr if takes_array else argument)
        counts["launches"] += 1
        self._launch(self._pack(*words), blocks, threads)
        for memory in touched:
            memory._check_fences()
