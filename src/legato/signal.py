"""Spectra and log-mel features. Time is the last axis, and any others are a batch."""

from legato.ops.filterbanks import mel_filters
from legato.ops.mel_loss import mel_loss
from legato.ops.spectral import log_mel, stft, whisper_log_mel

__all__ = ["log_mel", "mel_filters", "mel_loss", "stft", "whisper_log_mel"]
