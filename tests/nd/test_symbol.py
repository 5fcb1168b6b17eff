import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, errors, nd, np, sym


@opreg.composite("tests.sum_and_product")
def sum_and_product(x, y):
    return x + y, x * y


def test_a_cached_symbol_has_values_and_gradients():
    op = opreg.CachedOp(sym.sin(sym.var("in")), flags={"static_alloc": True}, thread_safe=True)
    x, x_grad, head = nd.array([0, 1, 2]), nd.zeros(3), nd.array([1, 2, 3])
    autograd.mark_variables([x], [x_grad])
    with autograd.record():
        y = op(x)
    autograd.backward([y], [head], retain_graph=True)
    assert_allclose(y.asnumpy(), numpy.sin([0, 1, 2]), rtol=1e-6)
    assert_allclose(x_grad.asnumpy(), [1, 2, 3] * numpy.cos([0, 1, 2]), rtol=1e-6)


def test_inputs_come_in_order_of_first_use_or_by_name():
    a, b = sym.var("a"), sym.Variable("b")
    graph = sym.Group([2 - b / sym.var("a"), a, (-a).reshape(1, -1).sum(axis=1) ** 2])
    assert graph.list_arguments() == ["b", "a"]
    op = opreg.CachedOp(graph)
    x, y = nd.array([1, 2]), nd.array([4, 4])
    for outputs in (op(y, x), op(a=x, b=y), graph.eval(a=x, b=y)):
        assert [output.tolist() for output in outputs] == [[-2, 0], [1, 2], [9]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, x: op(x), "takes 2 arrays.*pass b"),
        (lambda op, x: op(x, x, x), "takes 2 inputs.*got 3"),
        (lambda op, x: op(x, a=x), "given twice"),
        (lambda op, x: op(x, c=x), "'c' is not among"),
        (lambda op, x: op(x, "x"), "b must be an opreg array"),
    ],
)
def test_wrong_inputs_are_named(call, message):
    with pytest.raises(errors.ArgumentError, match=message):
        call(opreg.CachedOp(sym.var("a") + sym.var("b")), nd.ones(2))


def test_outputs_are_counted_named_and_chosen():
    parts = sym.split(sym.var("x"), num_outputs=3, axis=0, name="s")
    assert parts.list_outputs() == ["s_output0", "s_output1", "s_output2"]
    x = nd.arange(3)
    assert parts["s_output1"].eval(x=x)[0].tolist() == [1]
    assert [part.tolist() for part in parts[1:].eval(x=x)] == [[1], [2]]
    assert len(sym.var("x").topk(ret_typ="both")) == len(sym.linalg.gelqf(sym.var("x"))) == 2
    with pytest.raises(errors.IndexingError, match="s_output2"):
        parts[3]
    with pytest.raises(errors.ArgumentError, match="3 outputs; choose one"):
        sym.exp(parts)


def test_any_op_takes_symbols():
    both = sum_and_product(sym.var("a"), sym.var("b"))
    total, product = both
    assert (total * product).eval(a=nd.array([2]), b=nd.array([3]))[0].item() == 30
    assert both.infer_shape(a=(2, 1), b=(3,)) == ([(2, 1), (3,)], [(2, 3), (2, 3)], [])
    assert sym.gelu(np.exp(total), name="g").list_outputs() == ["g_output"]
    with pytest.raises(errors.ArgumentError, match="2 outputs; choose one"):
        sym.exp(both).infer_shape(a=(1,), b=(1,))


def test_nd_functions_take_symbols():
    first, second = nd.split(nd.sigmoid(data=sym.var("x")), 2, axis=0)
    joined = nd.concat(nd.ones(1), second + first, dim=0, name="joined")
    assert (joined.name, joined.eval(x=nd.zeros(2))[0].tolist()) == ("joined", [1, 1])


def test_outputs_whose_number_depends_on_shapes_are_chosen_by_position():
    rows = opreg.get_op("unstack")(sym.var("x"))
    assert rows[2].eval(x=nd.arange(4))[0].item() == 2
    with pytest.raises(errors.TraceError, match="not known without shapes"):
        len(rows)


def test_layers_make_their_weights_and_infer_their_shapes():
    net = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=4, name="c")
    net = sym.Pooling(sym.BatchNorm(net, name="b"), kernel=(2, 2), stride=(2, 2))
    net = sym.FullyConnected(data=net, num_hidden=5, no_bias=True, name="f")
    assert net.list_arguments() == ["data", "c_weight", "c_bias", "b_gamma", "b_beta", "f_weight"]
    assert net.list_auxiliary_states() == ["b_moving_mean", "b_moving_var"]
    arguments, outputs, states = net.infer_shape(data=(2, 3, 8, 8))
    assert arguments == [(2, 3, 8, 8), (4, 3, 3, 3), (4,), (4,), (4,), (5, 36)]
    assert (outputs, states) == ([(2, 5)], [(4,), (4,)])
    assert net.infer_type(data="float16") == tuple([numpy.float16] * n for n in (6, 1, 2))
    assert opreg.CachedOp(net)(*map(nd.ones, arguments + states)).shape == (2, 5)


def test_inference_reports_what_is_missing_or_wrong():
    product = sym.dot(sym.var("a"), sym.var("b", shape=(3, 4)), name="product")
    assert product.infer_shape((2, 3))[1] == [(2, 4)]
    with pytest.warns(UserWarning, match="shapes of a"):
        assert product.infer_shape() == (None, None, None)
    with pytest.raises(errors.ShapeError, match=r"(?s)\(2, 5\) and \(3, 4\).*'product'"):
        product.infer_shape(a=(2, 5))
    with pytest.raises(errors.DTypeError):
        sym.smooth_l1(sym.var("a")).infer_type(a="int32")


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda x, i: x * i, "float16"),
        (lambda x, i: x > 0, "bool"),
        (lambda x, i: i.reshape(7, 11).sum(axis=1), "int64"),
        (lambda x, i: sym.Cast(x, "float64").transpose(2, 0, 1) + x, "float64"),
        (lambda x, i: sym.pick(x, i), "float16"),
        (lambda x, i: sym.topk(x, k=100, axis=3), "float32"),
        (lambda x, i: sym.split(x, 13)[12], "float16"),
        (lambda x, i: opreg.get_op("reshape")(i, shape=(7, 11)) / 2, "float32"),
    ],
)
def test_dtypes_need_no_shapes(build, dtype):
    graph = build(sym.var("x", dtype="float16"), sym.var("i", dtype="int32"))
    assert graph.infer_type()[1] == [numpy.dtype(dtype)]


def test_arrays_that_a_graph_makes_join_its_inputs():
    result = opreg.CachedOp(sym.var("x") + sym.arange(2))(nd.ones(2, opreg.cpu(1)))
    assert (result.tolist(), result.context) == ([1, 2], opreg.cpu(1))


def test_a_deep_graph_needs_no_recursion():
    graph = sym.var("x")
    for _ in range(10_000):
        graph = graph + 1
    assert graph.infer_shape(x=(2,)) == ([(2,)], [(2,)], [])
    assert graph.infer_type(x="float64")[1] == [numpy.float64]
    assert opreg.CachedOp(graph, flags={"compile": "never"})(nd.zeros(1)).item() == 10_000


def test_every_function_is_there_and_refuses_unknown_arguments():
    assert all(hasattr(sym, name) for name in sym.__all__)
    with pytest.raises(errors.ArgumentError, match="'workspace' is not supported"):
        sym.Convolution(sym.var("x"), workspace=1)
    with pytest.raises(errors.TraceError, match="neither true nor false"):
        bool(sym.var("x") > 0)


@pytest.mark.filterwarnings("error")
def test_a_symbol_that_holds_an_array_runs_as_a_graph():
    offset = nd.ones(1)
    graph = opreg.CachedOp(sym.var("a") + offset)
    assert graph(nd.ones(1)).item() == 2
    offset += 1
    assert graph(nd.ones(1)).item() == 3


def test_a_symbol_traces_to_a_graph():
    graph = opreg.trace(sym.sin(sym.var("x")) * sym.var("y"), nd.ones(2), y=nd.ones(2))
    assert [node.op.name for node in graph.nodes] == ["sin", "multiply"]
    assert_allclose(
        graph(nd.array([0, 1]), nd.array([2, 3])).asnumpy(), [0, 3 * numpy.sin(1)], 1e-6
    )


@pytest.mark.parametrize(
    "expression",
    [
        "F.contrib.BilinearResize2D(x, height=3, width=5)",
        "F.contrib.AdaptiveAvgPooling2D(F.UpSampling(x, x, -x, scale=2), 3)",
        "F.contrib.div_sqrt_dim(F.contrib.arange_like(x)) + F.random_exponential(2, shape=2)",
        "F.contrib.isfinite(F.erfinv(x))",
        "F.BilinearSampler(F.LRN(x, nsize=3), F.GridGenerator(x, 'warp'))",
        "F.histogram(F.gammaln(x), 3, (0, 2))[0]",
        "F.ravel_multi_index(F.unravel_index(F.floor(x * 5), (3, 4)), (3, 5))",
        "F.random.gamma(x, F.gamma(x)) + F.random.poisson(x) + F.random.poisson(20)",
        "x.flatten(inplace=True)",
    ],
)
def test_a_stored_symbol_computes_what_nd_does(expression):
    x = nd.arange(1, 9).reshape((1, 2, 2, 2)) / 5
    symbol = sym.load_json(eval(expression, {"F": sym, "x": sym.var("x")}).tojson())
    nd.random.seed(0)
    wanted = eval(expression, {"F": nd, "x": x})
    nd.random.seed(0)
    assert_allclose(symbol.eval(x=x)[0].asnumpy(), wanted.asnumpy(), rtol=1e-6, strict=True)
