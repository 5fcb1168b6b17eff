import asyncio
import gc
import math
import weakref

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, errors, nd, np


def attached(values, dtype="float32", grad_req="write", ctx=None):
    x = nd.array(values, dtype=dtype, ctx=ctx)
    x.attach_grad(grad_req)
    return x


def written_into_zeros(x):
    b = np.zeros(2)
    b[0:1] = 3 * x[0:1]
    return b + x


def written_through_a_view(x):
    y = np.stack([x, x * x])
    column = y.T[0]
    y[1][0] = 5 * x[1]
    return column * 2


def overwritten(x):
    y = x * 2
    y[:] = 7
    return y


def updated_in_place(x):
    y = x * 1
    y *= x
    y[1] += x[0]
    return y


class Negated(autograd.Function):
    def forward(self, x):
        return x

    def backward(self, grad):
        return -grad


GRADIENTS = {
    "cast up": (lambda x: x.astype("float32") * 3, [1, 2], "float16", [3, 3]),
    "times integers": (lambda x: x * np.asarray([1, 0]), [1, 2], "float32", [1, 0]),
    "write": (written_into_zeros, [1, 2], "float32", [4, 1]),
    "write through a view": (written_through_a_view, [1, 2], "float32", [2, 10]),
    "overwritten": (overwritten, [1, 2], "float32", [0, 0]),
    "in place": (updated_in_place, [1, 2], "float64", [3, 4]),
    "0-d": (lambda x: x**2, 3, "float32", 6),
    "function": (lambda x: Negated()(x) * 2, [1], "float32", [-2]),
    "tied max": (np.max, [2, 2, 1], "float32", [0.5, 0.5, 0]),
    "tied maximum": (lambda x: np.maximum(x[0], x[1]), [1, 1], "float32", [0.5, 0.5]),
    "norm of zero": (nd.norm, [0, 0], "float32", [0, 0]),
    "softmax": (lambda x: nd.softmax(x)[0], [0, 0, -math.inf], "float32", [0.25, -0.25, 0]),
    "blocked": (lambda x: nd.BlockGrad(x) * 2, [1, 2], "float32", [0, 0]),
    "detached": (lambda x: x.detach() * x, [1, 2], "float32", [1, 2]),
    "moved": (lambda x: x.as_in_context(opreg.cpu(1)) * 3, [1, 2], "float64", [3, 3]),
    "overlapping slices": (lambda x: x[:2] * x[1:] + x[0], [1, 2, 3], "float32", [4, 4, 2]),
}


@pytest.mark.parametrize("compile", [None, "never", "always"])
@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients(case, compile):
    function, values, dtype, expected = GRADIENTS[case]
    function = opreg.CachedOp(function, {"compile": compile}) if compile else function
    x = attached(values, dtype)
    x.grad[...] = 99
    with autograd.record():
        y = function(x)
    y.backward()
    assert (x.grad.shape, x.grad.dtype, x.grad.context) == (x.shape, x.dtype, x.context)
    assert x.grad.tolist() == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.clip(x, 0, 5),
        np.flip,
        lambda x: x.astype("float64"),
        lambda x: x.copy(),
        lambda x: x.as_in_context(opreg.cpu(1)),
    ],
)
def test_two_passes_add_up(function):
    x = attached([1, 2], grad_req="add")
    for _ in range(2):
        with autograd.record():
            y = function(x) * 3
        y.backward()
    assert x.grad.tolist() == [6, 6]


def test_a_later_write_leaves_the_recorded_gradient_alone():
    x, c = attached([1, 2]), nd.array([3, 4])
    with autograd.record():
        y = np.exp(x * c - x * c) * x * c
    c[0] = c[:] = x[1] = y[0] = 100
    y.backward()
    assert_allclose(x.grad.asnumpy(), [3, 4])


def test_an_attached_array_written_while_recording_is_a_leaf_again_afterwards():
    x = nd.arange(4).reshape(2, 2)
    x.attach_grad()
    with autograd.record():
        x[0] = 5
        y = x * x
    y.backward()
    assert x.grad.tolist() == [[0, 0], [4, 6]]
    with autograd.record():
        y = x * x
    y.backward()
    assert x.grad.tolist() == [[10, 10], [4, 6]]


def test_attaching_to_an_intermediate_keeps_the_graph_whole():
    x = attached([1, 2])
    with autograd.record():
        y = x**2
        y.attach_grad()
        z = 3 * y
    z.backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([6, 12], [3, 3])


def test_higher_orders():
    x = attached([1, 2])
    with autograd.record():
        derivative = x**3
        for expected in ([3, 12], [6, 12], [6, 6], [0, 0]):
            derivative = autograd.grad(derivative, x, create_graph=True)
            assert derivative.tolist() == expected
    assert x.grad.tolist() == [0, 0]


def test_a_function_is_differentiable_twice_through_what_it_saved():
    class Exp(autograd.Function):
        def forward(self, x):
            y = np.exp(x)
            self.save_for_backward(y)
            return y

        def backward(self, grad):
            return grad * self.saved_tensors[0]

    x, exp = attached([0.5]), Exp()
    with autograd.record():
        slope = autograd.grad(exp(x) + exp(2 * x), x, create_graph=True)
    slope.backward()
    assert x.grad.item() == pytest.approx(math.exp(0.5) + 4 * math.exp(1))


def test_complex_gradients_are_conjugated():
    z = attached([1 + 2j], "complex128")
    with autograd.record():
        y = np.real(z * z)
    y.backward()
    assert z.grad.tolist() == [2 - 4j]


def test_a_move_brings_the_gradient_as_it_was_and_its_request():
    x = attached([1, 2], grad_req="add")
    x.grad[:] = 5
    moved = x.as_in_context(opreg.cpu(1))
    x.grad[:] = 0
    with autograd.record():
        y = moved * 2
    y.backward()
    assert (moved.grad.tolist(), x.grad.tolist()) == ([7, 7], [0, 0])
    assert x.as_in_context(opreg.cpu(1), copy_grad=False).grad is None


def test_backward_uses_the_mode_of_its_forward():
    class Mode(autograd.Function):
        def forward(self, x):
            return x

        def backward(self, grad):
            return grad * (2 if autograd.is_training() else 3)

    x = attached([1])
    with autograd.record():
        y = Mode()(x)
        with autograd.predict_mode():
            y = Mode()(y)
    y.backward()
    assert x.grad.item() == 6
    assert not autograd.is_training()


def test_modes_belong_to_their_task():
    async def main():
        inside, asked = asyncio.Event(), asyncio.Event()

        async def recorder():
            with autograd.record(), opreg.cpu(3):
                inside.set()
                await asked.wait()

        async def asker():
            await inside.wait()
            asked.set()
            return autograd.is_recording(), opreg.current_context()

        return (await asyncio.gather(recorder(), asker()))[1]

    assert asyncio.run(main()) == (False, opreg.cpu(0))


def test_mistakes_are_named_and_change_nothing():
    x = attached([[1, 2], [3, 4]])
    with pytest.raises(errors.AutogradError, match="not recorded"):
        (x * 2).backward()
    with autograd.record():
        y = x * x
    with pytest.raises(errors.ShapeError, match=r"\(1,\).*\(2, 2\)"):
        y.backward(nd.ones(1))
    with pytest.raises(errors.ContextError, match=r"cpu\(1\).*cpu\(0\)"):
        y.backward(nd.ones((2, 2), ctx=opreg.cpu(1)))
    y.backward()
    with pytest.raises(errors.AutogradError, match="retain_graph=True"):
        y.backward(nd.zeros((2, 2)))
    assert x.grad.tolist() == [[2, 4], [6, 8]]
    with pytest.raises(errors.DTypeError, match="int64"):
        np.arange(3).attach_grad()
    with pytest.raises(errors.ArgumentError, match="'sum'"):
        x.attach_grad("sum")
    with pytest.raises(errors.DTypeError, match="float64"):
        autograd.mark_variables([x], [nd.zeros((2, 2), dtype="float64")])


def test_an_interrupted_backward_writes_no_gradient_and_restores_modes():
    class Interrupted(autograd.Function):
        def forward(self, x):
            return x

        def backward(self, grad):
            raise KeyboardInterrupt

    a, b = attached([1]), attached([1])
    with autograd.record():
        y = Interrupted()(a) + b * 2
    with pytest.raises(KeyboardInterrupt):
        y.backward()
    assert (b.grad.item(), autograd.is_training(), autograd.is_recording()) == (0, False, False)


def test_a_long_tape_needs_no_recursion():
    x = attached([1], "float64")
    with autograd.record():
        y = x
        for _ in range(20_000):
            y = y * 1.0001
    y.backward()
    assert x.grad.item() == pytest.approx(1.0001**20_000)


def test_backward_frees_what_the_tape_kept_without_the_collector():
    x = attached(numpy.ones(100))
    gc.disable()
    try:
        with autograd.record():
            hidden = np.tanh(x)
            y = (hidden * hidden).sum()
        kept = weakref.ref(hidden._buf)
        del hidden
        assert kept() is not None
        y.backward()
        assert kept() is None
    finally:
        gc.enable()
