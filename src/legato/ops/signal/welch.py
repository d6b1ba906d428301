"""Power spectral density by Welch's method."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ir.builder import require_at_least
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_int
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import arithmetic
from legato.ops.reduce import reductions
from legato.ops.shape.sliding_window import windows
from legato.ops.signal import fft
from legato.ops.signal.stft import as_waveform
from legato.ops.signal.window_functions import get_window


def welch(
    x: ArrayLike, fs: float = 1.0, *, nperseg: int = 256, noverlap: int | None = None
) -> tuple[Array, Array]:
    """The frequencies [bins] and the one-sided power density [..., bins], as SciPy's `welch`.

    Segments of `nperseg` samples, which overlap by half unless `noverlap` says otherwise, each lose
    their mean and take a Hann window. `x` is real and must hold at least one. `fs` is not traced.
    """
    wave = as_waveform("welch", x)
    size = as_int("welch", "nperseg", nperseg, 1)
    shared = size // 2 if noverlap is None else as_int("welch", "noverlap", noverlap, 0)
    if shared >= size:
        raise ArgumentError(f"welch: noverlap {shared} must be less than nperseg {size}")
    if not (isinstance(fs, Real) and 0 < fs < math.inf):
        raise ArgumentError(f"welch: fs must be a positive number that is not traced, not {fs!r}")
    power = welch_p(wave, rate=float(fs), size=size, step=size - shared)
    return asarray(np.fft.rfftfreq(size, 1 / float(fs)), power.dtype, power.device), power


@composite(
    samples=[
        Sample(lambda x: welch(x, 8.0, nperseg=16)[1], Given((FREE, 50))),
        Sample(lambda x: welch(x, nperseg=5, noverlap=1)[1], Given((FREE,), dtypes.float64)),
    ],
    batch=rules.leading(),
)
def welch_p(x: Array, *, rate: float, size: int, step: int) -> Array:
    samples = x.shape[-1]
    require_at_least(samples, size, f"welch needs at least nperseg = {size} samples, not {samples}")
    window = get_window("hann", size)
    weights = np.full(size // 2 + 1, 1 / (rate * np.sum(window**2)))
    # Each of these bins also stands for its negative frequency.
    weights[1 : (size + 1) // 2] *= 2

    segments = windows(widen(x), -1, size, step)
    centred = segments - reductions.mean(segments, -1, keepdims=True)
    spectra = fft.rfft(centred * asarray(window, centred.dtype))
    energy = arithmetic.squared_magnitude(spectra)
    return reductions.mean(energy, -2) * asarray(weights, energy.dtype)
