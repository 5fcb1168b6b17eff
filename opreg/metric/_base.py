"""What every metric shares: its sums, and the reading of a batch."""

import copy
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray as HostArray

from opreg._array.dlpack import as_numpy
from opreg.core.array import NDArray
from opreg.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from opreg.errors import ArgumentError, IndexingError, ShapeError

Values: TypeAlias = HostArray[Any]
Names: TypeAlias = Sequence[str] | None


class EvalMetric:
    """The base of metrics. A subclass's `update` adds to `sum_metric` and `num_inst`.

    A subclass with its own `reset` may hold more than those, so its global value is just its local
    one. With `has_global_stats=True`, it keeps `global_sum_metric` and `global_num_inst` itself.
    Other keywords go into `get_config`.
    """

    # Also for subclasses that do not call `__init__` or `reset` here.
    output_names: Names = None
    label_names: Names = None
    global_sum_metric = 0.0
    global_num_inst = 0
    _has_global_stats = False
    _config_entries: Mapping[str, Any] = MappingProxyType({})
    _sums_set_aside = (0.0, 0)
    _is_in_reset_local = False

    def __init__(
        self,
        name: str,
        output_names: Names = None,
        label_names: Names = None,
        *,
        has_global_stats: bool = False,
        **settings: Any,
    ) -> None:
        self.name = str(name)
        if output_names is not None:  # A subclass may have set attributes of these names.
            self.output_names = output_names
        if label_names is not None:
            self.label_names = label_names
        self._has_global_stats, self._config_entries = has_global_stats, settings
        self.reset()

    def update(self, labels: Any, preds: Any) -> None:
        """Take in a batch: an array each, or lists of arrays such as one per context."""
        raise NotImplementedError(f"{type(self).__name__} must define update(labels, preds)")

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """Take in the arrays that `label_names` and `output_names` pick, by default all."""
        self.update(self._named(label, self.label_names), self._named(pred, self.output_names))

    def _named(self, arrays: Mapping[str, Any], names: Names) -> list[Any]:
        if missing := [name for name in names or () if name not in arrays]:
            raise ArgumentError(f"{self.name}: no array {missing[0]!r} among {list(arrays)}")
        return [arrays[name] for name in (arrays if names is None else names)]

    def reset(self) -> None:
        """Forget every batch so far."""
        self.sum_metric = self.global_sum_metric = 0.0
        self.num_inst = self.global_num_inst = 0
        self._sums_set_aside = (0.0, 0)

    def reset_local(self) -> None:
        """Start `get` afresh, while `get_global` goes on counting."""
        kind = type(self)
        if kind.reset is EvalMetric.reset:
            self._sums_set_aside = self._global_sums()
        elif kind.reset_local is EvalMetric.reset_local and not (
            self._has_global_stats or self._is_in_reset_local
        ):
            self._is_in_reset_local = True  # Its `reset` may call this method.
            try:
                return self.reset()
            finally:
                self._is_in_reset_local = False
        self.sum_metric, self.num_inst = 0.0, 0

    def _global_sums(self) -> tuple[float, int]:
        total, count = self._sums_set_aside
        return total + self.sum_metric, count + self.num_inst

    def get(self) -> tuple[Any, Any]:
        """Return the name and the value, which is NaN before the first sample."""
        return self.name, self.sum_metric / self.num_inst if self.num_inst else math.nan

    def get_global(self) -> tuple[Any, Any]:
        """Like `get`, over every batch since `reset`."""
        if self._has_global_stats:
            count = self.global_num_inst
            return self.name, self.global_sum_metric / count if count else math.nan
        if not self._sums_set_aside[1]:
            return self.get()
        whole = copy.copy(self)  # So that a subclass's `get` makes this value too.
        whole.sum_metric, whole.num_inst = self._global_sums()
        return whole.get()

    def get_name_value(self) -> list[tuple[str, float]]:
        """Return a list of (name, value) pairs."""
        return _zipped(*self.get())

    def get_global_name_value(self) -> list[tuple[str, float]]:
        """Like `get_name_value`, over every batch since `reset`."""
        return _zipped(*self.get_global())

    def get_config(self) -> dict[str, Any]:
        """Return the settings from which `create` makes such a metric again."""
        return {
            **self._config_entries,
            "metric": type(self).__name__,
            "name": self.name,
            "output_names": self.output_names,
            "label_names": self.label_names,
        }

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"


def _zipped(names: Any, values: Any) -> list[tuple[str, float]]:
    return list(zip(listed(names), listed(values), strict=True))


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def check_label_shapes(
    labels: Any, preds: Any, wrap: bool = False, shape: bool = False
) -> tuple[Any, Any]:
    """Return both, if their lengths are equal, or with `shape` their shapes.

    With `wrap`, a single array comes back in a list, as a subclass's `update` may want it.
    """
    left, right = (x.shape if shape else len(x) for x in (labels, preds))
    if left != right:
        what = "shape" if shape else "length"
        raise ShapeError(f"check_label_shapes: labels have {what} {left}, but predictions {right}")
    labels, preds = ([x] if wrap and isinstance(x, NDArray) else x for x in (labels, preds))
    return labels, preds


def on_host(array: Any) -> Values:
    values = array.asnumpy() if isinstance(array, NDArray) else as_numpy(array)
    # For the sake of a CustomMetric, whose sums and squares would overflow.
    return values.astype(FLOAT32) if values.dtype in (FLOAT16, BFLOAT16) else values


class Paired(EvalMetric):
    """A metric that scores each array of labels against its array of predictions."""

    def update(self, labels: Any, preds: Any) -> None:
        with numpy.errstate(all="ignore"):
            scores = [self._score(*pair) for pair in self._pairs(labels, preds)]
        for total, count in scores:  # Only now, so that a refused batch counts for nothing.
            self._add(float(total), count)

    def _add(self, total: float, count: int) -> None:
        self.sum_metric += total
        self.num_inst += count
        self.global_sum_metric += total
        self.global_num_inst += count

    def _pairs(self, labels: Any, preds: Any) -> list[tuple[Values, Values]]:
        labels, preds = listed(labels), listed(preds)
        if len(labels) != len(preds):
            raise ShapeError(
                f"{self.name}: got {len(labels)} arrays of labels and {len(preds)} of "
                "predictions; give one of each per part of the batch"
            )
        pairs = zip(map(on_host, labels), map(on_host, preds), strict=True)
        return [(label, pred) for label, pred in pairs if label.size or pred.size]

    def _score(self, label: Values, pred: Values) -> tuple[Any, int]:
        """Return what to add to the sum and to the count."""
        raise NotImplementedError

    def _rows(self, label: Values, pred: Values, axis: int) -> tuple[Values, Values]:
        """Return flat labels, and a row of class scores for each."""
        if not -pred.ndim <= axis < pred.ndim or label.size * pred.shape[axis] != pred.size:
            raise ShapeError(
                f"{self.name}: labels of shape {label.shape} do not fit predictions of shape "
                f"{pred.shape} with classes on axis {axis}; give one class number per prediction"
            )
        rows = numpy.moveaxis(pred, axis, -1).reshape(label.size, -1)
        return label.ravel().astype(numpy.int64), rows.astype(numpy.float64)

    def _picked(self, label: Values, rows: Values) -> Values:
        wrong = label[(label < 0) | (label >= rows.shape[1])]
        if wrong.size:
            raise IndexingError(
                f"{self.name}: the label {wrong[0]} is not one of the {rows.shape[1]} classes"
            )
        return rows[numpy.arange(label.size), label]

    def _flat(self, label: Values, pred: Values) -> tuple[Values, Values]:
        """Return flat labels, and one predicted number for each."""
        if label.squeeze().shape != pred.squeeze().shape:
            raise ShapeError(
                f"{self.name}: labels have shape {label.shape}, but predictions {pred.shape}"
            )
        return label.ravel().astype(numpy.float64), pred.ravel().astype(numpy.float64)
