"""Reading images, and preparing them for a network."""

import typing as _typing

from opreg import _absent
from opreg.gluon.data.vision import datasets, transforms
from opreg.gluon.data.vision.datasets import (
    CIFAR10,
    CIFAR100,
    MNIST,
    FashionMNIST,
    ImageFolderDataset,
)

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "FashionMNIST",
    "ImageFolderDataset",
    "datasets",
    "transforms",
]

if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
