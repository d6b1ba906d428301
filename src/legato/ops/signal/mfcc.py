"""Mel-frequency cepstral coefficients."""

from __future__ import annotations

import math

import numpy as np

from legato._util.errors import ArgumentError
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_float, as_int
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.signal.filterbanks import mel_filters
from legato.ops.signal.stft import as_waveform, log_mel

# torchaudio's floor under decibels, and what it adds before a natural logarithm.
_FLOOR = 1e-10
_OFFSET = 1e-6


def mfcc(
    x: ArrayLike,
    sample_rate: float = 16000,
    n_mfcc: int = 40,
    *,
    n_fft: int = 400,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | str = "hann",
    center: bool = True,
    pad_mode: str = "reflect",
    n_mels: int = 128,
    f_min: float = 0.0,
    f_max: float | None = None,
    mel_scale: str = "htk",
    mel_norm: str | None = None,
    log_mels: bool = False,
    top_db: float | None = 80.0,
) -> Array:
    """The first `n_mfcc` of the orthonormal DCT of a mel spectrogram in dB, [..., n_mfcc, frames].

    The defaults are those of torchaudio's `MFCC`, so the hop is half a window. Levels are raised to
    `top_db` below the peak of their own clip, where torchaudio's may take another clip's.
    `log_mels` takes `log(energy + 1e-6)` in place of decibels. Other options are as in `log_mel`
    and `mel_filters`.
    """
    wave = as_waveform("mfcc", x)
    n_fft, n_mels = as_int("mfcc", "n_fft", n_fft, 1), as_int("mfcc", "n_mels", n_mels, 1)
    count = as_int("mfcc", "n_mfcc", n_mfcc, 1)
    if count > n_mels:
        raise ArgumentError(f"mfcc: n_mfcc {count} is more than n_mels {n_mels}")
    span = math.inf if top_db is None else as_float("mfcc", "top_db", top_db)
    if not span >= 0:
        raise ArgumentError(f"mfcc: top_db must be at least 0, not {top_db}")
    length = n_fft if win_length is None else as_int("mfcc", "win_length", win_length, 1)
    energies = log_mel(
        wave,
        mel_filters(
            sample_rate, n_fft, n_mels, f_min=f_min, f_max=f_max, scale=mel_scale, norm=mel_norm
        ),
        n_fft,
        length // 2 if hop_length is None else hop_length,
        win_length=length,
        window=window,
        center=center,
        pad_mode=pad_mode,
        floor=0 if log_mels else _FLOOR,
        log=None,
    )
    return cepstrum_p(energies, count=count, decibels=not log_mels, span=span)


@composite(
    samples=[
        Sample(
            lambda x: [
                mfcc(x, 8000, 3, n_fft=16, n_mels=4, log_mels=log, top_db=9)
                for log in (False, True)
            ],
            Given((FREE, 40)),
        )
    ],
    fixed_sizes=lambda energies, **params: [energies.shape[-2]],
    batch=rules.leading(),
)
def cepstrum_p(energies: Array, *, count: int, decibels: bool, span: float) -> Array:
    """Of [..., mels, frames]. Only decibels are kept within `span` of their peak."""
    if decibels:
        levels = 10 * transcendental.log10(energies)
        if span < math.inf:
            lowest = reductions.max(levels, (-2, -1), keepdims=True) - span
            levels = logic.where(levels >= lowest, levels, lowest)
    else:
        levels = transcendental.log(energies + _OFFSET)
    mels, k = int(energies.shape[-2]), np.arange(count)[:, None]
    basis = np.cos(np.pi * k * (np.arange(mels) + 0.5) / mels) * np.sqrt((1 + (k > 0)) / mels)
    return asarray(basis, levels.dtype) @ levels
