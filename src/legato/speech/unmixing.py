"""Undoing the panning of two voices, which a model cannot follow when they talk at once.

Speech is sparse, so most bins of a spectrogram hold one voice, and the ratio of the two channels
there is that voice's panning, as in DUET. Two microphones in a room give no such sharp ratios.
"""

import functools
import itertools

import numpy as np

from legato.speech.frames import FRAME_SAMPLES, Floats

# Directions are in degrees, from 0 for the left channel to 90 for the right, and on to 180 for
# a voice whose phase is inverted in one. A voice has this share of all magnitude within so many.
_MIN_SHARE, _WIDTH = 0.005, 0.5
# How many times as much that is as three widths away, on either side.
_SHARPNESS = 2
# Closer voices are not parted, as it would raise the noise by over 20 dB.
_MIN_ANGLE = 6
# The most frames that are looked at.
_FRAMES = 2000
# Voices within this many of those talk at once.
_TOGETHER = 8
_MAX_VOICES = 4


def unmixed(left: Floats, right: Floats) -> Floats | None:
    """Two voices as [2, frames, samples], the one further left first, if that is what is there."""
    angles, weights, frames = _directions(left, right)
    peaks, is_open = list[float](), np.ones(len(angles), bool)
    while len(peaks) < _MAX_VOICES and (peak := _peak(angles, weights, is_open)) is not None:
        peaks.append(peak)
        is_open &= np.abs(_between(angles, peak)) >= _MIN_ANGLE
    if len(peaks) < 2:
        return None

    @functools.cache
    def activity(peak: float) -> np.ndarray:
        is_near = np.abs(_between(angles, peak)) <= _WIDTH
        return np.bincount(frames // _TOGETHER, weights * is_near)

    # Two channels can part only two voices, so they are those that most talk at once.
    pairs = itertools.combinations(peaks, 2)
    first, second = max(pairs, key=lambda pair: np.minimum(*map(activity, pair)).sum())
    if all(abs(_between(2 * x, 0)) < _WIDTH for x in (first, second)):
        return None
    radians = sorted(np.radians([first, second]), key=lambda x: abs(np.sin(x)))
    inverse = np.linalg.inv([np.cos(radians), np.sin(radians)]).astype(np.float32)
    return np.stack([a * left + b * right for a, b in inverse])


def _directions(left: Floats, right: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """Of each bin up to 4 kHz in which the channels are in phase, with its magnitude and frame."""
    step, window = len(left) // _FRAMES + 1, np.hanning(2 * FRAME_SAMPLES).astype(np.float32)
    pairs = (np.concatenate([x[:-1:step], x[1::step]], axis=1) for x in (left, right))
    a, b = (np.fft.rfft(x * window)[:, 3 : FRAME_SAMPLES // 2].ravel() for x in pairs)
    aa, bb, ab = np.abs(a) ** 2, np.abs(b) ** 2, a * b.conj()
    angles = np.degrees(np.arctan2(2 * ab.real, aa - bb)) / 2 % 180
    is_panned = np.abs(ab.imag) < np.radians(2 * _WIDTH) * (aa + bb)
    magnitudes = np.sqrt(aa + bb)
    weights = magnitudes[is_panned] / (magnitudes.sum() + np.float32(1e-30))
    return angles[is_panned], weights, np.flatnonzero(is_panned) // (FRAME_SAMPLES // 2 - 3)


def _peak(angles: Floats, weights: Floats, allowed: np.ndarray) -> float | None:
    bins = round(180 / _WIDTH)
    counts = np.histogram(angles[allowed], bins, (0, 180), weights=weights[allowed])[0]
    centre = int(np.argmax(counts + np.roll(counts, 1))) * _WIDTH
    offsets = _between(angles, centre)
    near, *sides = (np.abs(offsets - n * _WIDTH) <= _WIDTH for n in (0, -3, 3))
    near &= allowed
    if weights[near].sum() < max(_MIN_SHARE, *(_SHARPNESS * weights[x].sum() for x in sides)):
        return None
    return centre + float(np.median(offsets[near]))


def _between(angles: Floats | float, other: float) -> Floats:
    difference: Floats = (np.asarray(angles) - other + 90) % 180 - 90
    return difference
