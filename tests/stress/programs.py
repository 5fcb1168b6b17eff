"""Random programs of views, writes and arithmetic, and a plain NumPy model to hold them to.

The model keeps one flat memory for each base, and an array is the positions that it shows. Its
derivatives come from the complex step, which is exact to rounding, and in which stopping a gradient
is dropping the imaginary part.
"""

import random

import numpy

import opreg
from opreg import autograd, np

SHAPES = [(2, 3), (4, 2, 3), (16, 2), (3,), (), (0, 2)]
STEP = 1e-30


class Model:
    def __init__(self, memory, places=None):
        self.memory = numpy.array(memory, complex).reshape(-1) if places is None else memory
        size = self.memory.size
        self.places = numpy.arange(size).reshape(numpy.shape(memory)) if places is None else places

    @property
    def values(self):
        return self.memory[self.places]


class Square(autograd.Function):
    def forward(self, x):
        self.kept = {"inputs": [x]}
        return x * x, x

    def backward(self, of_square, of_same):
        return 2 * of_square * self.kept["inputs"][0] + of_same


def paused_sine(x):
    with autograd.pause():
        return np.sin(x)


def there_and_back(x):
    return (x.as_in_context(opreg.cpu(1)) * 0.5).as_in_context(opreg.cpu(0))


# Each is written for opreg, then for NumPy.
MAPS = {
    "sin": (np.sin, numpy.sin),
    "tanh": (np.tanh, numpy.tanh),
    "copy": (lambda x: x.copy(), lambda x: x),
    "centre": (lambda x: x - x.sum() / 16, lambda x: x - x.sum() / 16),
    "move": (there_and_back, lambda x: x * 0.5),
    "function": (lambda x: np.sin(Square()(x)[0]), lambda x: numpy.sin(x * x)),
    "second output": (lambda x: Square()(x)[1], lambda x: x),
    "split": (lambda x: np.unstack(np.stack([x, -x]))[1], lambda x: -x),
}
STOPS = {
    "detach": (lambda x: x.detach(), numpy.real),
    "pause": (paused_sine, lambda x: numpy.sin(x.real)),
}


def random_key(rng, shape):
    slices = [slice(None), slice(None, None, -1), slice(0, None, 2), slice(-2, None), slice(1, 1)]
    entries = [rng.choice([*slices[:4], *slices, *([0, -1] * 2 if n else [])]) for n in shape]
    return (*entries, *[None] * (rng.random() < 0.2), ...)


def view_of(x, kind, detail):
    return x[detail] if kind == "slice" else getattr(x, kind)(detail)


def random_program(seed, length, stops):
    """Return the inputs' values, the instructions, and which arrays are returned."""
    rng, values = random.Random(seed), numpy.random.default_rng(seed)
    inputs = [values.uniform(-1, 1, rng.choice(SHAPES)) for _ in range(3)]
    shapes, program = [x.shape for x in inputs], []
    for _ in range(length):
        target = rng.choice([rng.randrange(len(shapes)), len(shapes) - 1])
        shape, blank = shapes[target], numpy.zeros(shapes[target])
        kind = rng.choice(["slice", "transpose", "reshape", "map", "map", "set", "set", "update"])
        if kind in ("set", "update"):
            key = random_key(rng, shape) if rng.random() < 0.7 else ...
            if shape and shape[0] > 1 and rng.random() < 0.15:
                key = [shape[0] - 1, 0]
            alike = [i for i, other in enumerate(shapes) if other in (blank[key].shape, ())]
            source = rng.choice(alike) if alike and rng.random() < 0.8 else None
            program.append((kind, target, (key, source, rng.randrange(len(shapes)))))
            continue
        if kind == "map":
            detail = rng.choice([*MAPS, *(STOPS if stops else ())])
        elif kind == "slice":
            detail = random_key(rng, shape)
        elif kind == "transpose":
            detail = tuple(rng.sample(range(len(shape)), len(shape)))
        else:
            detail = (2, -1) if blank.size and blank.size % 2 == 0 else (-1,)
        program.append((kind, target, detail))
        shapes.append(shape if kind == "map" else view_of(blank, kind, detail).shape)
    return inputs, program, [rng.randrange(len(shapes)) for _ in range(4)]


def run(program, arrays):
    arrays = list(arrays)
    for kind, target, detail in program:
        x = arrays[target]
        if kind == "map":
            arrays.append((MAPS | STOPS)[detail][0](x))
        elif kind in ("set", "update"):
            key, source, other = detail
            value = np.sin(arrays[other].sum()) if source is None else arrays[source]
            if kind == "set":
                x[key] = value
            else:
                x[key] *= value
        else:
            arrays.append(view_of(x, kind, detail))
    return arrays


def run_model(program, arrays):
    arrays = list(arrays)
    for kind, target, detail in program:
        x = arrays[target]
        if kind == "map":
            arrays.append(Model((MAPS | STOPS)[detail][1](x.values)))
        elif kind in ("set", "update"):
            key, source, other = detail
            value = (
                numpy.sin(arrays[other].values.sum()) if source is None else arrays[source].values
            )
            places = x.places[key]
            x.memory[places] = value if kind == "set" else x.memory[places] * value
        else:
            arrays.append(Model(x.memory, view_of(x.places, kind, detail)))
    return arrays


def modelled(program, inputs, returned):
    """Return every array's final values, and the gradient of `loss` for each input."""

    def final(inputs):
        return [x.values for x in run_model(program, map(Model, inputs))]

    grads = [numpy.zeros(x.shape) for x in inputs]
    for position, grad in enumerate(grads):
        for index in numpy.ndindex(grad.shape):
            nudged = [numpy.array(x, complex) for x in inputs]
            nudged[position][index] += STEP * 1j
            grad[index] = loss(numpy, final(nudged), returned).imag / STEP
    return [x.real for x in final(inputs)], grads


def loss(xp, arrays, returned):
    return sum(xp.sum(xp.sin(arrays[i] + n)) for n, i in enumerate([0, *returned]))
