"""Devices, streams and events. Work is done at once, but its order is accounted for."""

from types import SimpleNamespace

from cupy import _host_kernels, _machine
from cupy._host_kernels import Module
from cupy._machine import clock, counts, seen, thread

__all__ = [
    "Device",
    "Event",
    "Module",
    "Stream",
    "get_current_stream",
    "memory",
    "nvrtc",
    "runtime",
]


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Device:
    compute_capability = "90"

    def __init__(self, device):
        self.id = device

    def __enter__(self):
        if not 0 <= self.id < _machine.DEVICES:
            raise CUDARuntimeError(101)
        thread.entered.append(thread.device)
        thread.device = self.id
        return self

    def __exit__(self, *error):
        thread.device = thread.entered.pop()


class Event:
    def __init__(self, disable_timing=False):
        self._device, self._time = thread.device, 0


class Stream:
    null = None
    ptr = 7

    def __enter__(self):
        thread.entered.append(thread.stream)
        thread.stream = self if self.ptr else None
        return self

    def __exit__(self, *error):
        thread.stream = thread.entered.pop()

    def record(self, event):
        if event._device != thread.device:
            raise CUDARuntimeError(400)
        event._time = next(clock)
        return event

    def wait_event(self, event):
        known = seen[thread.device]
        known[event._device] = max(known[event._device], event._time)

    def synchronize(self):
        counts["waits"] += 1


Stream.null = Stream()
Stream.null.ptr = 0


def get_current_stream():
    return thread.stream or Stream.null


def _properties(device):
    return {"name": b"simulated GPU", "major": 9, "minor": 0, "totalGlobalMem": _machine.CAPACITY}


memory = SimpleNamespace(OutOfMemoryError=_machine.OutOfMemoryError)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    driverGetVersion=lambda: 13000,
    getDevice=lambda: thread.device,
    getDeviceCount=lambda: _machine.DEVICES,
    getDeviceProperties=_properties,
)
nvrtc = SimpleNamespace(
    NVRTCError=_host_kernels.NVRTCError,
    compileProgram=_host_kernels.compile_program,
    createProgram=lambda src, name, headers, include_names: SimpleNamespace(text=src),
    destroyProgram=lambda prog: None,
    getCUBIN=lambda prog: prog.library,
    getPTX=lambda prog: prog.library,
    getProgramLog=lambda prog: prog.log,
    getSupportedArchs=lambda: (80, 90),
)
