"""Spectra, log-mel features and resampling. Time is the last axis, and any others are a batch."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.signal.fftconvolve import fftconvolve
from legato.ops.signal.filterbanks import mel_filters
from legato.ops.signal.istft import istft
from legato.ops.signal.mel_loss import mel_loss
from legato.ops.signal.resampling import resample
from legato.ops.signal.stft import log_mel, stft, whisper_log_mel
from legato.ops.signal.welch import welch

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

_replay_ops(globals())
