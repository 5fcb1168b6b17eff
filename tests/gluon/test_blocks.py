import copy
import pickle

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import autograd, cpu, errors, gluon, init, nd
from opreg.gluon import nn


def mlp(**kwargs):
    net = nn.HybridSequential(**kwargs)
    with net.name_scope():
        net.add(nn.Dense(4, "relu"), nn.BatchNorm(), nn.Dense(2))
    return net


class Times(gluon.HybridBlock):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.runs = 0

    def forward(self, x):
        self.runs += 1
        return x * self.factor


def nested(block):
    inner, outer = nn.HybridSequential(), nn.HybridSequential()
    inner.add(block)
    outer.add(inner)
    return outer


def test_names_and_selection():
    net = mlp(prefix="net_")
    assert (net.name, net[0].name, net[0].act.name) == ("net", "net_dense0", "net_dense0_relu")
    assert list(net.collect_params(".*weight|.*mean")) == [
        "net_dense0_weight",
        "net_batchnorm0_running_mean",
        "net_dense1_weight",
    ]
    assert list(net[1:].collect_params(".*dense")) == ["net_dense1_weight", "net_dense1_bias"]


def test_parameters_made_by_hand_may_have_one_name():
    net = nn.Sequential()
    net.add(gluon.Block(prefix="a_"), gluon.Block(prefix="b_"))
    for block in net:
        block.weight = gluon.Parameter("weight", shape=1)
    assert dict(net.collect_params()) == {"weight": net[0].weight, "b_weight": net[1].weight}
    net.add(nn.Dense(1, prefix="same_"), nn.Dense(1, prefix="same_"))
    with pytest.raises(errors.ArgumentError, match="two different parameters"):
        net.collect_params()


def test_repr_and_summary(ready, capsys):
    net = ready(mlp())
    assert "(0): Dense(None -> 4, Activation(relu))" in repr(net)
    net.summary(nd.ones((5, 3)))
    assert "\n    (0): HybridSequential(\n      (0): Dense(3 -> 4," in repr(nested(net))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for line in ("Dense-2 (5, 4) 16", "Total params: 42", "Non-trainable params: 8"):
        assert line in lines


def test_shared_parameters_sum_their_gradients(ready):
    net = nn.HybridSequential()
    net.add(first := nn.Dense(1, use_bias=False), nn.Dense(1, use_bias=False, params=first.params))
    ready(net, init.Constant(3))
    with autograd.record():
        y = net(nd.array([[2]]))
    y.backward()
    (weight,) = net.collect_params().values()
    assert (y.item(), weight.grad().item()) == (18, 12)


def test_assigning_a_parameter_ties_it(ready):
    net = nn.HybridSequential()
    net.add(nn.Dense(1, use_bias=False), nn.Dense(1, use_bias=False, weight_initializer="ones"))
    assert ready(net, init.Constant(3))(nd.ones((1, 1))).item() == 3
    net[1].weight = net[0].weight
    assert net(nd.ones((1, 1))).item() == 9
    assert len(net.collect_params()) == 1


def test_a_graph_runs_python_once_per_signature():
    net = nested(block := Times(2))
    net.hybridize(static_alloc=True, static_shape=True)
    for size in (1, 2, 1, 2):
        block.factor = 2
        assert net(nd.ones(size)).tolist() == [2] * size
    assert block.runs == 2
    net.hybridize(False)
    net(nd.ones(1))
    assert block.runs == 3


def test_changes_at_any_depth_reach_the_graph(ready):
    net, x = ready(nested(block := Times(2))), nd.ones(1)
    assert net(x).item() == 2
    block.factor = 3
    assert net(x).item() == 3
    block.factor = nd.array([4])
    assert net(x).item() == 4
    block.factor[:] = 5
    assert net(x).item() == 5
    net[0].add(Times(2))
    assert net(x).item() == 10


def test_changes_to_parameters_reach_the_graph(ready):
    net, x = ready(nested(layer := nn.Dense(1, use_bias=False)), "ones"), nd.ones((1, 2))
    assert net(x).item() == 2
    layer.weight.set_data(nd.array([[2, 3]]))
    assert net(x).item() == 5
    layer.weight.data()[0, 0] = 4
    assert net(x).item() == 7
    net.initialize(init.Constant(4), force_reinit=True)
    assert net(x).item() == 8
    net.cast("float64")
    assert net(x).dtype == numpy.float64
    net.reset_ctx(cpu(1))
    assert net(x.as_in_context(cpu(1))).item() == 8
    with pytest.raises(errors.ContextError, match=r"not initialized on cpu\(0\).*cpu\(1\)"):
        net(x)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_block_may_keep_an_array_that_it_computes(ready):
    class Remember(gluon.HybridBlock):
        def forward(self, x):
            self.last = x + 1
            return x * 2

    net = ready(nested(block := Remember()))
    for value in (1, 5):
        assert (net(nd.array([value])).item(), block.last.item()) == (2 * value, value + 1)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_hooks_see_every_call_at_any_depth(ready):
    net, seen = ready(nested(block := Times(2))), []
    net(nd.ones(1))
    with (
        net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].item())),
        block.register_forward_hook(lambda _, inputs, output: seen.append(output.item())),
    ):
        net(nd.array([3]))
        net(nd.array([4]))
    net(nd.ones(1))
    assert seen == [3, 6, 4, 8]


def test_a_graph_is_used_again_once_its_hooks_are_gone():
    net = nested(block := Times(2))
    net.hybridize()
    with block.register_forward_hook(lambda *_: None), pytest.warns(match="eagerly.*hooks"):
        net(nd.ones(1))
    net(nd.ones(1))
    runs = block.runs
    net(nd.ones(1))
    assert block.runs == runs


def test_the_input_sets_the_default_context(ready):
    block = ready(nn.HybridLambda(lambda F, xs: xs[1] + F.ones(1)))
    for ctx in (cpu(1), cpu(0)):
        assert block([None, nd.ones(1, ctx=ctx)]).context == ctx
    assert opreg.current_context() == cpu(0)


def test_keyword_arguments(ready):
    class Affine(gluon.HybridBlock):
        def forward(self, x, scale=1, shift=None):
            return x * scale if shift is None else x * scale + shift

    block = ready(Affine())
    assert block(nd.ones(1), shift=nd.ones(1), scale=3).item() == 4
    assert block(x=nd.ones(1)).item() == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("called", [False, True])
def test_a_copy_is_independent(ready, clone, called):
    net, x = ready(mlp(), "ones"), nd.ones((2, 3))
    if called:
        net(x)
    twin = clone(net)
    assert_array_equal(twin(x), net(x))
    twin[2].weight.set_data(nd.zeros((2, 4)))
    with autograd.record(train_mode=False):
        y = twin(x)
    y.backward()
    assert y.tolist() == [[0, 0]] * 2
    assert_allclose(net(x), 12, rtol=1e-4)
    assert (twin[2].bias.grad().tolist(), net[2].bias.grad().tolist()) == ([2, 2], [0, 0])


class Deferred(gluon.HybridBlock):
    def __init__(self, shape, use):
        super().__init__()
        self.use = use
        self.w = self.params.get("w", shape=shape, init="ones", allow_deferred_init=True)

    def hybrid_forward(self, F, x, w):
        return self.use(F, x, w)


@pytest.mark.parametrize(
    ("shape", "use", "found", "total"),
    [
        ((4, 0), lambda F, x, w: F.FullyConnected(x, w, num_hidden=4, no_bias=True), (4, 3), 24),
        ((0, 5), lambda F, x, w: F.dot(x, w), (3, 5), 30),
        ((0,), lambda F, x, w: x + w, (3,), 12),
        ((1, 0), lambda F, x, w: F.broadcast_mul(w, x), (1, 3), 6),
    ],
)
def test_a_shape_follows_from_its_use(ready, shape, use, found, total):
    block = ready(Deferred(shape, use))
    for _ in range(2):
        with autograd.record():
            y = block(nd.ones((2, 3))).sum()
        y.backward()
        assert (y.item(), block.w.grad().shape) == (total, found)
        assert block.w.grad().asnumpy().min() == 2


def test_a_shape_that_nothing_gives(ready):
    with pytest.raises(gluon.DeferredInitializationError, match="define infer_shape"):
        ready(Deferred((0,), lambda F, x, w: F.exp(w)))(nd.ones(3))


def test_infer_shape_serves_forward(ready):
    class Scaled(Deferred):
        def infer_shape(self, x):
            self.w.shape = x.shape[1:]

        def forward(self, x):
            return x * self.w.data()

    block = ready(Scaled((0,), None), ctx=[cpu(0), cpu(1)])
    assert block(nd.ones((1, 2), ctx=cpu(1))).tolist() == [[1, 1]]


def test_misuse_is_explained():
    class Forgetful(gluon.Block):
        def __init__(self):
            self.layer = nn.Dense(1)

    with pytest.raises(errors.ArgumentError, match=r"super\(\).__init__"):
        Forgetful()
    with pytest.raises(errors.ArgumentError, match=r"nn\.Lambda"):
        nn.Sequential().add(nd.relu)
    with pytest.raises(RuntimeError, match=r"call initialize\(\)"):
        nn.Dense(1)(nd.ones((1, 1)))
    with pytest.raises(errors.ArgumentError, match=r"Conv1D takes opreg arrays.*nd\.array"):
        nn.Conv1D(1, 1)(numpy.ones((1, 1, 1)))
    block = gluon.Block()
    block.layers = [nn.Dense(1)]
    with pytest.warns(UserWarning, match="layers holds blocks that are not registered"):
        block.collect_params()
