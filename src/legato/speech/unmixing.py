"""Undoing the panning of two voices, which a model cannot follow when they talk at once.

Speech is sparse, so most bins of a spectrogram hold one voice, and the ratio of the two channels
there is that voice's panning, as in DUET. Two microphones in a room give no such sharp ratios.
"""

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


def unmixed(left: Floats, right: Floats) -> Floats | None:
    """Two voices as [2, frames, samples], the one further left first, if that is what is there."""
    angles, weights = _directions(left, right)
    first = _peak(angles, weights, np.ones(len(angles), bool))
    if first is None:
        return None
    second = _peak(angles, weights, np.abs(_between(angles, first)) >= _MIN_ANGLE)
    if second is None or all(abs(_between(2 * x, 0)) < _WIDTH for x in (first, second)):
        return None
    radians = sorted(np.radians([first, second]), key=lambda x: abs(np.sin(x)))
    inverse = np.linalg.inv([np.cos(radians), np.sin(radians)]).astype(np.float32)
    return np.stack([a * left + b * right for a, b in inverse])


def _directions(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """Of each bin up to 4 kHz, with its magnitude, or none if the channels differ in phase."""
    step, window = len(left) // _FRAMES + 1, np.hanning(2 * FRAME_SAMPLES).astype(np.float32)
    pairs = (np.concatenate([x[:-1:step], x[1::step]], axis=1) for x in (left, right))
    a, b = (np.fft.rfft(x * window)[:, 3 : FRAME_SAMPLES // 2].ravel() for x in pairs)
    aa, bb, ab = np.abs(a) ** 2, np.abs(b) ** 2, a * b.conj()
    angles = np.degrees(np.arctan2(2 * ab.real, aa - bb)) / 2 % 180
    is_panned = np.abs(ab.imag) < np.radians(2 * _WIDTH) * (aa + bb)
    magnitudes = np.sqrt(aa + bb)
    return angles[is_panned], magnitudes[is_panned] / (magnitudes.sum() + np.float32(1e-30))


def _peak(angles: Floats, weights: Floats, allowed: np.ndarray) -> float | None:
    bins = round(180 / _WIDTH)
    counts = np.histogram(angles[allowed], bins, (0, 180), weights=weights[allowed])[0]
    centre = int(np.argmax(counts + np.roll(counts, 1))) * _WIDTH
    offsets = _between(angles, centre)
    near, *sides = (np.abs(offsets - n * _WIDTH) <= _WIDTH for n in (0, -3, 3))
    if weights[near].sum() < max(_MIN_SHARE, *(_SHARPNESS * weights[x].sum() for x in sides)):
        return None
    return centre + float(np.median(offsets[near]))


def _between(angles: Floats | float, other: float) -> Floats:
    difference: Floats = (np.asarray(angles) - other + 90) % 180 - 90
    return difference
