"""Spectra, features, filters and resampling. Time is the last axis, and any others are a batch."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.signal.dct import dct, idct
from legato.ops.signal.fftconvolve import fftconvolve
from legato.ops.signal.filterbanks import mel_filters
from legato.ops.signal.istft import istft
from legato.ops.signal.kaldi import kaldi_fbank
from legato.ops.signal.lfilter import lfilter, sosfilt
from legato.ops.signal.mel_loss import mel_loss
from legato.ops.signal.mfcc import mfcc
from legato.ops.signal.resampling import resample
from legato.ops.signal.stft import log_mel, stft, whisper_log_mel
from legato.ops.signal.welch import welch
from legato.ops.signal.window_functions import get_window

__all__ = [
    "dct",
    "fftconvolve",
    "get_window",
    "idct",
    "istft",
    "kaldi_fbank",
    "lfilter",
    "log_mel",
    "mel_filters",
    "mel_loss",
    "mfcc",
    "resample",
    "sosfilt",
    "stft",
    "welch",
    "whisper_log_mel",
]

_replay_ops(globals())
