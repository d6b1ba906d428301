"""Spectra and log-mel features. Time is the last axis, and any others are a batch."""

from legato.ops.fftconvolve import fftconvolve
from legato.ops.filterbanks import mel_filters
from legato.ops.spectral import log_mel, stft, whisper_log_mel

__all__ = ["fftconvolve", "log_mel", "mel_filters", "stft", "whisper_log_mel"]
