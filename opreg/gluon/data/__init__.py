"""Datasets, and loading them in batches."""

import typing as _typing

from opreg import _absent
from opreg.gluon.data import vision
from opreg.gluon.data._datasets import ArrayDataset, Dataset, SimpleDataset
from opreg.gluon.data._loader import DataLoader
from opreg.gluon.data._samplers import BatchSampler, RandomSampler, Sampler, SequentialSampler

__all__ = [
    "ArrayDataset",
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SimpleDataset",
    "vision",
]


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
