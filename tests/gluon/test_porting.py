"""The spellings with which MXNet programs start, and what they are told about missing parts."""

import importlib
import inspect
import subprocess
import sys

import pytest

import opreg as mx
from opreg import gluon, nd


@pytest.mark.parametrize(
    ("long", "short"), [("ndarray", "nd"), ("symbol", "sym"), ("initializer", "init")]
)
def test_a_long_name_is_the_same_module(long, short):
    assert importlib.import_module(f"opreg.{long}") is getattr(mx, long) is getattr(mx, short)


def test_a_long_name_can_be_the_first_import():
    script = "import opreg.ndarray.random as r; from opreg.ndarray import ones; print(r.__name__)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "opreg.nd.random\n", done.stderr


def test_ways_to_find_the_devices():
    count = mx.context.num_gpus()
    assert list(mx.test_utils.list_gpus()) == list(range(count))
    with pytest.raises(mx.base.MXNetError):
        nd.zeros(1, ctx=mx.context.gpu(count))


def test_reductions_can_be_concatenated():
    x = nd.array([1, 3])
    x.attach_grad()
    with mx.autograd.record():
        joined = nd.concat(x.sum(), x.mean(), x, dim=0)
    joined.backward()
    assert (joined.tolist(), x.grad.tolist()) == ([4, 2, 1, 3], [2.5, 2.5])


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (mx, "io", "DataLoader"),
        (mx, "mod", "Trainer"),
        (gluon, "model_zoo", "SymbolBlock.imports"),
        (gluon.data.vision, "ImageRecordDataset", "ImageFolderDataset"),
        (gluon, "metric", "use opreg.metric$"),
        (gluon.data, "dataset", "use opreg.gluon.data$"),
        (gluon.data.vision.transforms, "RandomRotation", "Pillow"),
        (gluon.utils, "download", "never downloads"),
        (gluon.nn.Dense(1), "save_params", "save_parameters"),
        (gluon.Trainer([gluon.Parameter("w")], "sgd"), "_optimizer", "property `optimizer`"),
        (mx.optimizer.Optimizer, "register", "opreg.optimizer.register"),
        (mx.optimizer, "get_updater", "Trainer"),
        (mx.autograd, "set_training", "record"),
        (mx.context, "cpu_pinned", "use cpu"),
        (mx.metric, "np", "CustomMetric"),
        (mx.random, "multinomial", "opreg.nd.random.multinomial"),
        (nd, "sample_normal", "nd.random.normal"),
        (nd, "np", "no attribute 'np'$"),
        (nd.contrib, "boolean_mask", "select rows"),
        (nd.ones((1, 1)), "split_v2", "opreg.nd.split_v2"),
        (gluon, "Blok", "no attribute 'Blok'$"),
    ],
)
def test_a_missing_part_says_what_to_use(owner, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(owner, name)
    assert name not in dict(inspect.getmembers(owner, callable))


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from opreg.gluon import metric", "use opreg.metric$"),
        ("from opreg.gluon.block import Block", "use opreg.gluon$"),
        ("from opreg.gluon.data.dataset import Dataset", "use opreg.gluon.data$"),
    ],
)
def test_an_import_is_told_where_to_look(statement, advice):
    with pytest.raises(ModuleNotFoundError, match=advice):
        exec(statement, {})


def test_the_advised_indexing_works():
    x, indices = nd.zeros((2, 3)), nd.array([2, 0])
    x[nd.arange(len(x)), indices] = nd.array([5, 6])
    assert x[indices != 0].tolist() == [[0, 0, 5]]


def test_methods_take_mxnets_keywords():
    x, total = nd.arange(6), nd.zeros(1)
    assert x.sum(out=total) is total
    assert total.tolist() == [15]
    assert x.reshape_like(rhs=nd.ones((2, 3))).tolist() == [[0, 1, 2], [3, 4, 5]]
    for given in ({}, {"other": x, "rhs": x}):
        with pytest.raises(mx.errors.ArgumentError, match="one array"):
            x.reshape_like(**given)


def test_older_spellings_of_nd_functions():
    x = nd.arange(8).reshape((2, 4))
    assert nd.choose_element_0index(x, nd.array([3, 1])).tolist() == [3, 5]
    mx.random.seed(0)
    draws = [
        nd.random_exponential(lam=4, shape=20000),
        nd.random_gamma(alpha=2, beta=3, shape=20000),
        nd.random_poisson(lam=4, shape=20000),
    ]
    assert [x.mean().item() for x in draws] == pytest.approx([1 / 4, 2 * 3, 4], rel=0.03)
    with pytest.raises(mx.errors.ArgumentError, match="lam must be above 0"):
        nd.random_exponential(0)


def test_positions_and_scaling_for_attention():
    x = nd.ones((2, 4), dtype="float16")
    assert nd.contrib.div_sqrt_dim(x).tolist() == [[0.5] * 4] * 2
    assert nd.contrib.arange_like(x, 1, 0.5, 3).tolist() == [[1, 1, 1, 1.5], [1.5, 1.5, 2, 2]]
    positions = nd.contrib.arange_like(x, axis=-1)
    assert (positions.tolist(), positions.dtype) == ([0, 1, 2, 3], "float16")
    with pytest.raises(mx.errors.ArgumentError, match="repeat"):
        nd.contrib.arange_like(x, repeat=0)


def test_symbol_block_is_in_nn_too():
    assert gluon.nn.SymbolBlock is gluon.SymbolBlock


def test_a_metric_of_ones_own_checks_its_batch():
    check, labels, scores = mx.metric.check_label_shapes, nd.ones(2), nd.ones((2, 3))
    [first], [second] = check(labels, scores, wrap=True)
    assert (first is labels, second is scores, check(labels, scores)[0] is labels) == (True,) * 3
    with pytest.raises(ValueError, match="length 2, but predictions 1"):
        check([labels] * 2, [scores])
    with pytest.raises(ValueError, match=r"shape \(2,\), but predictions \(2, 3\)"):
        check(labels, scores, shape=True)


@pytest.mark.filterwarnings("error")
def test_shapes_that_are_known_in_part():
    left, right = (gluon.nn.Dense(4)(mx.sym.var(name)) for name in "ab")
    found = mx.sym.Group([left, right]).infer_shape_partial(a=(2, 3))
    assert found[0][:5] == [(2, 3), (4, 3), (4,), (), ()]
    assert found[1:] == ([(2, 4), ()], [])
