"""The five founding cases, on OpenCL devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg as mx


def test_a_move_keeps_the_gradient(first, second):
    a = mx.nd.ones((10, 10), ctx=mx.cpu())
    a.attach_grad()
    for factor, ctx in enumerate([first, second, mx.cpu()], 2):
        with mx.autograd.record():
            (a * factor).backward()
        a = a.as_in_context(ctx)
        assert a.context == a.grad.context == ctx
        assert a.grad.tolist() == [[factor] * 10] * 10


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_unused_half_of_a_split(second, dtype):
    x = mx.nd.arange(16, dtype=dtype, ctx=second).reshape((4, 4))
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.split(x, axis=0, num_outputs=2)
    y[0].backward()
    assert (x.grad.dtype, x.grad.context) == (x.dtype, second)
    assert x.grad.tolist() == [[1] * 4] * 2 + [[0] * 4] * 2


def test_an_unused_factor_of_gelqf(second):
    a = mx.nd.Cast(mx.nd.random.normal(shape=(2, 3), ctx=second, dtype="float32"), dtype="float64")
    a.attach_grad()
    with pytest.raises(mx.errors.DeviceError, match="host_fallback"):
        mx.nd.linalg.gelqf(a)
    with mx.host_fallback() as counts:
        with mx.autograd.record():
            total = mx.nd.sum(mx.nd.linalg.gelqf(a)[1])
        total.backward()
    assert counts and not counts.keys() & set(mx.backend.REQUIRED_PRIMITIVES)
    assert (a.grad.dtype, a.grad.context) == (numpy.float64, second)

    def by_numpy(matrix):
        return numpy.linalg.qr(matrix.T)[1].sum()

    steps = 1e-6 * numpy.eye(6).reshape(6, 2, 3)
    slopes = [(by_numpy(a.asnumpy() + h) - by_numpy(a.asnumpy() - h)) / 2e-6 for h in steps]
    assert_allclose(a.grad.asnumpy().ravel(), slopes, atol=1e-7)


def test_a_hybridized_block_returns_its_own_parameter(second):
    class Layer(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.foo = self.params.get(name="foo", shape=1, init=mx.init.Uniform(1))

        def hybrid_forward(self, F, x, foo):
            return foo

    net = Layer()
    net.initialize(ctx=second)
    net.hybridize()
    with mx.autograd.record():
        (net(mx.nd.ones(1, ctx=second)) * 2).backward()
    assert net.foo.grad(second).tolist() == [2]


def test_one_graph_many_threads_each_with_its_own_backward(first, second):
    op = mx.CachedOp(mx.sym.sin(mx.sym.var("in")), flags={"static_alloc": True}, thread_safe=True)

    def work(number):
        rng, ctx = numpy.random.default_rng(number), (first, second)[number % 2]
        for shape in [(3,), (number + 1, 2), (), (70, 70)] * 3:
            data, head = rng.normal(size=(2, *shape)).astype("float32")
            x, x_grad = mx.nd.array(data, ctx), mx.nd.zeros(shape, ctx)
            mx.autograd.mark_variables([x], [x_grad])
            with mx.autograd.record():
                y = op(x)
            mx.autograd.backward([y], [mx.nd.array(head, ctx)], retain_graph=True)
            assert_allclose(x_grad.asnumpy(), head * numpy.cos(data), rtol=1e-5, atol=1e-6)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_last_batch_smaller_than_the_number_of_contexts(first, second):
    contexts = [first, mx.cpu(0), mx.cpu(1), mx.cpu(2), second]
    w = mx.gluon.Parameter("w", shape=(1,), init="zeros")
    w.initialize(ctx=contexts)
    trainer = mx.gluon.Trainer([w], "sgd", {"learning_rate": 1})
    for size in (5, 3):
        parts = mx.gluon.utils.split_and_load(mx.nd.ones((size, 1)), contexts, even_split=False)
        with mx.autograd.record():
            losses = [part * w.data(part.context) for part in parts]
        mx.autograd.backward(losses)
        trainer.step(size)
    assert [w.data(ctx).item() for ctx in contexts] == [-2] * 5
