"""Threefry-2x32, in place on blocks that fit the cache. Every sampler is built on these bits."""

import math
from typing import Any

import numpy

from opreg_cpu_numpy.table import Array, kernel

_BLOCK = 1 << 15  # Counters at a time. It divides 2**32, so a block has one high word.
_FEW = 8  # For this many counters, Python's integers beat NumPy's cost per call.
_WORD = 0xFFFFFFFF
_DISTANCES = (13, 15, 26, 6, 17, 29, 16, 24)


def _injections(key: Array) -> list[tuple[int, int]]:
    """Return what is added to the two words at the start, and after every fourth round."""
    words = key.tolist()
    words.append(words[0] ^ words[1] ^ 0x1BD11BDA)
    return [(words[i % 3], (words[(i + 1) % 3] + i) & _WORD) for i in range(6)]


def _encrypt(injections: list[tuple[int, int]], first: Array, second: Array) -> None:
    spare = numpy.empty_like(first)
    for turn in range(21):
        if turn % 4 == 0:
            first += injections[turn // 4][0]
            second += injections[turn // 4][1]
        if turn < 20:
            first += second
            numpy.left_shift(second, _DISTANCES[turn % 8], out=spare)
            second >>= 32 - _DISTANCES[turn % 8]
            second |= spare
            second ^= first


def _encrypted(injections: list[tuple[int, int]], counter: int) -> tuple[int, int]:
    first, second = counter + injections[0][0], injections[0][1]
    for turn in range(20):
        distance = _DISTANCES[turn % 8]
        first = (first + second) & _WORD
        second = ((second << distance | second >> (32 - distance)) ^ first) & _WORD
        if turn % 4 == 3:
            to_first, to_second = injections[turn // 4 + 1]
            first, second = (first + to_first) & _WORD, (second + to_second) & _WORD
    return first, second


@kernel("threefry")
def _threefry(key: Array, counters: Array) -> Array:
    words = counters.T.copy()
    _encrypt(_injections(key), *words)
    return words.T


@kernel("random_bits")
def _random_bits(key: Array, *, shape: tuple[int, ...]) -> Any:
    size, injections = math.prod(shape), _injections(key)
    result = numpy.empty(((size + 1) // 2, 2), numpy.uint32)
    if len(result) <= _FEW:
        for counter in range(len(result)):
            result[counter] = _encrypted(injections, counter)
    else:
        for start in range(0, len(result), _BLOCK):
            block = result[start : start + _BLOCK]
            first = numpy.arange(len(block), dtype=numpy.uint32) + (start & _WORD)
            second = numpy.full_like(first, start >> 32)
            _encrypt(injections, first, second)
            block[:, 0], block[:, 1] = first, second
    return result.reshape(-1)[:size].reshape(shape)
