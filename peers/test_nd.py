"""`nd` against MXNet 1.9.1: values, shapes, dtypes and gradients."""

import numpy
import pytest
from scipy import stats

from nd.expressions import ARRAYS, BOOLEAN, CONSTANT, DIFFERENTIABLE, FLOATS
from opreg import autograd, nd

# Both libraries run this same text.
_PROGRAM = """
def evaluate(expression, differentiated):
    arrays = {name: nd.array(data) for name, data in inputs.items()}
    for name in differentiated:
        arrays[name].attach_grad()
    with autograd.record() if differentiated else autograd.pause():
        outputs = eval(expression, {"nd": nd, **arrays})
    outputs = outputs if isinstance(outputs, list) else [outputs]
    values = [y.asnumpy() for y in outputs]
    if differentiated:
        heads = [numpy.cos(numpy.arange(y.size)).reshape(y.shape) for y in values]
        autograd.backward(outputs, [nd.array(h, dtype=y.dtype) for h, y in zip(heads, values)])
    return values + [arrays[name].grad.asnumpy() for name in differentiated]
"""
_EXPRESSIONS = DIFFERENTIABLE + BOOLEAN + CONSTANT


def _differentiated(expression):
    names = compile(expression, "", "eval").co_names if expression in DIFFERENTIABLE else ()
    return [name for name in names if name in FLOATS]


@pytest.fixture(scope="module")
def expected(mxnet):
    calls = [(expression, _differentiated(expression)) for expression in _EXPRESSIONS]
    loop = f"""
for case, call in enumerate({calls!r}):
    try:
        for position, value in enumerate(evaluate(*call)):
            results["%d %d" % (case, position)] = value
    except mx.MXNetError as error:
        results["%d error" % case] = str(error)[-200:]
"""
    return mxnet(_PROGRAM + loop, **ARRAYS)


@pytest.mark.parametrize("expression", _EXPRESSIONS)
def test_matches_mxnet(expression, expected):
    scope = {"nd": nd, "autograd": autograd, "numpy": numpy, "inputs": ARRAYS}
    exec(_PROGRAM, scope)
    found = scope["evaluate"](expression, _differentiated(expression))
    prefix = f"{_EXPRESSIONS.index(expression)} "
    assert prefix + "error" not in expected, str(expected[prefix + "error"])
    wanted = [value for key, value in expected.items() if key.startswith(prefix)]
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape or (1,)) == theirs.shape  # MXNet has no 0-d results.
        assert ours.dtype == (bool if expression in BOOLEAN else theirs.dtype)
        numpy.testing.assert_allclose(ours.astype(theirs.dtype), theirs, rtol=2e-4, atol=2e-5)


def test_samplers_have_mxnets_shapes_and_distributions(mxnet):
    calls = [
        "nd.random.gamma(0.5, 3, shape=(1, 5000))",
        "nd.random.gamma(nd.array([1, 9]), nd.array([2, 0.5]), shape=5000)",
        "nd.random.poisson(4, shape=(1, 5000), dtype='float64')",
        "nd.random.poisson(nd.array([0.5, 80]), shape=5000)",
        "nd.random_gamma(alpha=2, beta=3, shape=(1, 5000))",
        "nd.random_poisson(lam=4, shape=(1, 5000))",
        "nd.random_exponential(lam=4, shape=(1, 5000), dtype='float64')",
    ]
    wanted = mxnet(f"mx.random.seed(0)\nresults = {{call: eval(call) for call in {calls!r}}}")
    nd.random.seed(0)
    for call in calls:
        ours, theirs = eval(call).asnumpy(), wanted[call]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (stats.ks_2samp(ours, theirs, axis=1).pvalue > 1e-3).all(), call


def test_poles_and_from_numpy(mxnet):
    x = numpy.array([0, -0.0, -1, 1, 2, -0.5, numpy.inf, -numpy.inf, numpy.nan])
    names = ["gamma", "gammaln", "erfinv"]
    script = (
        f"results = {{f: getattr(nd, f)(nd.from_numpy(inputs['x'].copy())) for f in {names!r}}}"
    )
    wanted = mxnet(script, x=x)
    for name in names:
        found = getattr(nd, name)(nd.from_numpy(x)).asnumpy()
        numpy.testing.assert_allclose(found, wanted[name], rtol=1e-7, strict=True)
