"""Changing the sample rate, by interpolation with a windowed sinc.

With the ratio in lowest terms, a period of `old` samples gives `new`, and every period has the same
weights. Their matrix is a narrow band, so it is kept as dense blocks along that band.
"""

from __future__ import annotations

import math

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dtypes import HostArray
from legato.ops.core import rules
from legato.ops.core.apply import composite, unchanged
from legato.ops.core.arguments import as_int
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.indexing.gather import take
from legato.ops.shape import views
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import windows
from legato.ops.signal.stft import as_waveform

# The sinc's zero crossings on each side, and its cutoff as a share of the lower Nyquist frequency.
_CROSSINGS = 6
_ROLLOFF = 0.99
# The most outputs in a block. More multiply more zeros, and fewer read each sample more often.
_BLOCK = 64


def resample(x: ArrayLike, orig_rate: int, new_rate: int) -> Array:
    """`x` at another sample rate, as torchaudio's `resample` gives it by default.

    The result has `ceil(samples * new_rate / orig_rate)` samples. The rates are integers, and are
    not traced. Memory grows with their sum, not their product.
    """
    wave = as_waveform("resample", x)
    old = as_int("resample", "orig_rate", orig_rate, 1)
    new = as_int("resample", "new_rate", new_rate, 1)
    if old == new:
        return unchanged(widen(wave))
    common = math.gcd(old, new)
    return resample_p(wave, old=old // common, new=new // common)


def _band(old: int, new: int) -> tuple[HostArray, HostArray]:
    """The samples that each block reads, [blocks, span], and its weights, [blocks, span, outputs].

    Samples count from the start of the period. The last block may run past its end.
    """
    cutoff = _ROLLOFF * min(old, new) / old
    reach = math.ceil(_CROSSINGS / cutoff)
    blocks = -(-new // _BLOCK)
    outputs = np.arange(blocks * -(-new // blocks)).reshape(blocks, -1)
    first, last = outputs[:, 0] * old // new, outputs[:, -1] * old // new
    sources = first[:, None] + np.arange(-reach, (last - first).max() + reach + 1)
    phase = (sources[:, :, None] * new - outputs[:, None, :] * old) * (cutoff / new)
    taper = np.where(abs(phase) < _CROSSINGS, np.cos(np.pi / 2 * phase / _CROSSINGS) ** 2, 0)
    return sources, cutoff * np.sinc(phase) * taper


@composite(
    samples=[
        Sample(lambda x: resample(x, 3, 2), Given((2, FREE))),
        Sample(lambda x: resample(x, 20, 67), Given((FREE, 30), dtypes.float64)),
    ],
    batch=rules.leading(),
)
def resample_p(x: Array, *, old: int, new: int) -> Array:
    sources, weights = _band(old, new)
    blocks, span, outputs = weights.shape
    before, after = -int(sources.min()), int(sources.max()) + 1
    periods = windows(pad_axis(widen(x), -1, before, after), -1, before + after, old)
    *batch, count, _ = periods.shape
    rows = dim.product(periods.shape[:-1])
    if blocks > 1:
        periods = take(periods, asarray((sources + before).ravel()), axis=-1)
    pieces = views.moveaxis(periods.reshape(rows, blocks, span), 1, 0)
    results = views.moveaxis(pieces @ asarray(weights, pieces.dtype), 0, 1)
    wave = results.reshape(rows, blocks * outputs)[:, :new].reshape(*batch, count * new)
    return views.narrow(wave, len(batch), 0, dim.ceildiv(x.shape[-1] * new, old))
