"""Helpers of ported programs answer as MXNet 1.9.1's do."""

import opreg

# Both libraries run this same text.
_PROGRAM = """
def checked(*args, **options):
    try:
        return [type(x).__name__ for x in mx.metric.check_label_shapes(*args, **options)]
    except ValueError:
        return "refused"

v, m = mx.nd.ones(2), mx.nd.ones((2, 3))
a, b = (mx.sym.FullyConnected(mx.sym.var(name), num_hidden=4) for name in "ab")
both = mx.sym.Group([mx.sym.BatchNorm(a), b])
facts = repr([
    [checked(v, m), checked(v, m, True), checked([v], [m], True), checked([v, v], [m])],
    [checked(v, m, shape=True), checked(m, m, True, True)],
    [both.infer_shape_partial(), both.infer_shape_partial(a=(2, 3))],
    mx.gluon.nn.SymbolBlock is mx.gluon.SymbolBlock,
    m.sum(out=mx.nd.zeros(1)).asnumpy().tolist(),
])
"""


def test_helpers(mxnet):
    scope = {"mx": opreg}
    exec(_PROGRAM, scope)
    assert scope["facts"] == mxnet(_PROGRAM + "results['facts'] = facts")["facts"].item()
