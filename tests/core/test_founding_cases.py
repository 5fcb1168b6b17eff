"""The five faults that opreg was founded on, as their reporters wrote them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg as mx


def test_a_move_keeps_the_gradient():
    a = mx.nd.ones((10, 10), ctx=mx.cpu())
    a.attach_grad()
    with mx.autograd.record():
        (a * 3).backward()
    a = a.as_in_context(mx.cpu(1))
    assert a.context == a.grad.context == mx.cpu(1)
    assert_array_equal(a.grad.asnumpy(), numpy.full((10, 10), 3))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_unused_half_of_a_split(dtype):
    x = mx.nd.arange(16, dtype=dtype).reshape((4, 4))
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.split(x, axis=0, num_outputs=2)
    y[0].backward()
    assert x.grad.dtype == numpy.dtype(dtype)
    assert x.grad.tolist() == [[1] * 4] * 2 + [[0] * 4] * 2


def test_an_unused_factor_of_gelqf():
    normal = mx.nd.random.normal(shape=(2, 3), ctx=mx.cpu(), dtype="float32")
    a = mx.nd.Cast(normal, dtype="float64")
    a.attach_grad()
    with mx.autograd.record():
        q, lower = mx.nd.linalg.gelqf(a)
        total = mx.nd.sum(lower)
    total.asscalar()
    total.backward()
    unused = a.grad.asnumpy()
    with mx.autograd.record():
        q, lower = mx.nd.linalg.gelqf(a)
        total = mx.nd.sum(lower) + mx.nd.sum(mx.nd.BlockGrad(q) * 0)
    total.backward()
    assert unused.dtype == numpy.float64
    assert_array_equal(unused, a.grad.asnumpy())

    def by_numpy(matrix):
        return numpy.linalg.qr(matrix.T)[1].sum()

    steps = 1e-6 * numpy.eye(6).reshape(6, 2, 3)
    slopes = [(by_numpy(a.asnumpy() + h) - by_numpy(a.asnumpy() - h)) / 2e-6 for h in steps]
    assert_allclose(unused.ravel(), slopes, atol=1e-7)


def test_a_hybridized_block_returns_its_own_parameter():
    class Layer(mx.gluon.HybridBlock):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            with self.name_scope():
                self.foo = self.params.get(name="foo", shape=1, init=mx.init.Uniform(1))

        def hybrid_forward(self, F, x, foo):
            return foo

    net = Layer(prefix="layer0_")
    net.initialize()
    net.hybridize()
    with mx.autograd.record():
        (net(mx.nd.ones(1)) * 2).backward()
    assert net.collect_params()["layer0_foo"].grad().tolist() == [2]


def test_one_graph_many_threads_each_with_its_own_backward():
    op = mx.CachedOp(mx.sym.sin(mx.sym.var("in")), flags={"static_alloc": True}, thread_safe=True)
    together = threading.Barrier(8)

    def work(number):
        rng = numpy.random.default_rng(number)
        together.wait()
        for shape in [(3,), (number + 1, 2), (), (70, 70)] * 5:
            data, head = rng.normal(size=(2, *shape)).astype("float32")
            x, x_grad = mx.nd.array(data), mx.nd.zeros(shape)
            mx.autograd.mark_variables([x], [x_grad])
            with mx.autograd.record():
                y = op(x)
            for _ in range(2):
                mx.autograd.backward([y], [mx.nd.array(head)], retain_graph=True)
                assert_allclose(x_grad.asnumpy(), head * numpy.cos(data), rtol=1e-5, atol=1e-6)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_last_batch_smaller_than_the_number_of_contexts():
    contexts = [mx.cpu(i) for i in range(5)]
    w = mx.gluon.Parameter("w", shape=(1,), init="zeros")
    w.initialize(ctx=contexts)
    trainer = mx.gluon.Trainer([w], "sgd", {"learning_rate": 1})
    for size in (5, 3):
        parts = mx.gluon.utils.split_and_load(mx.nd.ones((size, 1)), contexts, even_split=False)
        assert [part.shape for part in parts] == [(1, 1)] * size
        with mx.autograd.record():
            losses = [part * w.data(part.context) for part in parts]
        for loss in losses:
            loss.backward()
        trainer.step(size)
    assert [w.data(ctx).item() for ctx in contexts] == [-2] * 5
