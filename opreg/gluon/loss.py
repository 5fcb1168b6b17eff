"""Losses. Unless it says otherwise, each returns one value per sample: the mean of its terms.

`weight` is a number that scales the loss, and `sample_weight` an array that multiplies its terms:
one weight per sample, per term, or anything in between. Half precision is computed in float32, and
only the result is rounded.

A `sample_weight` with fewer axes than the terms lines up with the batch axis: `(batch, steps)`
weights `(batch, steps, outputs)`, and `(1, outputs)` weights the outputs. A label or a weight of
zero costs nothing, even where a score is infinite, as a masked one is. Integers do not wrap.
"""

from __future__ import annotations

import math
from typing import Any

from opreg import np
from opreg.core.array import NDArray
from opreg.core.dtypes import is_inexact
from opreg.errors import ArgumentError, ShapeError
from opreg.gluon import _ctc
from opreg.gluon._arguments import choice
from opreg.gluon._hybrid import HybridBlock
from opreg.gluon._terms import floating, rounded, times, weight_shape, wide
from opreg.rules import normalize_axis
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

    def _array(self, what: str, given: NDArray) -> NDArray:
        if not isinstance(given, NDArray):
            raise ArgumentError(
                f"{type(self).__name__}: {what} must be an opreg array, not a "
                f"{type(given).__name__}; convert with opreg.nd.array()"
            )
        return given

    def _shaped(self, label: NDArray, shape: tuple[int, ...]) -> NDArray:
        if self._array("labels", label).shape == shape:
            return label
        if label.size != math.prod(shape):
            raise ShapeError(
                f"{type(self).__name__}: the predictions need labels of shape {shape}, "
                f"got {label.shape}"
            )
        return shapes.reshape(label, shape=shape)

    def _like(self, label: NDArray, pred: NDArray) -> NDArray:
        label = self._shaped(label, pred.shape)
        return label.astype(pred.dtype, copy=False) if is_inexact(pred.dtype) else wide(label)

    def _weighted(self, terms: NDArray, sample_weight: NDArray | None) -> NDArray:
        if sample_weight is not None:
            given = self._array("sample_weight", sample_weight).shape
            batch = normalize_axis(self._batch_axis, terms.ndim) if terms.ndim > 1 else 0
            shape = weight_shape(type(self).__name__, given, terms.shape, batch)
            terms = times(shapes.reshape(sample_weight, shape=shape), terms)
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
        x = wide(pred)
        losses = self._mean(self._terms(x, self._like(label, x)), sample_weight)
        return rounded(losses, pred, sample_weight)

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        raise NotImplementedError


class L2Loss(_Elementwise):
    """Half the squared error."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def _terms(self, pred: NDArray, label: NDArray) -> NDArray:
        return np.square(floating(pred - label)) * 0.5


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
        error, rho = floating(abs(pred - label)), self._rho
        near = np.where(error > rho, rho, error)
        return near * (near / (2 * rho)) + (error - near)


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
        return np.square(floating(super()._terms(pred, label)))


class TripletLoss(_Margin):
    """`max(0, margin + |pred - positive|**2 - |pred - negative|**2)`."""

    def hybrid_forward(
        self, F: Any, pred: NDArray, positive: NDArray, negative: NDArray
    ) -> NDArray:
        x = wide(pred)
        near, far = (floating(x - self._like(other, x)) for other in (positive, negative))
        # The difference of two squares, without either: they may be huge where it is small.
        gap = np.sum((near - far) * (near + far), axis=self._other_axes(x))
        return rounded(self._weighted(ops.relu(gap + self._margin), None), pred)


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
        return times(chance, ops.softplus(-pred)) + times(1 - chance, ops.softplus(pred))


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
        x = wide(pred)
        label = self._like(label, x)
        if self._from_sigmoid:
            if_true, if_false = -np.log(x + _TINY), -np.log(1 - x + _TINY)
        else:
            if_true, if_false = ops.softplus(-x), ops.softplus(x)
        share = label if pos_weight is None else floating(label) * pos_weight
        losses = self._mean(times(share, if_true) + times(1 - label, if_false), sample_weight)
        return rounded(losses, pred, sample_weight, pos_weight)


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
        x, shape = wide(pred), pred.shape
        axis = normalize_axis(self._axis, len(shape))
        before, after = shape[:axis], shape[axis + 1 :]
        if not self._sparse_label:
            logs = x if self._from_logits else ops.log_softmax(x, axis=axis)
            terms = -np.sum(times(self._like(label, x), logs), axis=axis)
        elif self._from_logits:
            label = self._shaped(label, (*before, 1, *after))
            classes = classification.checked_labels(label, count=shape[axis])
            terms = -np.take_along_axis(x, classes, axis=axis)
        else:
            terms = ops.cross_entropy(x, self._shaped(label, before + after), axis=axis)
            if sample_weight is None and len(shape) == 2 and self._batch_axis == 1 - axis:
                return rounded(self._weighted(terms, None), pred)
        losses = self._mean(shapes.reshape(terms, shape=(*before, 1, *after)), sample_weight)
        return rounded(losses, pred, sample_weight)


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
        logs = wide(pred) if self._from_logits else ops.log_softmax(wide(pred), axis=self._axis)
        shares = wide(self._array("labels", label))
        terms = self._weighted(times(shares, np.log(shares + _TINY) - logs), sample_weight)
        return rounded(np.sum(terms, axis=self._other_axes(terms)), pred, label, sample_weight)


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
        x = wide(pred)
        target = self._like(target, x)
        rate, logs = (np.exp(x), x) if self._from_logits else (x, np.log(x + epsilon))
        terms = rate - times(target, logs)
        if self._compute_full:
            n = np.maximum(target, 1)
            stirling = n * np.log(n) - n + np.log(2 * math.pi * n) / 2
            terms = terms + np.where(target > 1, stirling, 0)
        return rounded(np.mean(self._weighted(terms, sample_weight)), pred, sample_weight)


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
        second = floating(wide(input2))
        products = _direction(self._like(input1, second)) * _direction(second)
        cosine = np.sum(products, axis=-1).reshape(-1, 1)
        label = self._shaped(label, cosine.shape)
        apart = np.where(label == -1, ops.relu(cosine - self._margin), 0)
        losses = self._weighted(np.where(label == 1, 1 - cosine, apart), sample_weight)
        return rounded(losses, input2, sample_weight)


def _direction(x: NDArray) -> NDArray:
    """Scale rows to a length of 1, so that their products stay in range. Zero stays zero."""
    length = np.linalg.vector_norm(x, axis=-1, keepdims=True)
    return x / np.where(length == 0, 1, length)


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
        scores, labels = np.moveaxis(wide(pred), batch, 1), np.moveaxis(label, self._batch_axis, 0)
        losses = _ctc.negative_log_likelihood(scores, labels, pred_lengths, label_lengths)
        return rounded(self._weighted(losses, sample_weight), pred, sample_weight)
