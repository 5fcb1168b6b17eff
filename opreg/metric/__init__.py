"""Running measures of a model's predictions. They are computed on the host, in float64."""

import typing as _typing

from opreg import _absent
from opreg.metric._base import EvalMetric, check_label_shapes
from opreg.metric._means import (
    MAE,
    MSE,
    RMSE,
    Accuracy,
    CrossEntropy,
    CustomMetric,
    Loss,
    NegativeLogLikelihood,
    Perplexity,
    TopKAccuracy,
)
from opreg.metric._pooled import F1, MCC, PCC, PearsonCorrelation
from opreg.metric._registry import CompositeEvalMetric, create, register

__all__ = [
    "F1",
    "MAE",
    "MCC",
    "MSE",
    "PCC",
    "RMSE",
    "Accuracy",
    "CompositeEvalMetric",
    "CrossEntropy",
    "CustomMetric",
    "EvalMetric",
    "Loss",
    "NegativeLogLikelihood",
    "PearsonCorrelation",
    "Perplexity",
    "TopKAccuracy",
    "check_label_shapes",
    "create",
    "register",
]


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
