"""Samples as an audio file, encoded by libsndfile."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato._util.files import as_path, replacing, reporting
from legato.audio.blocks import Samples, package
from legato.ir import dtypes
from legato.ops.core.arguments import as_choice, as_int
from legato.ops.core.array import ArrayLike
from legato.ops.core.conversion import readable, to_host

_NAME = "audio.save"
# The Vorbis encoder puts what it is given on the stack.
_WRITE_FRAMES = 1 << 14
# An array with more channels than this, and than frames, is taken to be transposed.
_USUAL_CHANNELS = 8
# WAV and AIFF state their sizes in 32 bits, and have a header too.
_MAX_DATA_BYTES = (1 << 32) - (1 << 16)
_BITS = {"PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 64}
_FLOATS = ("FLOAT", "DOUBLE")
_INTEGERS = (dtypes.uint8, dtypes.int8, dtypes.int16, dtypes.int32)


@dataclass(frozen=True)
class _Format:
    """Its limits are checked here, since some encoders crash beyond them."""

    #: This and the subtypes are libsndfile's names. The first subtype is the default for floats.
    name: str
    subtypes: Sequence[str] = ("FLOAT", "PCM_16", "PCM_24", "PCM_32", "DOUBLE")
    channels: int = 1024
    rates: Sequence[int] = range(1, 1 << 30)
    #: Whether a file with no samples can be read.
    may_be_empty: bool = True


_AIFF = _Format("AIFF", ("PCM_24", "PCM_16", "PCM_32", "FLOAT", "DOUBLE"))
# Ogg has its own order for more than two channels, so they would come back in another.
_VORBIS = _Format("OGG", ("VORBIS",), 2, range(1000, 200_001))
_MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_FORMATS = {
    ".wav": _Format("WAV"),
    ".flac": _Format("FLAC", ("PCM_24", "PCM_16"), 8, range(1, 655_351), False),
    ".aiff": _AIFF,
    ".aif": _AIFF,
    ".caf": _Format("CAF"),
    ".ogg": _VORBIS,
    ".oga": _VORBIS,
    ".opus": _Format("OGG", ("OPUS",), 2, (8000, 12000, 16000, 24000, 48000), False),
    ".mp3": _Format("MP3", ("MPEG_LAYER_III",), 2, _MP3_RATES, False),
}
# FLAC's frames state a higher rate in tens of hertz.
_MAX_EXACT_FLAC_RATE = 65535


def save(
    path: str | os.PathLike[str], samples: ArrayLike, rate: int, *, subtype: str | None = None
) -> None:
    """Write `samples`, [time] or [channels, time], in the format that the path's ending names.

    The endings are .wav, .flac, .aiff and .caf, and the lossy .ogg (Vorbis), .opus and .mp3, which
    take one or two channels. A rate that the format lacks is an error: nothing is resampled. The
    file is replaced whole, so a failure leaves the old one.

    Full scale is 1 for floats, and the whole range for int16, int32, int8 and uint8. Floats are
    stored as float32 in WAV and CAF, and in 24 bits in FLAC and AIFF. Integers keep their bits, up
    to FLAC's 24. `subtype` chooses otherwise: "PCM_16", "PCM_24", "PCM_32", "FLOAT" or "DOUBLE".

    Only the last two hold values beyond 1. Others clip them, with a `RuntimeWarning`. NaN and
    infinity are errors.
    """
    target = as_path(_NAME, path)
    ending = as_choice(_NAME, "the ending", target.suffix.lower(), list(_FORMATS))
    format, rate = _FORMATS[ending], as_int(_NAME, "rate", rate, 1)
    frames = _as_frames(samples)
    _require_fit(ending, frames, rate)
    subtype = _default_subtype(format, frames) if subtype is None else subtype
    as_choice(_NAME, f"the subtype of {ending}", subtype, format.subtypes)
    container = format.name
    if container in ("WAV", "AIFF") and frames.size * _BITS[subtype] // 8 > _MAX_DATA_BYTES:
        if container == "AIFF":
            raise ArgumentError(f"{_NAME}: {ending} holds at most 4 GiB; use .wav or .flac")
        container = "RF64"
    if (peak := _peak(frames, subtype)) > 1 and subtype not in _FLOATS:
        message = f"{target}: samples reach {peak:.7g}, and are clipped to 1; scale them down"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    soundfile = package("soundfile")
    # libsndfile ignores a failure to write a file's end, so it writes to memory and not to a disk.
    with (
        reporting(f"cannot write {target}"),
        replacing(target) as draft,
        open(os.memfd_create("legato-audio"), "r+b") as encoded,
    ):
        layout = rate, frames.shape[1], subtype, None, container
        try:
            with soundfile.SoundFile(os.dup(encoded.fileno()), "w", *layout) as sound:
                for start in range(0, len(frames), _WRITE_FRAMES):
                    sound.write(_stored(frames[start : start + _WRITE_FRAMES], subtype))
        except soundfile.LibsndfileError as error:
            raise OSError(error.error_string) from None
        encoded.seek(0)
        with draft.open("wb") as file:
            shutil.copyfileobj(encoded, file)


def _as_frames(samples: Any) -> Samples:
    """[frames, channels]"""
    host = to_host(readable(samples))
    if dtypes.kind(host.dtype) != "float" and host.dtype not in _INTEGERS:
        raise DTypeError(
            f"{_NAME} takes real floats, or int16, int32, int8 or uint8, not {host.dtype}"
        )
    if host.ndim not in (1, 2) or (host.ndim == 2 and not len(host)):
        raise ShapeError(f"{_NAME} takes [time] or [channels, time], not {list(host.shape)}")
    frames = np.atleast_2d(host).T
    if len(frames) and frames.shape[1] > max(len(frames), _USUAL_CHANNELS):
        raise ShapeError(f"{_NAME} takes [channels, time], not {list(host.shape)}; transpose it")
    return frames if host.dtype in _INTEGERS else np.asarray(frames, dtypes.widened(host.dtype))


def _require_fit(ending: str, frames: Samples, rate: int) -> None:
    format, (count, channels) = _FORMATS[ending], frames.shape
    rates = format.rates
    if format.name == "FLAC" and rate > _MAX_EXACT_FLAC_RATE and rate % 10:
        problem = f"rates above {_MAX_EXACT_FLAC_RATE} only in tens, not {rate}"
    elif rate not in rates:
        listed = f"{rates[0]} to {rates[-1]}" if isinstance(rates, range) else list(rates)
        problem = f"rates of {listed}, not {rate}; use lg.signal.resample"
    elif channels > format.channels:
        problem = f"at most {format.channels} channels, not {channels}"
    elif not (count or format.may_be_empty):
        problem = "at least one sample, and there are none"
    else:
        return
    raise ArgumentError(f"{_NAME}: {ending} holds {problem}")


def _default_subtype(format: _Format, frames: Samples) -> str:
    exact = "PCM_32" if frames.dtype == dtypes.int32 else "PCM_16"
    return exact if frames.dtype in _INTEGERS and exact in format.subtypes else format.subtypes[0]


def _peak(frames: Samples, subtype: str) -> float:
    """The largest magnitude of floats, which must be finite as they will be stored."""
    if frames.dtype in _INTEGERS:
        return 0.0
    peak = float(np.maximum(frames.max(initial=0), -frames.min(initial=0)))
    if not peak <= float(np.finfo(np.float32 if subtype == "FLOAT" else np.float64).max):
        raise ArgumentError(f"{_NAME}: some samples are NaN, infinite or too large to store")
    return peak


def _stored(frames: Samples, subtype: str) -> Samples:
    values = np.ascontiguousarray(frames, np.float64)
    if frames.dtype in _INTEGERS:
        values = values / 2 ** (8 * frames.itemsize - 1) - (frames.dtype == dtypes.uint8)
    if subtype in _FLOATS:
        return values
    values = values.clip(-1, 1)
    if subtype not in _BITS:
        return values
    # libsndfile would round some formats down. It takes integers at the top of 32 bits.
    scale = 2 ** (_BITS[subtype] - 1)
    rounded: Samples = np.minimum(np.rint(values * scale), scale - 1).astype(np.int32)
    return rounded << (32 - _BITS[subtype])
