"""Losses. Unless it says otherwise, each returns one value per sample: the mean of its terms.

`weight` is a number that scales the loss, and `sample_weight` an array that multiplies its terms,
such as one of shape (batch, 1) for predictions of shape (batch, outputs).
"""

from __future__ import annotations

import math
from typing import Any

from opreg import np
from opreg.core.array import NDArray
from opreg.core.errors import ArgumentError, ShapeError
from opreg.core.rules import normalize_axis
from opreg.gluon import _ctc
from opreg.gluon._arguments import choice
from opreg.gluon._hybrid import HybridBlock
from opreg_ops import nn as ops
from opreg_ops import shapes
from opreg_ops.nn import classification

__all__ = [
    "CTCLoss",
    "CosineEmbeddingLoss",
    "HingeLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "L2Loss",
    "LogisticLoss",
    "Loss",
    "PoissonNLLLoss",
    "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss",
    "SoftmaxCELoss",
    "SoftmaxCrossEntropyLoss",
    "SquaredHingeLoss",
    "TripletLoss",
]

_TINY = 1e-12


class Loss(HybridBlock):
    """Base class of losses. `batch_axis` is the axis of the samples."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weight = weight
        self._batch_axis = batch_axis

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_axis={self._batch_axis}, w={self._weight})"

    def _shaped(self, label: NDArray, shape: tuple[int, ...]) -> NDArray:
        if not isinstance(label, NDArray):
            raise ArgumentError(
                f"{type(self).__name__}: labels must be an opreg array, not a "
                f"{type(label).__name__}; convert them with opreg.nd.array()"
            )
        if label.shape == shape:
            return label
        if label.size != math.prod(shape):
            raise ShapeError(
                f"{type(self).__name__}: the predictions need labels of shape {shape}, "
                f"got {label.shape}"
            )
        return shapes.reshape(label, shape=shape)

    def _like(self, label: NDArray, pred: NDArray) -> NDArray:
        label = self._shaped(label, pred.shape)
        return label if pred.dtype.kind in "biu" else label.astype(pred.dtype, copy=False)

    def _weighted(self, terms: NDArray, sample_weight: NDArray | None) -> NDArray:
        if sample_weight is not None:
            # Broadcasting (batch,) against (batch, 1) would give every sample every weight.
            if sample_weight.shape == terms.shape[:1] != terms.shape[-1:]:
                sample_weight = sample_weight.reshape(-1, *[1] * (terms.ndim - 1))
            terms = terms * sample_weight
        return terms if self._weight is None or self._weight == 1 else terms * self._weight

    def _other_axes(self, terms: NDArray) -> tuple[int, ...]:
        batch = normalize_axis(self._batch_axis, terms.ndim) if terms.ndim else None
        return tuple(axis for axis in range(terms.ndim) if axis != batch)

    def _mean(self, terms: NDArray, sample_weight: NDArray | None) -> NDArray:
        terms = self._weighted(terms, sample_weight)
        return np.mean(terms, axis=self._other_axes(terms)) if terms.ndim > 1 else terms


class _Elementwise(Loss):
    """A loss with a term for each prediction and its label."""

    def hybrid_forward(
        self, F: Any, pred: NDArray, label: NDArray, sample_weight: NDArray | None = None
    ) -> NDArray:
        return self._mean(self._terms(pred, self._like(label, pred)), sample_weight)

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        raise NotImplementedError


class L2Loss(_Elementwise):
    """Half the squared error."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        return np.square(pred - label) * 0.5


class L1Loss(_Elementwise):
    """The absolute error."""

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        return abs(pred - label)


class HuberLoss(_Elementwise):
    """`error**2 / (2 * rho)` up to an error of `rho`, and `abs(error) - rho / 2` beyond."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        if not rho > 0:
            raise ArgumentError(f"HuberLoss: rho must be more than 0, not {rho!r}")
        self._rho = rho

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        error, rho = abs(pred - label), self._rho
        return np.where(error > rho, error - rho / 2, error * error / (2 * rho))


class _Margin(Loss):
    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin


class HingeLoss(_Margin, _Elementwise):
    """`max(0, margin - pred * label)`, for labels of -1 and 1."""

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        return ops.relu(self._margin - pred * label)


class SquaredHingeLoss(HingeLoss):
    """The square of each term of `HingeLoss`."""

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        return np.square(super()._terms(pred, label))


class TripletLoss(_Margin):
    """`max(0, margin + |pred - positive|**2 - |pred - negative|**2)`."""

    def hybrid_forward(
        self, F: Any, pred: NDArray, positive: NDArray, negative: NDArray
    ) -> NDArray:
        near, far = (np.square(pred - self._like(other, pred)) for other in (positive, negative))
        gap = np.sum(near - far, axis=self._other_axes(pred))
        return self._weighted(ops.relu(gap + self._margin), None)


class LogisticLoss(_Elementwise):
    """The cross-entropy of a logit, for "signed" labels (-1 and 1) or "binary" ones (0 and 1)."""

    def __init__(
        self,
        weight: float | None = None,
        batch_axis: int = 0,
        label_format: str = "signed",
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._label_format = choice(self, "label_format", label_format, ("signed", "binary"))

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        chance = (label + 1) / 2 if self._label_format == "signed" else label
        return chance * ops.softplus(-pred) + (1 - chance) * ops.softplus(pred)


def _safe_log(x: NDArray) -> NDArray:
    """Take a logarithm that is finite at zero, also in float16, which cannot hold `_TINY`."""
    wide = x.astype(np.result_type(x.dtype, np.float32), copy=False)
    return np.log(wide + _TINY).astype(x.dtype, copy=False)


class SigmoidBinaryCrossEntropyLoss(Loss):
    """The cross-entropy of logits, or with `from_sigmoid` of probabilities, for labels in [0, 1].

    `pos_weight` multiplies the part of each term that a positive label gives.
    """

    def __init__(
        self,
        from_sigmoid: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = from_sigmoid

    def hybrid_forward(
        self,
        F: Any,
        pred: NDArray,
        label: NDArray,
        sample_weight: NDArray | None = None,
        pos_weight: NDArray | None = None,
    ) -> NDArray:
        label = self._like(label, pred)
        if self._from_sigmoid:
            if_true, if_false = -_safe_log(pred), -_safe_log(1 - pred)
        else:
            if_true, if_false = ops.softplus(-pred), ops.softplus(pred)
        if pos_weight is not None:
            if_true = if_true * pos_weight
        return self._mean(label * if_true + (1 - label) * if_false, sample_weight)


class SoftmaxCrossEntropyLoss(Loss):
    """The cross-entropy of scores whose classes lie along `axis`.

    Labels are class indices, or without `sparse_label` distributions. As in MXNet, `from_logits`
    means that the scores are log-probabilities already.
    """

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis = axis
        self._sparse_label = sparse_label
        self._from_logits = from_logits

    def hybrid_forward(
        self, F: Any, pred: NDArray, label: NDArray, sample_weight: NDArray | None = None
    ) -> NDArray:
        shape = pred.shape
        axis = normalize_axis(self._axis, len(shape))
        before, after = shape[:axis], shape[axis + 1 :]
        if not self._sparse_label:
            logs = pred if self._from_logits else ops.log_softmax(pred, axis=axis)
            label = self._like(label, pred)
            # A class that is masked out with -inf, and has no share of the label, costs nothing.
            logs = np.where((label == 0) & (logs == -math.inf), 0, logs)
            terms = -np.sum(logs * label, axis=axis)
        elif self._from_logits:
            label = self._shaped(label, (*before, 1, *after))
            classes = classification.checked_labels(label, count=shape[axis])
            terms = -np.take_along_axis(pred, classes, axis=axis)
        else:
            terms = ops.cross_entropy(pred, self._shaped(label, before + after), axis=axis)
            if sample_weight is None and len(shape) == 2 and self._batch_axis == 1 - axis:
                return self._weighted(terms, None)
        return self._mean(shapes.reshape(terms, shape=(*before, 1, *after)), sample_weight)


SigmoidBCELoss = SigmoidBinaryCrossEntropyLoss
SoftmaxCELoss = SoftmaxCrossEntropyLoss


class KLDivLoss(Loss):
    """The sum of `label * (log(label) - pred)`, where `pred` holds log-probabilities.

    Without `from_logits`, `pred` holds scores, which are first normalised along `axis`.
    """

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits = from_logits
        self._axis = axis

    def hybrid_forward(
        self, F: Any, pred: NDArray, label: NDArray, sample_weight: NDArray | None = None
    ) -> NDArray:
        logs = pred if self._from_logits else ops.log_softmax(pred, axis=self._axis)
        terms = self._weighted(label * (_safe_log(label) - logs), sample_weight)
        return np.sum(terms, axis=self._other_axes(terms))


class PoissonNLLLoss(Loss):
    """The negative log-likelihood of counts: one mean over the whole batch, as in MXNet.

    `pred` is the rate's logarithm, or without `from_logits` the rate. `compute_full` adds
    Stirling's approximation of `log(target!)`.
    """

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits = from_logits
        self._compute_full = compute_full

    def hybrid_forward(
        self,
        F: Any,
        pred: NDArray,
        target: NDArray,
        sample_weight: NDArray | None = None,
        epsilon: float = 1e-8,
    ) -> NDArray:
        target = self._like(target, pred)
        rate, logs = (np.exp(pred), pred) if self._from_logits else (pred, np.log(pred + epsilon))
        terms = rate - target * logs
        if self._compute_full:
            n = np.maximum(target, 1)
            stirling = n * np.log(n) - n + np.log(2 * math.pi * n) / 2
            terms = terms + np.where(target > 1, stirling, 0)
        return np.mean(self._weighted(terms, sample_weight))


class CosineEmbeddingLoss(Loss):
    """`1 - cos` for a label of 1, and `max(0, cos - margin)` for -1, with shape (batch, 1)."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def hybrid_forward(
        self,
        F: Any,
        input1: NDArray,
        input2: NDArray,
        label: NDArray,
        sample_weight: NDArray | None = None,
    ) -> NDArray:
        input1 = self._like(input1, input2)
        lengths = F.norm(input1, axis=-1) * F.norm(input2, axis=-1)
        cosine = (np.sum(input1 * input2, axis=-1) / np.maximum(lengths, _TINY)).reshape(-1, 1)
        label = self._shaped(label, cosine.shape)
        apart = np.where(label == -1, ops.relu(cosine - self._margin), 0)
        return self._weighted(np.where(label == 1, 1 - cosine, apart), sample_weight)


class CTCLoss(Loss):
    """Connectionist temporal classification of scores whose last class is the blank.

    Without `label_lengths`, labels are padded with -1. A label that cannot fit costs infinity.
    """

    def __init__(
        self,
        layout: str = "NTC",
        label_layout: str = "NT",
        weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        self._layout = choice(self, "layout", layout, ("NTC", "TNC"))
        batch_axis = choice(self, "label_layout", label_layout, ("NT", "TN")).index("N")
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(
        self,
        F: Any,
        pred: NDArray,
        label: NDArray,
        pred_lengths: NDArray | None = None,
        label_lengths: NDArray | None = None,
        sample_weight: NDArray | None = None,
    ) -> NDArray:
        batch = self._layout.index("N")
        if (pred.ndim, label.ndim) != (3, 2) or pred.shape[batch] != label.shape[self._batch_axis]:
            raise ShapeError(
                f"CTCLoss: expected scores in layout {self._layout} and a row of labels for each "
                f"sample, got shapes {pred.shape} and {label.shape}"
            )
        scores, labels = np.moveaxis(pred, batch, 1), np.moveaxis(label, self._batch_axis, 0)
        losses = _ctc.negative_log_likelihood(scores, labels, pred_lengths, label_lengths)
        return self._weighted(losses, sample_weight)
