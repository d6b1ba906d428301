"""Which channels to hear: once those that carry the same speech, and apart those that do not."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from legato.speech.frames import (
    FRAME_SAMPLES,
    SILENCE,
    Floats,
    Mask,
    Spliced,
    decibels,
    frames_in,
    power,
    smoothed,
    without_short,
)
from legato.speech.source import Section
from legato.speech.unmixing import unmixed
from legato.speech.vad import by_level, is_speech

MODES = ("auto", "mix", "each")

# A channel is a scaled copy of another if what is left over is everywhere under this share of its
# power there, or of its highest power.
_RESIDUAL, _RESIDUAL_OF_PEAK = 1e-2, 1e-7
_REACH = frames_in(0.3)
# Voices are compared by their spectrograms up to 4 kHz, which no phase or short delay changes.
_BINS = FRAME_SAMPLES // 2
# Their correlation at which two are one voice. Different voices reach it too, but only briefly.
_SAME_VOICE, _SHORTEST_MATCH = 0.45, frames_in(1)
# One that they never reach, so that crosstalk is found in a short pause too.
_SURELY_SAME = 0.8
# The longest echo, and the mean correlation of frames that makes a delay worth trying.
_MAX_ECHO, _ECHO_HINT = frames_in(1.2), 0.02
# In dB. A voice that is this much louder in one channel belongs to it, and is crosstalk in others.
_CROSSTALK = 9
# How far over its background a channel must be for its spectrogram to tell.
_AUDIBLE = 4
# What the loudest channel is given, so that a voice does not hop between equal ones.
_HEAD_START = 4
_SHORTEST_TURN = frames_in(0.3)
# A model follows a shorter overlap of two voices.
_SHORTEST_OVERLAP = frames_in(0.8)
# Channels whose samples correlate this well are averaged, which lowers their noise.
_IN_PHASE = 0.7


@dataclass(frozen=True)
class Channel:
    #: [frames, samples]
    samples: Floats
    powers: Floats
    #: As a `Section`'s.
    tail: Floats | None = None

    @property
    def spliced(self) -> Spliced:
        return Spliced((self.samples,) if self.tail is None else (self.samples, self.tail))

    @classmethod
    def of(cls, samples: Floats) -> Channel:
        return cls(samples, power(samples))

    @functools.cached_property
    def level(self) -> Floats:
        return decibels(smoothed(self.powers, _REACH // 2))

    @functools.cached_property
    def background(self) -> float:
        return float(np.quantile(self.level, 0.05))

    @functools.cached_property
    def spectrogram(self) -> Floats:
        """Compressed magnitudes, less their local mean, which steady noise and tone colour make."""
        pairs = np.concatenate([self.samples, np.roll(self.samples, -1, axis=0)], axis=1)
        window = np.hanning(2 * FRAME_SAMPLES).astype(np.float32)
        magnitudes = np.abs(np.fft.rfft(pairs * window)[:, 3:_BINS]) ** np.float32(0.7)
        return (magnitudes - smoothed(magnitudes, _REACH)).astype(np.float32)


@dataclass(frozen=True)
class Track:
    """What is to be heard of a section as one stream."""

    sound: Channel
    #: Of speech, in each frame. None leaves it to the level of the sound.
    probability: Floats | None
    #: The channel that its segments name.
    label: int | None


@dataclass(frozen=True)
class Candidates:
    """The channels of a section that speech is to be looked for in, by their numbers."""

    channels: Mapping[int, Channel]
    #: Whether they stand for all the channels as one.
    is_mixed: bool
    #: Two voices that were panned into them, to be heard in their place if they `talk_at_once`.
    voices: Candidates | None = None


def candidates(section: Section, mode: str) -> Candidates:
    """Silent channels, and with "auto" scaled copies, cost nothing further."""
    every = {n: Channel(x, section.powers[n], section.tail) for n, x in enumerate(section.samples)}
    if mode != "each" and (mode == "mix" or len(every) == 1):
        return Candidates(
            {0: Channel.of(section.samples.mean(0))} if len(every) > 1 else every, True
        )
    live = {n: x for n, x in every.items() if x.powers.max(initial=0) > SILENCE}
    if mode == "each":
        return Candidates(live, False)
    kept: dict[int, Channel] = {}
    # Of equal ones, the first.
    for number in sorted(live, key=lambda n: -round(float(decibels(live[n].powers.mean())))):
        if not any(_is_scaled_copy(live[number], other) for other in kept.values()):
            kept[number] = live[number]
    if len(kept) > 1:
        for channel in kept.values():
            _ = channel.spectrogram  # Here it is on a reading thread.
    voices, numbers = None, sorted(kept)
    if len(kept) == 2 and (parts := unmixed(*(kept[n].samples for n in numbers))) is not None:
        voices = Candidates(dict(zip(numbers, map(Channel.of, parts), strict=True)), False)
    return Candidates(kept, len(kept) == 1 < len(live), voices)


def talk_at_once(probabilities: Mapping[int, Floats]) -> bool:
    both = np.all([is_speech(x) for x in probabilities.values()], axis=0)
    return bool(without_short(both, _SHORTEST_OVERLAP).any())


def _is_scaled_copy(copy: Channel, original: Channel) -> bool:
    a, b = original.samples, copy.samples
    gain = np.vdot(a, b) / np.vdot(a, a)
    residual, own = (smoothed(x, _REACH) for x in (power(b - gain * a), copy.powers))
    return bool((residual <= np.maximum(_RESIDUAL * own, _RESIDUAL_OF_PEAK * own.max())).all())


class Router:
    """Turns each section of one recording into tracks, by the number of their stream.

    Channels are heard as one, in stream 0, until they are found to differ, and apart from then on.
    """

    def __init__(self, mode: str) -> None:
        self._mode, self._is_apart = mode, mode == "each"

    def route(
        self, found: Candidates, probabilities: Mapping[int, Floats] | None
    ) -> dict[int, Track]:
        """Without a detector's `probabilities`, levels stand for them."""
        channels = found.channels
        if found.is_mixed and not self._is_apart:
            ((number, channel),) = channels.items()
            return {0: Track(channel, probabilities[number] if probabilities else None, None)}
        probabilities = probabilities or {n: by_level(x.powers) for n, x in channels.items()}
        speech = {n: is_speech(probabilities[n]) for n in channels}
        if self._mode == "each" or len(channels) < 2:
            self._is_apart |= not found.is_mixed and any(mask.any() for mask in speech.values())
            return {
                n * self._is_apart: Track(x, probabilities[n], n if self._is_apart else None)
                for n, x in channels.items()
            }
        copies, exclusive, is_shared = _compare(channels, speech)
        owners = [n for n in channels if without_short(exclusive[n], _SHORTEST_TURN).any()]
        self._is_apart |= len(owners) > 1 or (bool(owners) and not is_shared)
        if self._is_apart:
            return {n: _muted(x, probabilities[n], copies[n], n) for n, x in channels.items()}
        best = max(owners or channels, key=lambda n: _clarity(channels[n], speech[n]))
        probability = functools.reduce(np.maximum, probabilities.values())
        return {0: Track(_mean_in_phase(channels, channels[best]), probability, None)}


def _compare(
    channels: Mapping[int, Channel], speech: Mapping[int, Mask]
) -> tuple[dict[int, Mask], dict[int, Mask], bool]:
    """Where each channel only copies a voice that is louder in another, where it has a voice that
    no other has near as loud, and whether any voice is in two channels.
    """
    order = sorted(channels, key=lambda n: -float(channels[n].powers[speech[n]].sum()))
    favour = {n: _HEAD_START / 2**rank for rank, n in enumerate(order)}
    favour[order[-1]] = 0
    copies = {n: np.zeros_like(mask) for n, mask in speech.items()}
    exclusive = {n: mask.copy() for n, mask in speech.items()}
    is_shared = False
    for a, b in itertools.permutations([n for n in channels if speech[n].any()], 2):
        for lag in _lags(channels[a], channels[b]):
            # A voice that only `a` was found to have must stay there.
            near = smoothed(np.roll(speech[b], lag), 2 * _REACH) > 0
            likely, sure = (near & x for x in _is_same_voice(channels[a], channels[b], lag))
            same, shortest = likely | sure, min(_SHORTEST_MATCH, speech[a].sum() * 2 // 3)
            matched = without_short(likely, shortest) | sure
            if not (matched & speech[a]).any():
                continue
            is_shared, lead = True, channels[a].level - np.roll(channels[b].level, lag)
            is_weaker = lead + favour[a] < favour[b]
            if (matched & is_weaker).any():
                # Where it is well over its usual share of crosstalk, its own speaker is talking.
                usual = np.median(lead[matched & is_weaker])
                is_own = (lead > usual + _CROSSTALK) & _is_audible(channels[a])
                copies[a] |= same & is_weaker & ~is_own
            # Under the noise, a voice that both have cannot be matched.
            is_common = (same & (lead < _CROSSTALK)) | (near & ~_is_audible(channels[a]))
            exclusive[a] &= ~(smoothed(is_common, _REACH // 2) > 0.3)
    copies = {n: smoothed(mask, _REACH // 2) > 0.5 for n, mask in copies.items()}
    return copies, exclusive, is_shared


def _is_audible(channel: Channel) -> Mask:
    return channel.level > channel.background + _AUDIBLE


def _lags(a: Channel, b: Channel) -> Iterator[int]:
    """The frames by which `a` may follow `b`: none, and those of an echo in either direction."""
    yield 0
    # Each frame counts alike, or a quiet echo would be lost beside the channel's own speech.
    sparse = (x.spectrogram[:, ::4] for x in (a, b))
    left, right = (
        x / (np.linalg.norm(x, axis=1, keepdims=True) + np.float32(1e-20)) for x in sparse
    )
    reach = min(_MAX_ECHO, len(left) // 2)
    for sign, (x, y) in ((1, (left, right)), (-1, (right, left))):
        scores = [np.vdot(x[lag:], y[: len(y) - lag]) for lag in range(reach + 1)]
        lag = int(np.argmax(scores))
        if lag and scores[lag] > _ECHO_HINT * len(x):
            yield sign * lag


def _is_same_voice(a: Channel, b: Channel, lag: int) -> tuple[Mask, Mask]:
    """Where that is likely, and where it is sure."""
    x, y = a.spectrogram, np.roll(b.spectrogram, lag, axis=0)
    products = np.stack([np.einsum("tf,tf->t", *pair) for pair in ((x, y), (x, x), (y, y))], 1)

    def exceeds(correlation: float, reach: int) -> Mask:
        xy, xx, yy = smoothed(products, reach).T
        found: Mask = xy > correlation * np.sqrt(np.abs(xx * yy))
        return found

    sure = without_short(exceeds(_SURELY_SAME, _REACH // 5), _SHORTEST_TURN)
    return exceeds(_SAME_VOICE, _REACH), sure


def _muted(channel: Channel, probability: Floats, copies: Mask, label: int) -> Track:
    """Crosstalk is silenced, or the margins around the channel's own speech would bring it back."""
    own = without_short(is_speech(probability) & ~copies, _SHORTEST_TURN // 2)
    if copies.any():
        gain = smoothed(~copies, 1).astype(np.float32)
        channel = Channel(channel.samples * gain[:, None], channel.powers * gain**2)
    return Track(channel, np.where(own, probability, np.minimum(probability, 0.4) * ~copies), label)


def _clarity(channel: Channel, speech: Mask) -> float:
    """How far in dB its speech stands above its background."""
    if not speech.any():
        return -np.inf
    voice = float(decibels(channel.powers[speech].mean()))
    # Beyond some margin, the louder channel is the nearer microphone.
    return min(voice - channel.background, 30) + voice / 10


def _mean_in_phase(channels: Mapping[int, Channel], best: Channel) -> Channel:
    def signed(channel: Channel) -> Iterator[Floats]:
        x, y = best.samples, channel.samples
        product = float(np.vdot(x, y))
        if abs(product) >= _IN_PHASE * np.linalg.norm(x) * np.linalg.norm(y):
            yield y if product > 0 else -y

    parts = [part for channel in channels.values() for part in signed(channel)]
    return Channel.of(np.mean(parts, axis=0)) if len(parts) > 1 else best
