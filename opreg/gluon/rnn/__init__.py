"""Recurrent layers, which take whole sequences, and cells, which take one step."""

from opreg.gluon.rnn._cells import GRUCell, HybridRecurrentCell, LSTMCell, RecurrentCell, RNNCell
from opreg.gluon.rnn._layers import GRU, LSTM, RNN
from opreg.gluon.rnn._wrappers import (
    BidirectionalCell,
    DropoutCell,
    HybridSequentialRNNCell,
    ModifierCell,
    ResidualCell,
    SequentialRNNCell,
    ZoneoutCell,
)

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BidirectionalCell",
    "DropoutCell",
    "GRUCell",
    "HybridRecurrentCell",
    "HybridSequentialRNNCell",
    "LSTMCell",
    "ModifierCell",
    "RNNCell",
    "RecurrentCell",
    "ResidualCell",
    "SequentialRNNCell",
    "ZoneoutCell",
]
