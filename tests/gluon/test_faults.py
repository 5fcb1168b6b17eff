"""Faults that users of other frameworks have hit with blocks and parameters."""

import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg as mx
from opreg import autograd, gluon, nd
from opreg.gluon import nn

OWN_PARAMETER = """
import opreg as mx

class Layer(mx.gluon.HybridBlock):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.foo = self.params.get(name="foo", shape=1, init=mx.init.Uniform(1))
    def hybrid_forward(self, F, x, foo):
        return foo
net = Layer(); net.initialize(); net.hybridize()
with mx.autograd.record():
    (net(mx.nd.ones(1)) * 2).backward()
print(net.collect_params()["layer0_foo"].grad().tolist())
"""


def attached(values):
    x = nd.array(values)
    x.attach_grad()
    return x


class Scale(gluon.HybridBlock):
    def __init__(self, through=lambda w: w):
        super().__init__()
        self.through = through
        self.w = self.params.get("w", shape=2, init="ones")

    def hybrid_forward(self, F, x, w):
        return self.through(w) * x


def test_a_hybridized_block_returns_its_own_parameter():
    # In a process of its own, because the name counts the layers made so far.
    done = subprocess.run([sys.executable, "-c", OWN_PARAMETER], capture_output=True, text=True)
    assert done.stdout == "[2.0]\n", done.stderr


def test_an_unused_output_adds_no_nan(ready):
    block = ready(nn.HybridLambda(lambda F, x: (2 * x, F.sqrt(x) + 1)))
    x = attached([0, 4])
    with autograd.record():
        first, _ = block(x)
    first.backward()
    assert x.grad.tolist() == [2, 2]


def test_an_unused_input_and_an_unused_deferred_layer(ready):
    class Idle(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.never = nn.Dense(3)

        def hybrid_forward(self, F, x, ignored):
            return x * 2

    block, x = ready(Idle()), attached([1, 2])
    with autograd.record():
        y = block(x, attached([5]))
    y.backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 4], [2, 2])
    assert block.never.weight.shape == (3, 0)


def test_a_block_sees_the_mode_of_each_call(ready):
    block = ready(nn.HybridLambda(lambda F, x: x * (2 if autograd.is_training() else 3)))
    for _ in range(2):
        with autograd.train_mode():
            assert block(nd.ones(1)).tolist() == [2]
        assert block(nd.ones(1)).tolist() == [3]


def test_indexing_shapes_and_broadcasting(ready):
    block = ready(nn.HybridLambda(lambda F, x: x + x[0] * x.shape[0]))
    assert block(nd.array([[1, 2], [3, 4]])).tolist() == [[3, 6], [5, 8]]
    assert block(nd.array([[1, 2]])).tolist() == [[2, 4]]


def test_a_python_number_is_not_frozen(ready):
    block = ready(nn.HybridLambda(lambda F, x, n: x + n))
    assert [block(nd.ones(1), n).item() for n in (2, 3, 2)] == [3, 4, 3]


def test_second_derivative(ready):
    block, x = ready(nn.HybridLambda(lambda F, x: F.sin(F.sin(F.sin(x))))), attached([1])
    with autograd.record():
        slope = autograd.grad(block(x), x, create_graph=True)
    slope.backward()
    assert x.grad.item() == pytest.approx(-0.6598, abs=1e-4)


def test_batch_norm_updates_its_statistics_without_backward(ready):
    norm = ready(nn.BatchNorm(momentum=0.9))
    for expected in (0.2, 0.38):
        with autograd.record():
            norm(nd.array([[1], [3]]))
        assert norm.running_mean.data().item() == pytest.approx(expected)
    norm(nd.array([[7], [9]]))
    assert norm.running_mean.data().item() == pytest.approx(0.38)


def test_backward_uses_the_mode_of_forward(ready):
    norm, x = ready(nn.BatchNorm()), attached([[1], [3]])
    with autograd.record(train_mode=False):
        y = norm(x)
    y.backward()
    assert_allclose(x.grad, [[1 / math.sqrt(1 + 1e-5)]] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    "through",
    [
        lambda w: nd.clip(w, -5, 5),
        lambda w: nd.flip(nd.flip(w, axis=0), axis=0),
        lambda w: w.astype("float64"),
        lambda w: w.copy(),
        lambda w: w.as_in_context(mx.cpu(1)).as_in_context(mx.cpu(0)),
    ],
    ids=["clip", "flip", "astype", "copy", "move"],
)
def test_add_accumulates_through_any_op(ready, through):
    block = Scale(through)
    block.w.grad_req = "add"
    ready(block)
    for _ in range(2):
        with autograd.record():
            y = block(nd.array([3, 4]))
        y.backward()
    assert block.w.grad().tolist() == [6, 8]


def test_grad_req_can_change_after_first_use(ready):
    block = ready(Scale())

    def gradient_after(passes):
        for _ in range(passes):
            with autograd.record():
                y = block(attached([5, 5]))
            y.backward()
        return block.w.grad().tolist()

    assert gradient_after(2) == [5, 5]
    block.w.grad_req = "add"
    assert gradient_after(2) == [10, 10]
    block.w.grad_req = "null"
    with pytest.raises(RuntimeError, match="grad_req is 'null'"):
        gradient_after(1)
    block.w.grad_req = "write"
    assert gradient_after(2) == [5, 5]


def test_threads_that_make_the_first_call_share_one_set_of_weights(ready):
    drawn, start = [], threading.Barrier(4)

    class Counted(mx.init.Uniform):
        def _init_weight(self, name, arr):
            drawn.append(name)
            threading.Event().wait(0.02)  # Lets the others arrive while this one initializes.
            super()._init_weight(name, arr)

    layer, x = ready(nn.Dense(3), Counted()), nd.ones((2, 5))

    def call(_):
        start.wait()
        return layer(x).asnumpy()

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, range(4)))
    assert drawn == [layer.weight.name]
    for output in outputs:
        assert_array_equal(output, outputs[0])
    assert_allclose(outputs[0][0], layer.weight.data().asnumpy().sum(1), atol=1e-6)
