"""The sources of plugins with known faults."""

AWKWARD_NAME = '<script>"it\'s" & $(x)</script>\nop'
AWKWARD_ERROR = "<b>bold</b> ]]> \x1b[31m \x00 \ud800"

OPS = f"""
import os, signal, time
import numpy, opreg

def declare(name, kernel, backend="cpu_numpy"):
    @opreg.primitive(name, shape=lambda x: x, dtype=opreg.rules.floating,
                     examples=[opreg.example((3, 4))], differentiable=False)
    def double(x):
        return x + x
    double.kernel(backend)(kernel)
    return double

def crash(x):
    os.kill(os.getpid(), signal.SIGKILL)

def on_empty_float16(fault):
    return lambda x: fault(x) if x.size == 0 and x.dtype == "float16" else x + x

def complain(x):
    raise RuntimeError({AWKWARD_ERROR!r})

def opreg_operators():
    return [
        declare("t.sound", lambda x: 2 * x),
        declare("t.misnamed", lambda x: 3 * x, backend="cpu_numby"),
        declare("t.wrong", lambda x: 3 * x),
        declare("t.crashes", on_empty_float16(crash)),
        declare("t.always_crashes", crash),
        declare("t.hangs", on_empty_float16(lambda x: time.sleep(3600))),
        declare({AWKWARD_NAME!r}, complain),
    ]
"""

BACKENDS = """
import numpy, opreg
from opreg_cpu_numpy.backend import CpuBackend

class Sloppy(CpuBackend):
    name = device_type = "sloppy"

    def select(self, call):
        if call.name == "bitwise_xor" and call.inputs[0].dtype in ("int8", "uint8"):
            return numpy.bitwise_or
        if call.name == "sin" and call.inputs[0].dtype == "float32":
            return lambda x: numpy.sin(x) * numpy.float32(1.00002)
        return super().select(call)

class Unplugged(CpuBackend):
    name = device_type = "unplugged"

    def device_count(self):
        raise opreg.errors.DeviceError("the cable is out")

def opreg_backends():
    return [Sloppy(), Unplugged()]
"""

MANIFEST = """
[[expected_failure]]
op = "bitwise_xor"
dtype = ["int8", "uint8"]
reason = "bytes use <or>"

[[tolerance]]
op = "sin"
dtype = "float32"
scale = 100
reason = "a fast sine"
"""

BROKEN = "raise ImportError('libacme.so is missing')"
