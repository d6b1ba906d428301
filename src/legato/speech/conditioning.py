"""Making quiet or noisy speech easier for a model. Any other reaches it unchanged."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from legato.speech.chunks import Chunk
from legato.speech.frames import FRAME_SAMPLES, Floats, Spliced, as_floats, frames_in

# A chunk whose loudest frame is under the first RMS is raised to the second.
_QUIET, _USUAL_LEVEL = 0.02, 0.2
# One is noisy if its background has more than this share of its mean power: 15 dB under it.
_NOISY = 0.03
# A shorter one has too little background to measure.
_SHORTEST = frames_in(5)
# The tenth percentile of a bin's smoothed power, times this, is about the mean of steady noise.
_PERCENTILE_TO_MEAN = 1.8
# No bin loses over 7 dB: models are trained on noise, and not on the holes of its removal.
_MIN_POWER_GAIN = 0.2
_WINDOW = np.sin(np.pi * (np.arange(2 * FRAME_SAMPLES) + 0.5) / (2 * FRAME_SAMPLES)).astype(
    np.float32
)


def amplifier(chunk: Chunk) -> Callable[[Spliced], Spliced] | None:
    """What to do to its samples if they are quiet."""
    gain = _gain(chunk)
    return functools.partial(_conditioned, gain, False) if gain > 1 else None


def conditioner(chunk: Chunk) -> Callable[[Spliced], Spliced] | None:
    """What to do to its samples if they are quiet or noisy."""
    powers, gain = np.sort(chunk.powers), _gain(chunk)
    is_noisy = len(powers) >= _SHORTEST and powers[len(powers) // 20] > _NOISY * powers.mean()
    return functools.partial(_conditioned, gain, is_noisy) if gain > 1 or is_noisy else None


def _gain(chunk: Chunk) -> float:
    peak = float(np.sqrt(chunk.powers.max()))
    return _USUAL_LEVEL / peak if 0 < peak < _QUIET else 1


def _conditioned(gain: float, is_noisy: bool, spliced: Spliced) -> Spliced:
    samples = as_floats(spliced.dense())
    samples = (samples - samples.mean()) * np.float32(gain)
    return Spliced((_denoised(samples) if is_noisy else samples,))


def _denoised(samples: Floats) -> Floats:
    """Power spectral subtraction of the steady part of [frames, samples]."""
    padded = np.pad(samples, [(1, 1), (0, 0)])
    spectra = np.fft.rfft(np.concatenate([padded[:-1], padded[1:]], axis=1) * _WINDOW)
    power = np.pad(np.square(spectra.real) + np.square(spectra.imag), 1, "edge")
    power = power[:-2] + power[1:-1] + power[2:]
    power = power[:, :-2] + power[:, 1:-1] + power[:, 2:]
    noise = _PERCENTILE_TO_MEAN * np.quantile(power[::3], 0.1, axis=0).astype(np.float32)
    spectra *= np.sqrt(np.maximum(1 - noise / (power + np.float32(1e-30)), _MIN_POWER_GAIN))
    halves = np.fft.irfft(spectra) * _WINDOW
    cleaned: Floats = halves[:-1, FRAME_SAMPLES:] + halves[1:, :FRAME_SAMPLES]
    return cleaned
