"""What the neural-network ops refuse."""

import math

import pytest

import opreg
from opreg import np
from opreg.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from opreg_ops import nn


def ones(*shape):
    return np.ones(shape)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # A kernel, and the op's body.
@pytest.mark.parametrize("label", [3, -1, 2**40, 0.5, -0.5, math.nan, math.inf])
def test_a_bad_label_or_index(label, dtype):
    labels, table = np.asarray([0, label]), ones(3, 3).astype(dtype)
    labels = labels.astype(dtype) if isinstance(label, float) else labels
    message = r"an index or label is out of range: each must be a whole number in \[0, 3\)"
    with pytest.raises(IndexingError, match=f"^cross_entropy: .*{message}"):
        nn.cross_entropy(table[:2], labels)
    with pytest.raises(IndexingError, match=f"^embedding: .*{message}"):
        nn.embedding(labels, table)


def attend(mask):
    return nn.scaled_dot_product_attention(ones(2, 3), ones(4, 3), ones(4, 3), mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv(ones(1, 1, 2), ones(1, 1, 3)), ShapeError, "does not fit"),
        (lambda: nn.conv(ones(1, 1, 4), ones(1, 1, 3), dilation=2), ShapeError, r"spans \(5,\)"),
        (lambda: nn.conv(ones(1, 2, 4), ones(1, 1, 3)), ShapeError, r"\(out, 2, ...\)"),
        (lambda: nn.conv(ones(1, 2, 4), ones(3, 1, 3), groups=2), ShapeError, "3 output channels"),
        (lambda: nn.conv(ones(1, 1, 4), ones(1, 1, 3), groups=0), ArgumentError, "groups"),
        (lambda: nn.conv(ones(1, 1, 4), ones(1, 1, 3), stride=0), ArgumentError, "stride"),
        (lambda: nn.conv(ones(1, 1, 4), ones(1, 1, 3), padding=(1, 1)), ArgumentError, "padding"),
        (lambda: nn.conv(ones(1, 1, 4), ones(1, 1, 3), ones(2)), ShapeError, "bias"),
        (lambda: nn.conv(ones(1, 4), ones(1, 4)), ShapeError, "spatial axes"),
        (lambda: nn.conv_transpose(ones(1, 1, 1), ones(1, 1, 2), padding=1), ShapeError, "no out"),
        (
            lambda: nn.conv_transpose(ones(1, 1, 2), ones(1, 1, 2), output_padding=1),
            ArgumentError,
            "output_padding",
        ),
        (lambda: nn.max_pool(ones(1, 1, 2), kernel=3), ShapeError, "does not fit"),
        (lambda: nn.avg_pool(ones(1, 1, 4), kernel=2, padding=2), ArgumentError, "all padding"),
        (lambda: nn.global_max_pool(ones(1, 1, 0)), ShapeError, "nothing to pool"),
        (lambda: nn.linear(ones(2, 3), ones(3, 2)), ShapeError, r"\(2, 3\) and \(3, 2\)"),
        (lambda: nn.softmax(ones(2), axis=1), IndexingError, "axis 1"),
        (lambda: nn.cross_entropy(ones(2, 3), ones(3)), ShapeError, r"labels of shape \(2,\)"),
        (lambda: nn.embedding(ones(2) > 0, ones(2, 2)), DTypeError, "whole numbers"),
        (lambda: nn.layer_norm(ones(2, 3), ones(2)), ShapeError, r"gamma of shape \(3,\)"),
        (lambda: nn.rms_norm(ones(2), eps=-1), ArgumentError, "eps"),
        (lambda: nn.group_norm(ones(2, 3), groups=2), ShapeError, "3 channels"),
        (lambda: nn.gelu(ones(2), approximate="fast"), ArgumentError, "'none' or 'tanh'"),
        (lambda: nn.dropout(ones(2), opreg.random.key(0), p=1.5), ArgumentError, "from 0 to 1"),
        (lambda: nn.dropout(ones(2), ones(2)), DTypeError, "a key is uint32"),
        (lambda: attend(ones(2, 4).astype("int32")), DTypeError, "mask"),
        (lambda: attend(ones(5, 2, 4)), ShapeError, "mask"),
    ],
)
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
