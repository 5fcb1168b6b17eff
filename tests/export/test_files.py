"""Blocks and Symbols through opreg's own graph files."""

import copy
import json
import math
import pickle
import shutil
from pathlib import Path

import numpy
import pytest

import opreg
from opreg import autograd, func, gluon, nd, np, sym
from opreg.errors import (
    AutogradError,
    CheckpointError,
    DTypeError,
    ExportError,
    ShapeError,
)
from opreg.gluon import nn, rnn

STORED = Path(__file__).parent / "stored"


def normal(*shape):
    return opreg.random.normal(shape=shape)


def close(found, expected):
    found, expected = (opreg.core.tree.arrays(x) for x in (found, expected))
    for a, b in zip(found, expected, strict=True):
        numpy.testing.assert_allclose(a.asnumpy(), b.asnumpy(), 1e-4, 1e-5, strict=True)


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


@pytest.fixture
def reimport(tmp_path):
    def run(net, *args, **options):
        net = net if isinstance(net, gluon.Block) else nn.HybridLambda(lambda F, *x, f=net: f(*x))
        net.initialize(opreg.init.Xavier())
        net.hybridize(compile="never")
        net(*args)
        graph, params = net.export(tmp_path / "m", epoch=3)
        assert (Path(graph).name, Path(params).name) == ("m-symbol.json", "m-0003.params")
        net.hybridize(False)
        count = len(opreg.core.tree.arrays(args))
        names = ["data"] if count == 1 else [f"data{i}" for i in range(count)]
        return gluon.SymbolBlock.imports(graph, names, params, **options)

    return run


def convolutional():
    return sequence(
        nn.Conv2D(4, 3, strides=2),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.Dropout(0.3),
        nn.GlobalAvgPool2D(),
        nn.Dense(3),
    )


@pytest.mark.parametrize("hybridized", [False, True])
def test_an_imported_block_trains_as_the_original_at_other_sizes(reimport, hybridized):
    net = convolutional()
    imported = reimport(net, normal(1, 2, 9, 9))
    imported.hybridize(hybridized, compile="never")
    x = normal(5, 2, 12, 7)
    for block in (net, imported):
        trainer = gluon.Trainer(block.collect_params(), "sgd", {"learning_rate": 0.5})
        opreg.random.seed(1)
        for _ in range(2):
            with autograd.record():
                loss = (block(x) ** 2).sum()
            loss.backward()
            trainer.step(5)
    for name, parameter in net.collect_params().items():
        close(imported.collect_params()[name].data(), parameter.data())
    assert net[1].running_mean.data().abs().sum() > 0
    close(imported(x), net(x))


@pytest.mark.parametrize("layout", ["TNC", "NTC"])
def test_a_recurrent_net_takes_other_lengths_and_batches(reimport, layout):
    net = rnn.LSTM(3, 2, layout=layout, bidirectional=True, dropout=0.2)
    imported = reimport(net, normal(4, 4, 4), net.begin_state(4))
    for steps, batch in ((1, 1), (7, 2), (2, 9)):
        x = normal(*((steps, batch) if layout == "TNC" else (batch, steps)), 4)
        states = [normal(4, batch, 3), normal(4, batch, 3)]
        x.attach_grad()
        grads = []
        for block in (net, imported):
            with autograd.record(train_mode=False):
                outputs = opreg.core.tree.arrays(block(x, states))
            autograd.backward(outputs)
            grads.append([*outputs, x.grad.copy()])
        close(*grads)


SIZED = {
    "reshape": lambda x: x.reshape(x.shape[0] * 2, 2),
    "len": lambda x: x.reshape(len(x), 2, 2) / len(x),
    "root": lambda x: x * math.sqrt(x.shape[0]) + x.size**-0.5,
    "half": lambda x: np.concat([x[: x.shape[0] // 2], x[-1:]]),
    "positions": lambda x: x + np.arange(x.shape[0]).reshape(-1, 1),
    "square": lambda x: np.tril(x @ x.T) + np.eye(x.shape[0]),
    "variance": lambda x: x.sum(0) / (x.shape[0] + 1),
    "write": lambda x: nd.pad(x[None, None], "constant", (0, 0, 0, 0, 1, 2, 0, 0))[0, 0, ::-1],
    "gradient": lambda x: func.grad(lambda y: (y[1:] * y[:-1] + y[0]).sum() + y.mean())(x),
    "scan": lambda x: func.scan(lambda c, row: (c + row / x.shape[0], c), np.zeros(4), x)[1],
    "nested": lambda x: [
        func.scan(lambda c, _, f=f: (func.scan(lambda d, r: (f(d, r), d), c, x)[0], c), x[0], x)[0]
        for f in (np.maximum, np.minimum)
    ][1],
    "cond": lambda x: func.cond(x.sum() > 0, lambda y: y * 2, lambda y: -y, x),
    "assertion": lambda x: x if x.shape[0] > 0 and x.shape[1] == 4 else None,
}
UNSIZED = {
    "threshold": (lambda x: x * 2 if x.shape[0] > 5000 else x, "branches on the size, at .*line"),
    "one size": (lambda x: x * 2 if x.shape[0] == 77 else x, "branches on the size"),
    "NumPy's": (lambda x: x * 2 if x.shape[0] == numpy.int64(77) else x, "branches on the size"),
    "one shape": (lambda x: x * 2 if x.shape == (77, 4) else x, "branches on the size"),
    "one len": (lambda x: x * 2 if len(x) == 77 else x, "something else when .* is 77"),
    "multiple": (lambda x: x * 2 if x.size % 64 == 20 else x, "branches on the size"),
    "lookup": (lambda x: x * {77: 2}.get(x.shape[0], 1), "branches on the size"),
    "limit": (lambda x: x[:500], "no formula|something else"),
    "loop": (lambda x: sum(x[i] for i in range(len(x))), "loop in Python"),
    "table": (lambda x: x * np.asarray(numpy.ones((len(x), 1), "f")), "constant array"),
    "logarithm": (lambda x: x * math.log(1 + len(x)), "no formula"),
    "squeeze": (lambda x: x.squeeze().sum(0), "something else when .* is 1"),
}


@pytest.mark.parametrize("name", SIZED)
def test_numbers_follow_the_size(name, reimport, runtime):
    function, example = SIZED[name], normal(4, 4)
    imported = reimport(function, example)
    run = runtime(opreg.export.onnx(function, example, dynamic={0: "n"}))
    for size in (1, 2, 6, 77):
        x = normal(size, 4)
        close(imported(x), function(x))
        close(np.asarray(run(x)[0]), function(x))


@pytest.mark.parametrize("name", UNSIZED)
def test_an_axis_that_cannot_be_free_is_refused_with_the_reason(name, reimport, tmp_path):
    (function, reason), x = UNSIZED[name], normal(3, 4)
    with pytest.raises(ExportError, match=f"^batch cannot be dynamic: .*({reason})"):
        opreg.export.onnx(function, x, path=tmp_path / "m.onnx", dynamic={0: "batch"})
    assert not list(tmp_path.iterdir())
    imported = reimport(function, x)
    close(imported(x), function(x))
    with pytest.raises(ShapeError, match=f"Axis 0 could not be left free.*({reason})"):
        imported(normal(77, 4))


def test_sizes_that_a_model_reads_are_plain_again_after_an_export(reimport):
    reimport(lambda x: nd.avg_pool(x, kernel=x.shape[2:]), normal(2, 3, 4, 4))
    assert {type(size) for size in (*normal(2, 3).shape, normal(2).size)} == {int}


def test_axes_of_one_size_are_free_together_or_apart(reimport):
    imported = reimport(lambda x, y, z: (x + y, z * 2), normal(1, 3), normal(1, 3), normal(1))
    x, y, z = normal(5, 2), normal(5, 2), normal(7)
    close(imported(x, y, z), (x + y, z * 2))
    with pytest.raises(ShapeError, match=r"input 1 .* not \(4, 2\), and n\d is 5"):
        imported(x, normal(4, 2), z)
    with pytest.raises(DTypeError, match=r"input 2 .* float32, not float64"):
        imported(x, y, z.astype("float64"))


def test_an_imported_block_runs_on_other_devices(reimport):
    from conformance.vendors import SOUND, installed

    net = sequence(nn.Embedding(9, 4), rnn.GRU(3, layout="NTC"), nn.Dropout(0.5), nn.Dense(2))
    net = sequence(net, nn.HybridLambda(lambda F, x: x + np.arange(2)[x.argmax(1)][:, None]))
    tokens = np.asarray([[1, 2, 8], [0, 3, 3]])
    narrow = next(x for x in (make() for make in SOUND.values()) if x.index_dtype == "int32")
    with installed(narrow) as device:
        imported = reimport(net, tokens, ctx=[device, opreg.cpu(1)])
        for x in (tokens.astype("int32").as_in_context(device), tokens.as_in_context(opreg.cpu(1))):
            assert imported(x).context == x.context
            close(imported(x), net(tokens))
            with autograd.record():
                imported(x).sum().backward()


def test_captured_arrays_and_shared_parameters_are_stored(reimport, tmp_path):
    table, first = normal(3), nn.Dense(3, in_units=3)
    net = sequence(first, nn.HybridLambda(lambda F, x: x * table), nn.Dense(3, params=first.params))
    x = normal(2, 3)
    imported = reimport(net, x)
    assert [p.grad_req for p in imported.collect_params().values()] == ["write", "write", "null"]
    again = gluon.SymbolBlock.imports(*imported.export(tmp_path / "n")[:1], "data")
    again.load_parameters(tmp_path / "n-0000.params")
    for block in (imported, again, copy.deepcopy(imported)):
        close(block(x), net(x))


def test_a_gradient_in_python_is_not_silently_replaced(reimport):
    class Straight(autograd.Function):
        def forward(self, x):
            return x.round()

        def backward(self, grad):
            return grad

    x = normal(3)
    with pytest.warns(UserWarning, match="gradient of Straight is Python code"):
        imported = reimport(lambda x: Straight()(x), x)
    x.attach_grad()
    with autograd.record():
        y = imported(x)
    close(y, x.round())
    with pytest.raises(AutogradError, match="Straight: its gradient is Python code"):
        y.backward()


def test_missing_ops_are_named_with_their_package(reimport, tmp_path):
    ops = [opreg.composite(name)(lambda x: x * 2) for name in ("acme.one", 'acme."two"\n')]
    close(reimport(ops[0], np.ones(2))(np.ones(1)), np.full(1, 2.0))  # Not registered: its body.
    ops[0].__module__, ops[1].__module__ = "numpy.acme", "__main__"
    for op in ops:
        opreg.register(op)
    try:
        reimport(lambda x: ops[0](ops[1](x)), np.ones(2))
    finally:
        for op in ops:
            opreg.core.registry.unregister(op)
    with pytest.raises(CheckpointError, match=r"two.*from the script.*'acme.one' \(from numpy\)"):
        sym.load(tmp_path / "m-symbol.json")


def test_a_third_partys_op_keeps_the_mode_that_it_was_called_in(reimport):
    op = opreg.register(opreg.composite("acme.mode")(lambda x: x + autograd.is_training()))

    def function(x):
        with autograd.predict_mode():
            frozen = op(x)
        return frozen, op(x)

    try:
        imported = reimport(function, np.zeros(1))
        with autograd.train_mode():
            assert [y.item() for y in imported(np.zeros(1))] == [0, 1]
    finally:
        opreg.core.registry.unregister(op)


def test_a_block_that_ran_only_inside_a_training_step_exports(tmp_path):
    net = nn.Dense(2)
    net.initialize()
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")

    def step(x):
        with autograd.record():
            loss = net(x).sum()
        loss.backward()
        trainer.step(len(x))

    opreg.CachedOp(step)(normal(4, 3))
    graph, parameters = net.export(tmp_path / "m")
    x = normal(5, 3)
    expected = x.asnumpy() @ net.weight.data().asnumpy().T + net.bias.data().asnumpy()
    found = gluon.SymbolBlock.imports(graph, ["data"], parameters)(x)
    numpy.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-5, atol=1e-7)


def test_a_failed_export_leaves_the_old_files(reimport, tmp_path):
    net = nn.Dense(2)
    with pytest.raises(ExportError, match=r"call hybridize\(\), and then the block"):
        net.export(tmp_path / "m")
    reimport(net, normal(1, 2))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    secret = opreg.primitive("acme.secret", dtype=lambda x: x, elementwise=True)(lambda x: x)
    with pytest.raises(ExportError, match=r"acme.secret: .*opreg.register"):
        reimport(secret, normal(2))
    (tmp_path / "m-0003.params").rename(tmp_path / "kept")
    (tmp_path / "m-0003.params").mkdir()
    with pytest.raises(IsADirectoryError):
        reimport(nn.Dense(3), normal(1, 2))
    (tmp_path / "m-0003.params").rmdir()
    (tmp_path / "kept").rename(tmp_path / "m-0003.params")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def symbol():
    x = sym.var("x'); import os #", shape=(2, 3), dtype="float32")
    hidden = sym.BatchNorm(sym.FullyConnected(x, num_hidden=4, name="fc"), name="bn")
    left, right = sym.split(hidden, 2)
    mixed = np.where(left > 0, -left.sum(1, keepdims=True), right**2) * np.asarray([1.0, 2.0])
    return sym.Group([mixed.astype("float64").clip(-math.inf, 3), sym.linalg.syrk(right)])


def test_a_symbol_keeps_its_names_shapes_and_values(tmp_path):
    original = symbol()
    original.save(tmp_path / "s.json")
    loaded = sym.load(tmp_path / "s.json")
    for ask in ("list_arguments", "list_auxiliary_states", "list_outputs", "infer_shape", "tojson"):
        assert getattr(loaded, ask)() == getattr(original, ask)()
    arguments, _, states = loaded.infer_shape()
    arrays = [normal(*shape).abs() for shape in arguments + states]
    close(opreg.CachedOp(loaded, {"compile": "always"})(*arrays), opreg.CachedOp(original)(*arrays))


def test_a_symbol_block_infers_its_parameters_and_shares_them():
    x, whole = normal(2, 3), symbol()
    data = sym.var(whole.list_inputs()[0])
    block = gluon.SymbolBlock(whole, data)
    block.initialize()
    block(x)
    inner = gluon.SymbolBlock(whole.get_internals()["fc_output"], data, block.collect_params())
    weight, bias = (block.collect_params()[f"fc_{key}"].data() for key in ("weight", "bias"))
    close(inner(x), x @ weight.T + bias)
    assert block.collect_params()["bn_moving_var"].data().tolist() == [1] * 4


def test_files_of_version_1_load():
    block = gluon.SymbolBlock.imports(STORED / "v1-symbol.json", "data", STORED / "v1-0000.params")
    x = numpy.arange(30, dtype="float32").reshape(5, 2, 3)
    sums = (x.cumsum(0) / 5).reshape(10, 3)
    expected = (sums @ numpy.arange(6).reshape(2, 3).T + 1) / math.sqrt(1 + 1e-5)
    close(pickle.loads(pickle.dumps(block))(np.asarray(x)), np.asarray(expected.astype("float32")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["v1", "mxnet-lstm"])
def test_a_file_as_windows_saves_it_loads(tmp_path, name, encoding):
    source = STORED / f"{name}-symbol.json"
    (tmp_path / "m.json").write_text(f"\n{source.read_text()}\n", encoding, newline="\r\n")
    assert sym.load(tmp_path / "m.json").tojson() == sym.load(source).tojson()


def changed(change):
    document = json.loads((STORED / "v1-symbol.json").read_text())
    change(document, document["nodes"][-1], document["nodes"][-1]["traced"][1]["graph"]["lines"])
    return json.dumps(document)


BAD = {
    "is empty": "\r\n",
    "cut short": (STORED / "v1-symbol.json").read_text()[:700],
    "nested too deeply": "[" * 1_000_000,
    "neither opreg's": "[]",
    "version 2": changed(lambda file, call, lines: file.update(version=2)),
    "node 99 before that is made, or in a cycle": changed(
        lambda file, call, lines: call["args"][0]["output"].update(node=99)
    ),
    "before it is made, or in a cycle": changed(lambda file, call, lines: lines.reverse()),
    "nested over 32 deep": changed(
        lambda file, call, lines: call["args"].append(json.loads("[" * 40 + "]" * 40))
    ),
    "is no function that opreg has": changed(lambda file, call, lines: call.update(call="nd:save")),
    "no kind of argument": changed(lambda file, call, lines: call["args"].append({"eval": "1"})),
    ":weight cannot take": changed(lambda file, call, lines: call.update(args=call["args"][:2])),
    "at most 1,048,576": changed(lambda file, call, lines: call.update(count=10**12)),
    r"nodes\[0\].name should be text": changed(lambda file, *_: file["nodes"][0].update(name=1)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause, tmp_path):
    (tmp_path / "m.json").write_text(BAD[cause])
    with pytest.raises(CheckpointError, match=f"cannot load .*m.json: .*{cause}"):
        sym.load(tmp_path / "m.json")


def test_other_files_are_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 40)
    shutil.copy(STORED / "v1-0000.params", tmp_path / "m.json")
    for name, cause in (("huge.json", "at most 128 MiB"), ("m.json", "not JSON"), ("", "regular")):
        with pytest.raises(CheckpointError, match=cause):
            sym.load(tmp_path / name)
    with pytest.raises(CheckpointError, match=r"SymbolBlock\.imports"):
        nd.load(STORED / "v1-symbol.json")


@pytest.mark.parametrize("name", ["v1", "mxnet-lstm"])
def test_any_one_damaged_value_loads_or_is_refused(name):
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], list | dict):
                yield from places(value[key])

    document, rng = (
        json.loads((STORED / f"{name}-symbol.json").read_text()),
        numpy.random.default_rng(0),
    )
    others, refused = [None, -1, 7, 1.5, "", "(", [], [[]], {}, {"graph": 0}, True], 0
    for holder, key in list(places(document)):
        old, holder[key] = holder[key], others[rng.integers(len(others))]
        try:
            sym.load_json(json.dumps(document))
        except CheckpointError:
            refused += 1
        holder[key] = old
    assert refused > 100
