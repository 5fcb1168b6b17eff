"""The ops that the runtime has C code for, and how each call's arguments are laid out."""

from opreg.backend import Call
from opreg.codegen import Routine
from opreg.extend import Layout

_TYPES = {"f": "f32", "d": "f64"}


def has_routine(call: Call) -> bool:
    is_product = call.name in ("matmul", "batch_matmul")
    return is_product and all(spec.dtype.char in _TYPES for spec in call.inputs if spec)


def _operand(layout: Layout) -> tuple[int, int]:
    """Return whether a matrix is stored by columns, and its leading size."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return 0, down if rows > 1 else columns
    return 1, across if columns > 1 else rows


def arguments_of(routine: Routine) -> tuple[str, list[int], int]:
    """Return the C function's name, its arguments and its cost."""
    a, b = routine.layouts
    (output,) = routine.call.outputs or ()
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = list(zip(a.shape[:-2], a.strides, b.strides, strict=False))[::-1]
    arguments = [rows, columns, depth, *_operand(a), *_operand(b), len(batch)]
    arguments += [number for axis in batch for number in axis]
    return f"matmul_{_TYPES[output.dtype.char]}", arguments, output.size * depth
