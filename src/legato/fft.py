"""Discrete Fourier transforms, with the meanings of `numpy.fft`."""

from legato.ops.fft import fft, ifft, irfft, rfft

__all__ = ["fft", "ifft", "irfft", "rfft"]
