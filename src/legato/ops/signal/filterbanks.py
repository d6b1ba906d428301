"""Mel filters, computed on the host in double precision."""

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir.dtypes import HostArray
from legato.ops.core.arguments import as_choice, as_int

# Slaney's scale is linear up to 1 kHz, which is mel 15, and then takes 27 mels for a factor of 6.4.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_STEP = np.log(6.4) / 27


def _to_mel(hz: float, scale: str) -> float:
    if scale == "htk":
        return float(2595 * np.log10(1 + hz / 700))
    if hz < _KNEE_HZ:
        return hz * _KNEE_MEL / _KNEE_HZ
    return float(_KNEE_MEL + np.log(hz / _KNEE_HZ) / _LOG_STEP)


def _to_hz(mel: HostArray, scale: str) -> HostArray:
    if scale == "htk":
        return 700 * (10 ** (mel / 2595) - 1)
    above = _KNEE_HZ * np.exp((mel - _KNEE_MEL) * _LOG_STEP)
    return np.where(mel < _KNEE_MEL, mel * _KNEE_HZ / _KNEE_MEL, above)


def mel_filters(
    sample_rate: float,
    n_fft: int,
    n_mels: int,
    *,
    f_min: float = 0.0,
    f_max: float | None = None,
    scale: str = "slaney",
    norm: str | None = "slaney",
) -> HostArray:
    """Triangular filters, as a float32 NumPy array [n_mels, n_fft // 2 + 1]. They are librosa's.

    `scale` is "slaney" or "htk". With `norm="slaney"` each has unit area, with None a peak of 1.
    A filter that falls between two bins is all zeros.
    """
    n_fft, n_mels = (
        as_int("mel_filters", "n_fft", n_fft, 1),
        as_int("mel_filters", "n_mels", n_mels, 1),
    )
    as_choice("mel_filters", "scale", scale, ("slaney", "htk"))
    as_choice("mel_filters", "norm", norm, ("slaney", None))
    top = sample_rate / 2 if f_max is None else f_max
    if not (sample_rate > 0 and 0 <= f_min < top):
        raise ArgumentError(f"mel_filters: {f_min} to {top} Hz at {sample_rate} Hz is not a band")
    edges = _to_hz(np.linspace(_to_mel(f_min, scale), _to_mel(top, scale), n_mels + 2), scale)
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hz = np.arange(n_fft // 2 + 1) * sample_rate / n_fft
    filters = np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre)).clip(min=0)
    return np.asarray(filters * 2 / (high - low) if norm else filters, np.float32)
