"""Models that MXNet exports give its outputs in opreg and in ONNX Runtime, at other sizes."""

import runpy
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, gluon, np
from opreg.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
ZOO = ["alexnet", "densenet121", "inceptionv3", "mobilenet0.25", "mobilenetv2_0.25"]
ZOO += ["resnet18_v1", "resnet18_v2", "squeezenet1.1", "vgg11_bn"]
RECURRENT = {
    "lstm": "gluon.rnn.LSTM(6, 2, layout='NTC', bidirectional=True, dropout=0.2)",
    "gru": "gluon.rnn.GRU(6, 2, layout='NTC')",
    "elman": "gluon.rnn.RNN(6, layout='NTC', activation='tanh', bidirectional=True)",
    "unrolled": "Unrolled(gluon.rnn.LSTMCell(6, input_size=4))",
}

EXPORT = """
class Unrolled(gluon.HybridBlock):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def hybrid_forward(self, F, x):
        return self.cell.unroll(5, x, merge_outputs=True)[0]

mx.random.seed(0)
net = gluon.nn.HybridSequential()
net.add({net})
net.initialize(mx.init.Xavier(factor_type="in", magnitude=6))
x = nd.array(inputs["x"])
with autograd.train_mode():  # So that the statistics are not zeros and ones.
    net(x)
net.hybridize()
net(x[:1])
net.export({path!r})
results["y"] = net(x)
"""


def in_runtime(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), arrays, strict=True)})


def assert_close(found, expected, rtol=1e-4):
    assert_allclose(found, expected, rtol=0, atol=rtol * abs(expected).max(), strict=True)


@pytest.mark.parametrize("name", [*ZOO, *RECURRENT])
def test_a_model_that_mxnet_exported(name, mxnet, tmp_path):
    side = 299 if "inception" in name else 224
    shape = (3, 5, 4) if name in RECURRENT else (3, 3, side, side)
    x = numpy.random.default_rng(0).standard_normal(shape, "float32")
    net = RECURRENT.get(name, f"gluon.model_zoo.vision.get_model({name!r}, classes=10)")
    expected = mxnet(EXPORT.format(net=net, path=str(tmp_path / "m")), x=x)["y"]
    assert expected.std(0).max() > 1e-3 * abs(expected).max()  # The output depends on the input.
    files = [str(tmp_path / part) for part in ("m-symbol.json", "m-0000.params")]
    block = gluon.SymbolBlock.imports(files[0], ["data"], files[1])
    assert_close(block(np.asarray(x)).asnumpy(), expected)
    sizes, output = ",".join(map(str, shape[1:])), str(tmp_path / "m.onnx")
    assert main(["convert", *files, "--input", f"data:batch,{sizes}", "--output", output]) == 0
    assert_close(in_runtime(output, x)[0], expected)


# Of x and y, which have shape (2, 3, 4), and of labels z, of shape (2, 4).
SYMBOLS = """
x + y; x - y; x * y; x / y; x ** y; x % y; x + 2; 2 - x; x * 2; 2 / x; x ** 2
S.pow(2, x); x % 0.3; -x
x > y; x <= 1; x == y; x != 2; S.maximum(x, y); S.minimum(x, 1); S.hypot(x, 2); S.identity(x)
S.broadcast_greater(x, y) * x; S.logical_not(x - x); S.where(x > 1, x, y); S.add_n(x, y, x)
S.sum(x); S.sum(x, axis=()); S.mean(x, axis=(0, 2), keepdims=True); S.max(x, axis=1, exclude=True)
S.argmax(x, axis=1); S.argsort(x); S.topk(x, k=2); S.topk(x, ret_typ='both'); S.norm(x)
S.sort(x, 1)
S.reshape(x, (0, -3)); S.transpose(x); S.transpose(x, axes=()); S.swapaxes(x, 0, 2); S.flip(x, 1)
S.slice(x, (None, 1), (1, None)); S.slice_axis(x, 2, 1, None); S.split(x, 3, squeeze_axis=True)
S.concat(x, y, dim=2); S.stack(x, y, axis=1); S.tile(x, (1, 2)); S.expand_dims(x, -1)
S.cast(x, 'float16').astype('float32'); S.amp_cast(x, 'float32'); S.clip(x, 0.8, 1.2)
S.BlockGrad(x) * x
S.zeros((2, 3, 4)) + x; S.ones((4,)); S.full((2,), 7); S.arange(1, 7, 2); S.zeros_like(x)
S.pick(x, z, axis=1); S.one_hot(z, 3); S.take(x, z, axis=1); S.batch_dot(x, y, transpose_b=True)
S.softmax(x, axis=1); S.log_softmax(x); S.SoftmaxActivation(x.flatten())
S.SoftmaxActivation(x, mode='channel')
S.LeakyReLU(x - 1); S.LeakyReLU(x - 1, act_type='elu'); S.Activation(x, 'softrelu')
S.L2Normalization(x)
S.LRN(x.expand_dims(3), nsize=3, alpha=0.7); S.contrib.div_sqrt_dim(x); S.linalg.gemm2(x, y, True)
S.contrib.AdaptiveAvgPooling2D(x.expand_dims(0), output_size=(2, 3)); S.SequenceReverse(x)
S.UpSampling(x.expand_dims(0), scale=2, sample_type='nearest'); S.make_loss(x)
S.UpSampling(*[x.expand_dims(0)] * 2, scale=2, sample_type='nearest', multi_input_mode='sum')
S.contrib.arange_like(x, start=1, axis=1)
S.MakeLoss(x, grad_scale=3)
S.contrib.BilinearResize2D(x.expand_dims(0), height=5, width=3); S.gammaln(x)
S.Pooling(x, kernel=(3,), stride=(2,), pooling_convention='full'); S.Pooling(x, global_pool=True)
S.SoftmaxOutput(x, z, multi_output=True)
S.SoftmaxOutput(x.flatten(), z.slice_axis(1, 0, 1).reshape((-1,)))
S.SoftmaxOutput(x, z, multi_output=True, use_ignore=True, ignore_label=1, normalization='valid')
S.SoftmaxOutput(x, z, multi_output=True, normalization='batch', grad_scale=2)
S.SoftmaxOutput(x, z.slice_axis(1, 0, 3), preserve_shape=True, normalization='batch')
S.SoftmaxOutput(x.flatten(), y.flatten().softmax())
S.LinearRegressionOutput(x, y); S.LogisticRegressionOutput(x, y, grad_scale=2)
S.MAERegressionOutput(x, y)
"""
SOURCES = [source.strip() for line in SYMBOLS.strip().splitlines() for source in line.split(";")]
SWEEP = """
S, (x, y, z) = mx.sym, map(mx.sym.var, "xyz")
for number, source in enumerate({sources!r}):
    symbol = S.Group([eval(source), x * 0])
    arrays = {{name: nd.array(inputs[name]) for name in symbol.list_arguments()}}
    grads = {{"x": nd.zeros((2, 3, 4))}}
    requests = {{name: "write" if name == "x" else "null" for name in arrays}}
    run = symbol.bind(mx.cpu(), arrays, grads, requests)
    outputs = run.forward(is_train=True)
    run.backward([nd.full(y.shape, 0.5) for y in outputs])
    results.update({{f"{{number}}-{{i}}": y for i, y in enumerate(outputs)}})
    results[f"{{number}}-grad"], results[f"{{number}}-text"] = grads["x"], symbol.tojson()
"""
_rng = numpy.random.default_rng(0)
INPUTS = {name: _rng.uniform(0.5, 1.5, (2, 3, 4)).astype("float32") for name in "xy"}
INPUTS["z"] = _rng.integers(0, 3, (2, 4)).astype("float32")


@pytest.fixture(scope="module")
def swept(mxnet):
    return mxnet(SWEEP.format(sources=SOURCES), **INPUTS)


@pytest.mark.parametrize("number", range(len(SOURCES)), ids=SOURCES)
def test_an_op_in_a_file_has_mxnets_values_and_gradient(number, swept):
    symbol = opreg.sym.load_json(str(swept[f"{number}-text"]))
    arrays = {name: np.asarray(INPUTS[name]) for name in symbol.list_arguments()}
    arrays["x"].attach_grad()
    with autograd.record():
        outputs = symbol.eval(**arrays)
        sum((y * 0.5).sum() for y in outputs).backward()
    for position, y in enumerate(outputs):
        assert_allclose(y.asnumpy(), swept[f"{number}-{position}"], 1e-5, 1e-6, strict=True)
    assert_allclose(arrays["x"].grad.asnumpy(), swept[f"{number}-grad"], 1e-4, 1e-5, strict=True)


def test_resnet18_in_onnx_runtime(tmp_path):
    example = runpy.run_path(EXAMPLES / "resnet18.py")
    net, image = example["pretrained"](), example["read_image"]()
    opreg.export.onnx(net, image, path=tmp_path / "m.onnx", dynamic={0: "batch", 2: "h", 3: "w"})
    batch = np.concat([image, -image])[..., :200, 50:]
    assert_close(in_runtime(tmp_path / "m.onnx", batch.asnumpy())[0], net(batch).asnumpy())


def test_distilgpt2_in_onnx_runtime(tmp_path):
    net = runpy.run_path(EXAMPLES / "gpt2.py")["pretrained"]()
    tokens = np.asarray([[464, 1266, 835, 284, 2193], [257, 3303, 318, 284, 2193]])
    opreg.export.onnx(net, tokens[:1, :3], path=tmp_path / "m.onnx", dynamic={0: "n", 1: "steps"})
    assert_close(in_runtime(tmp_path / "m.onnx", tokens.asnumpy())[0], net(tokens).asnumpy())


def test_weights_of_over_2_gib(tmp_path):
    tables = [np.full((300, 1_000_000), float(n)) + np.arange(300.0)[:, None] for n in (1, 2)]
    rows = np.asarray([299, 7])
    opreg.export.onnx(lambda i: [x[i] for x in tables], rows, path=tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size > 2**31
    first, second = in_runtime(tmp_path / "m.onnx", rows.asnumpy())
    assert (first[:, -1].tolist(), second[:, -1].tolist()) == ([300, 8], [301, 9])
