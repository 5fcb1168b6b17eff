"""Declare an op, check it, and train a network that uses it on two devices."""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opreg
from opreg import autograd, gluon, nd, np
from opreg.gluon import nn

EPOCHS = 20


# The body is the whole definition: shapes, dtypes, gradients and every backend follow from it.
@opreg.composite("demo.mish", examples=[opreg.example((3, 4))])
def mish(x):
    """A smooth rectifier."""
    return x * np.tanh(np.logaddexp(x, 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="a device type with two devices")
    device = parser.parse_args().device
    contexts = [opreg.Context(device, 0), opreg.Context(device, 1)]

    report = opreg.conformance.check(mish, contexts[0])
    print(report)
    if not report.ok:
        raise SystemExit(1)

    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16, labels, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(nd.array, split)
    dataset = gluon.data.ArrayDataset(train_images, train_labels)
    batches = gluon.data.DataLoader(dataset, batch_size=64, shuffle=True)

    opreg.random.seed(0)
    net = nn.HybridSequential()
    for units in (256, 128):
        net.add(nn.Dense(units), nn.Lambda(mish), nn.Dropout(0.2))
    net.add(nn.Dense(10))
    net.initialize(opreg.init.Xavier(), ctx=contexts)
    net.hybridize()
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    schedule = opreg.lr_scheduler.CosineScheduler(EPOCHS * len(batches))
    options = {"learning_rate": 0.01, "lr_scheduler": schedule}
    trainer = gluon.Trainer(net.collect_params(), "adam", options)

    print(f"Training on {contexts[0]} and {contexts[1]}")
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in batches:
            xs, ys = (gluon.utils.split_and_load(x, contexts, even_split=False) for x in batch)
            with autograd.record():
                losses = [loss(net(x), y) for x, y in zip(xs, ys, strict=True)]
            autograd.backward(losses)
            trainer.step(len(batch[0]))
            total += sum(part.sum().item() for part in losses)

        guesses = net(test_images.as_in_context(contexts[0])).argmax(axis=1)
        accuracy = (guesses.asnumpy() == test_labels.asnumpy()).mean()
        print(f"epoch {epoch:2}  loss {total / len(dataset):.4f}  held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
