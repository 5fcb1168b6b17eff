"""cuFFT, as CuPy offers it."""

import numpy

from cupy._arrays import stored, values_of

__all__ = ["fft", "ifft"]


def fft(a, norm=None):
    return stored(numpy.fft.fft(values_of(a), norm=norm))


def ifft(a, norm=None):
    return stored(numpy.fft.ifft(values_of(a), norm=norm))
