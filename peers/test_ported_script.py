"""A multi-device MXNet script gives the same numbers with only its imports changed."""

from numpy.testing import assert_allclose

SCRIPT = """
import numpy
import mxnet as mx
import mxnet.ndarray as nd
from mxnet import autograd, gluon, initializer
from mxnet.gluon import data as gdata, loss as gloss, nn
from mxnet.gluon.data.vision import transforms

for hybridize in (False, True):
    state = numpy.random.RandomState(0)
    images = nd.array(state.randint(0, 256, (20, 8, 8, 3)), dtype="uint8")
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize((.4, .5, .6), .3)])
    dataset = gdata.ArrayDataset(images, numpy.arange(20) % 3).transform_first(prepare)
    devices = [mx.context.cpu(i) for i in range(2)]

    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3, activation="relu"), nn.BatchNorm(), nn.MaxPool2D(), nn.Dense(3))
    net.initialize(initializer.Xavier(), ctx=devices)
    net.hybridize(hybridize, static_alloc=True)
    net(nd.zeros((1, 3, 8, 8)))
    for weight in net.collect_params(".*weight").values():
        weight.set_data(nd.array(state.uniform(-0.3, 0.3, weight.shape)))
    net[3].collect_params().setattr("lr_mult", 2)

    schedule = mx.lr_scheduler.MultiFactorScheduler([2, 4], 0.5, base_lr=0.05)
    options = {"learning_rate": 0.05, "momentum": 0.9, "wd": 1e-3, "lr_scheduler": schedule}
    trainer = gluon.Trainer(net.collect_params(), "sgd", options)
    loss, accuracy, history = gloss.SoftmaxCrossEntropyLoss(), mx.metric.Accuracy(), []
    for epoch in range(3):
        for batch in gdata.DataLoader(dataset, batch_size=8):
            xs, ys = [gluon.utils.split_and_load(part, devices) for part in batch]
            with autograd.record():
                outputs = [net(x) for x in xs]
                losses = [loss(output, y) for output, y in zip(outputs, ys)]
            autograd.backward(losses)
            trainer.step(len(batch[0]))
            if not history:  # MXNet's first step does this by itself, as it sets up its kvstore.
                for statistic in net.collect_params(".*running").values():
                    statistic.data(devices[0]).copyto(statistic.data(devices[1]))
            accuracy.update(ys, outputs)
            total = sum(part.sum().asscalar() for part in losses)
            history.append([total, accuracy.get()[1], trainer.learning_rate])
    net.save_parameters("net.params")
    net.load_parameters("net.params", ctx=devices)
    results[f"history {hybridize}"] = numpy.array(history)
    results[f"reloaded {hybridize}"] = net(xs[1]).asnumpy()
"""


def test_a_multi_device_script(mxnet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, found = mxnet(SCRIPT), {}
    exec(SCRIPT.replace("mxnet", "opreg"), {"results": found})
    assert len(found) == len(expected) == 4
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=1e-4, atol=2e-5, err_msg=name, strict=True)
