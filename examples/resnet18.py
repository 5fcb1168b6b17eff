"""Classify a photograph with ResNet-18, using the weights of timm/resnet18.a1_in1k.

Needs huggingface_hub and Pillow, and scikit-learn for the default photograph.
"""

import argparse
import json
import re
from pathlib import Path

import numpy

import opreg
from opreg import nd
from opreg.gluon import nn

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # Its configuration names the same 1,000 ImageNet classes.


class BasicBlock(nn.HybridBlock):
    def __init__(self, channels, stride):
        super().__init__()
        self.conv1 = nn.Conv2D(channels, 3, stride, padding=1, use_bias=False)
        self.bn1 = nn.BatchNorm()
        self.conv2 = nn.Conv2D(channels, 3, padding=1, use_bias=False)
        self.bn2 = nn.BatchNorm()
        self.downsample = nn.HybridSequential()
        if stride != 1:
            self.downsample.add(nn.Conv2D(channels, 1, stride, use_bias=False), nn.BatchNorm())

    def forward(self, x):
        y = nd.relu(self.bn1(self.conv1(x)))
        return nd.relu(self.bn2(self.conv2(y)) + self.downsample(x))


def stage(channels, stride):
    blocks = nn.HybridSequential()
    blocks.add(BasicBlock(channels, stride), BasicBlock(channels, 1))
    return blocks


class ResNet18(nn.HybridBlock):
    """Maps (batch, 3, height, width) images to logits. Its attributes have timm's names."""

    def __init__(self, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2D(64, 7, strides=2, padding=3, use_bias=False)
        self.bn1 = nn.BatchNorm()
        self.maxpool = nn.MaxPool2D(3, strides=2, padding=1)
        self.layer1 = stage(64, 1)
        self.layer2 = stage(128, 2)
        self.layer3 = stage(256, 2)
        self.layer4 = stage(512, 2)
        self.pool = nn.GlobalAvgPool2D()
        self.fc = nn.Dense(classes)

    def forward(self, x):
        x = self.maxpool(nd.relu(self.bn1(self.conv1(x))))
        return self.fc(self.pool(self.layer4(self.layer3(self.layer2(self.layer1(x))))))


def pretrained(ctx=None):
    from huggingface_hub import hf_hub_download

    arrays = {}
    for name, array in nd.load(hf_hub_download(WEIGHTS, "model.safetensors")).items():
        if re.search(r"bn\d|downsample\.1", name):
            name = name.replace("weight", "gamma").replace("bias", "beta")
        if not name.endswith("num_batches_tracked"):
            arrays[name] = array
    net = ResNet18()
    net.load_dict(arrays, ctx)
    return net


def read_image(path=None):
    """Return a batch of one image, cropped and standardised as the weights expect."""
    from PIL import Image, ImageOps

    if path is None:
        from sklearn.datasets import load_sample_image

        image = Image.fromarray(load_sample_image("china.jpg"))
    else:
        image = Image.open(path).convert("RGB")
    pixels = numpy.asarray(ImageOps.crop(ImageOps.fit(image, (236, 236)), 6)) / 255
    standard = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return nd.array(standard.transpose(2, 0, 1)[None])


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="by default, a photograph of a pagoda")
    parser.add_argument("--device", default="cpu", help="a device type, such as cpu or gpu")
    options = parser.parse_args()
    ctx = opreg.Context(options.device)

    image = read_image(options.image).as_in_context(ctx)
    net = pretrained(ctx)
    net.hybridize()
    chances = nd.softmax(net(image))[0].asnumpy()
    names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    for index in chances.argsort()[::-1][:5]:
        print(f"{chances[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
