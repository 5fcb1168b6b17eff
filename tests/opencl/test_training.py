"""Networks train as they do on the CPU. Host fallback is off, so any use of it would raise."""

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, gluon, nd, np
from opreg.gluon import nn

CPU, FIRST, SECOND = opreg.cpu(), opreg.Context("opencl", 0), opreg.Context("opencl", 1)
STEPS, BATCH = 12, 16


@opreg.composite("opencl_tests.mish")
def mish(x):
    return x * np.tanh(np.logaddexp(x, 0))


def quickstart():
    return [nn.Dense(128), nn.Lambda(mish), nn.Dense(64), nn.Lambda(mish), nn.Dense(10)]


def lenet():
    return [
        nn.Conv2D(6, kernel_size=5, padding=2, activation="relu"),
        nn.MaxPool2D(2),
        nn.Conv2D(16, kernel_size=5, activation="relu"),
        nn.MaxPool2D(2),
        nn.Dense(120, activation="relu"),
        nn.Dense(84, activation="relu"),
        nn.Dense(10),
    ]


def losses_of(layers, side, contexts, hybridize):
    """Train on a noisy pattern for each class."""
    rng = numpy.random.default_rng(0)
    patterns = rng.normal(size=(10, 1, side, side))
    opreg.random.seed(0)
    net = nn.HybridSequential()
    net.add(*layers())
    net.initialize(opreg.init.Xavier(magnitude=6), ctx=contexts)
    net.hybridize(hybridize)
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.02, "momentum": 0.5})
    history = []
    for _ in range(STEPS):
        labels = rng.integers(3, size=BATCH)
        images = patterns[labels] + rng.normal(0, 0.3, (BATCH, 1, side, side))
        xs, ys = (gluon.utils.split_and_load(nd.array(x), contexts) for x in (images, labels))
        with autograd.record():
            losses = [loss(net(x), y) for x, y in zip(xs, ys, strict=True)]
        assert [part.context for part in losses] == contexts
        autograd.backward(losses)
        trainer.step(BATCH)
        history.append(sum(part.sum().item() for part in losses) / BATCH)
    for parameter in net.collect_params().values():
        assert len({replica.asnumpy().tobytes() for replica in parameter.list_data()}) == 1
    return history


@pytest.mark.parametrize(
    ("contexts", "hybridize"), [([FIRST], False), ([FIRST], True), ([CPU, SECOND], True)], ids=str
)
@pytest.mark.parametrize(("layers", "side"), [(quickstart, 8), (lenet, 28)])
def test_losses_follow_the_cpu(layers, side, contexts, hybridize):
    expected = losses_of(layers, side, [CPU], hybridize=False)
    assert expected[-1] < expected[0] / 2
    assert_allclose(losses_of(layers, side, contexts, hybridize), expected, rtol=1e-3)
