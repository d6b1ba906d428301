"""Spectra, log-mel features and resampling. Time is the last axis, and any others are a batch."""

from legato.ops.fftconvolve import fftconvolve
from legato.ops.filterbanks import mel_filters
from legato.ops.istft import istft
from legato.ops.mel_loss import mel_loss
from legato.ops.resampling import resample
from legato.ops.spectral import log_mel, stft, whisper_log_mel
from legato.ops.welch import welch

__all__ = [
    "fftconvolve",
    "istft",
    "log_mel",
    "mel_filters",
    "mel_loss",
    "resample",
    "stft",
    "welch",
    "whisper_log_mel",
]
