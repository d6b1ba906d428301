"""Discrete Fourier transforms, with the meanings of `numpy.fft`."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.signal.fft import fft, ifft, irfft, rfft
from legato.ops.signal.fftn import (
    fft2,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft2,
    ifftn,
    ifftshift,
    ihfft,
    irfft2,
    irfftn,
    rfft2,
    rfftfreq,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_replay_ops(globals())
