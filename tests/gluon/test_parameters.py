import math

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import autograd, cpu, errors, gluon, init, nd


def made(initializer=None, shape=2, ctx=None, name="w", **kwargs):
    parameter = gluon.Parameter(name, shape=shape, **kwargs)
    parameter.initialize(initializer, ctx)
    return parameter


def test_replicas_start_equal_and_stay_apart():
    p = made(ctx=[cpu(0), cpu(1)])
    assert_array_equal(*p.list_data())
    assert [g.context for g in p.list_grad()] == p.list_ctx() == [cpu(0), cpu(1)]
    p.set_data([1, 2])
    p.data(cpu(0))[0] = 5
    with cpu(1):
        assert p.data().tolist() == [1, 2]


def test_set_data_copies_and_is_not_recorded():
    p, value = made(), nd.array([1, 2], dtype="float64")
    value.attach_grad()
    with autograd.record():
        p.set_data(value * 1)
        y = p.data() * 3
    y.backward()
    value[:] = 9
    assert (p.data().tolist(), p.data().dtype) == ([1, 2], numpy.float32)
    assert (p.grad().tolist(), value.grad.tolist()) == ([3, 3], [0, 0])


def test_a_deferred_parameter_takes_the_shape_of_its_data():
    p = made(shape=(2, 0), ctx=cpu(1), allow_deferred_init=True)
    with pytest.raises(gluon.DeferredInitializationError, match="deferred"):
        p.data()
    p.reset_ctx(cpu(2))
    p.set_data(nd.ones((2, 3)))
    assert (p.shape, p.grad().shape, p.data().context) == ((2, 3), (2, 3), cpu(2))


def test_cast_keeps_the_gradient_and_zero_grad_clears_it():
    p = made("ones", grad_req="add")
    with autograd.record():
        y = p.data() * 3
    y.backward()
    p.cast("float16")
    assert (p.grad().tolist(), p.grad().dtype) == ([3, 3], numpy.float16)
    p.zero_grad()
    assert p.grad().tolist() == [0, 0]


def test_reset_ctx_averages_replicas_that_differ():
    p = made("ones", ctx=[cpu(0), cpu(1)], grad_req="null")
    p.data(cpu(1))[:] = 3
    p.reset_ctx(cpu(2))
    assert p.data().tolist() == [2, 2]


def test_a_constant_never_learns():
    params = gluon.ParameterDict("net_")
    constant = params.get_constant("c", [[1, 2]])
    params.initialize(init.Zero())
    params.setattr("grad_req", "add")
    assert (constant.data().tolist(), constant.grad_req) == ([[1, 2]], "null")
    assert params.get_constant("c", [[1, 2]]) is params["net_c"]
    with pytest.raises(errors.ArgumentError, match="another value"):
        params.get_constant("c", [[1, 3]])


def test_a_second_initialize_changes_nothing():
    p = made("ones")
    with pytest.warns(UserWarning, match="force_reinit"):
        p.initialize("zeros")
    assert p.data().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p: p.set_data(nd.ones(3)), errors.ShapeError, r"\(2,\).*\(3,\)"),
        (lambda p: p.set_data(nd.ones(0)), errors.ShapeError, r"\(2,\).*\(0,\)"),
        (lambda p: setattr(p, "grad_req", "sum"), errors.ArgumentError, "'sum'"),
        (lambda p: p.cast("float7"), errors.DTypeError, "float7"),
        (lambda p: p.reset_ctx([cpu(), cpu()]), errors.ContextError, "different contexts"),
        (lambda p: p.reset_ctx(opreg.Context("abacus")), errors.DeviceError, "abacus"),
        (lambda p: p.initialize("xavier", force_reinit=True), errors.ShapeError, "2 axes"),
        (lambda p: p.initialize("magic", force_reinit=True), errors.ArgumentError, "xavier"),
    ],
)
def test_a_refused_change_leaves_the_parameter_whole(change, error, message):
    p = made("ones")
    with pytest.raises(error, match=message):
        change(p)
    assert (p.data().tolist(), p.grad_req, p.list_ctx()) == ([1, 1], "write", [cpu()])


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (None, 0.07 / math.sqrt(3)),
        (init.Normal(0.5), 0.5),
        (init.Xavier(), math.sqrt(1 / (40 * 9))),
        (init.Xavier("gaussian", "in", 2), math.sqrt(2 / (20 * 9))),
        (init.MSRAPrelu("out", 0.5), math.sqrt(1.6 / (60 * 9))),
        (init.Xavier(factor_type="out").dumps(), math.sqrt(1 / (60 * 9))),
    ],
)
def test_random_initializers_have_their_spread(initializer, deviation):
    opreg.random.seed(0)
    values = made(initializer, (60, 20, 3, 3)).data().asnumpy()
    assert values.std() == pytest.approx(deviation, rel=0.03)
    assert abs(values.mean()) < deviation / 20
    opreg.random.seed(0)
    assert_array_equal(made(initializer, (60, 20, 3, 3)).data(), values)


def test_structured_initializers():
    wide = made(init.Orthogonal(2), (3, 5)).data().asnumpy()
    assert_allclose(wide @ wide.T, 4 * numpy.eye(3), atol=1e-5)
    ramp = [0.25, 0.75, 0.75, 0.25]
    assert_allclose(made(init.Bilinear(), (1, 1, 4, 4)).data()[0, 0], numpy.outer(ramp, ramp))
    assert made(init.LSTMBias(2), 8).data().tolist() == [0, 0, 2, 2, 0, 0, 0, 0]


def test_initializers_that_choose_by_name():
    @init.register
    class Sevens(init.Initializer):
        def _init_weight(self, name, arr):
            arr[:] = 7

    mixed = init.Mixed(["a", ".*"], ["sevens", init.One()])
    assert [made(mixed, 1, name=name).data().item() for name in "ab"] == [7, 1]
    layer = gluon.nn.Dense(1, in_units=1, prefix="d_")
    layer.initialize(init.Load({"arg:d_bias": nd.array([4])}, Sevens()))
    assert (layer.weight.data().item(), layer.bias.data().item()) == (7, 4)
