"""Which channels are heard as one, and which apart."""

import numpy as np
import pytest
from scipy import signal

from legato.speech import vad
from legato.speech.channels import Router, candidates
from legato.speech.frames import FRAME_RATE
from legato.speech.source import sections
from tests.speech.voices import RATE, channels, joined, noise, placed, said, word_error_rate

FIRST, SECOND = said("en-us")[0], said("en-gb+f3")[0]
A = placed(np.zeros(12 * RATE, "f"), (0.5, FIRST))
B = placed(np.zeros(12 * RATE, "f"), (5.5, SECOND))


def in_a_room(samples, seed):
    response = noise(0.4, 1, seed) * np.exp(-np.arange(RATE * 2 // 5) / RATE * 17)
    return signal.fftconvolve(samples, response / np.linalg.norm(response))[: samples.size]


def seconds_heard(audio, mode="auto"):
    """For each label, the seconds of speech before and after 5 s. Level stands for the detector."""
    found = candidates(next(sections(audio, RATE)), mode)
    probabilities = {n: vad.by_level(channel.powers) for n, channel in found.channels.items()}
    tracks = Router(mode).route(found, probabilities).values()
    halves = {x.label: np.split(vad.is_speech(x.probability), [5 * FRAME_RATE]) for x in tracks}
    return {label: [half.sum() > FRAME_RATE / 3 for half in pair] for label, pair in halves.items()}


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda x: -x, id="inverted"),
        pytest.param(lambda x: x / 10, id="quieter"),
        pytest.param(lambda x: signal.hilbert(x).imag, id="90 degrees"),
        pytest.param(lambda x: np.roll(x, 80), id="5 ms later"),
        pytest.param(lambda x: np.roll(x, 3200) / 2, id="an echo"),
        pytest.param(lambda x: np.roll(x, RATE) / 2, id="a second later"),
        pytest.param(lambda x: in_a_room(x, 0), id="across the room"),
        pytest.param(lambda x: noise(12, 0.01) - x, id="with its own noise"),
    ],
)
def test_the_same_speech_is_heard_once(other):
    assert seconds_heard(channels(A + B, other(A + B))) == {None: [True, True]}


@pytest.mark.parametrize(
    "leak",
    [
        pytest.param(lambda x: 0 * x, id="none"),
        pytest.param(lambda x: x / 30, id="-30 dB"),
        pytest.param(lambda x: x / 4, id="-12 dB"),
        pytest.param(lambda x: in_a_room(x, 1) / 6, id="a room"),
        pytest.param(lambda x: np.roll(x, 4000) / 6, id="an echo"),
    ],
)
def test_crosstalk_is_left_to_the_channel_that_it_comes_from(leak):
    audio = channels(A + leak(B), B + leak(A))
    assert seconds_heard(audio) == {0: [True, False], 1: [False, True]}


def test_crosstalk_is_muted_in_a_short_pause_while_both_talk():
    left, right = joined(said("de"))[: 12 * RATE], joined(said("en-us"))[: 12 * RATE]
    right[RATE : 2 * RATE] = 0
    found = candidates(next(sections(channels(left + right / 10, right + left / 10), RATE)), "auto")
    probabilities = {n: vad.by_level(channel.powers) for n, channel in found.channels.items()}
    track, pause = Router("auto").route(found, probabilities)[1], slice(65, 85)
    assert track.sound.powers[pause].sum() < found.channels[1].powers[pause].sum() / 100


def test_a_quiet_speaker_under_a_loud_one_keeps_every_frame():
    audio = channels(joined(said("de")), joined(said("en-us")) / 300)
    found = candidates(next(sections(audio, RATE)), "auto")
    probabilities = {n: vad.by_level(channel.powers) for n, channel in found.channels.items()}
    for number, track in Router("auto").route(found, probabilities).items():
        np.testing.assert_array_equal(track.sound.samples, found.channels[number].samples)


@pytest.mark.parametrize("gains", [(0.5, 0.5), (0.8, 0.7), (1, 0.3), (-0.6, 0.6), (0, 0.9)])
def test_panned_voices_are_parted(gains):
    a, b = (joined(said(voice))[: 12 * RATE] for voice in ("de", "en-us"))
    audio = channels(a + gains[1] * b + noise(12, 1e-4), b + gains[0] * a)
    voices = candidates(next(sections(audio, RATE)), "auto").voices.channels
    for voice, truth in zip(voices.values(), (a, b), strict=True):
        assert abs(np.corrcoef(voice.samples.ravel(), truth)[0, 1]) > 0.995


def test_of_three_panned_voices_those_that_talk_at_once_are_parted():
    a, b, c = (joined(said(voice))[: 12 * RATE] for voice in ("de", "en-us", "fr"))
    a, b, c = np.pad(a, (0, c.size)), np.pad(b, (0, c.size)), np.pad(3 * c, (a.size, 0))
    audio = channels(a + 0.4 * b + c, b + 0.4 * a + c)
    voices = candidates(next(sections(audio, RATE)), "auto").voices.channels
    for voice, truth in zip(voices.values(), (a, b), strict=True):
        assert np.corrcoef(voice.samples.ravel()[: 12 * RATE], truth[: 12 * RATE])[0, 1] > 0.995


def test_microphones_in_a_room_and_channels_that_are_apart_already_are_not_unmixed():
    a, b = (joined(said(voice))[: 12 * RATE] for voice in ("de", "en-us"))
    rooms = [in_a_room(a, n) + in_a_room(b, n + 2) for n in (0, 1)]
    for audio in (channels(*rooms), channels(a, b), channels(a, np.roll(a, 40))):
        assert candidates(next(sections(audio, RATE)), "auto").voices is None


def test_two_who_talk_at_once_in_both_channels_are_both_heard(cpu_asr):
    a, b = (placed(np.zeros(8 * RATE, "f"), (0.5, x)) for x in (said("en-us")[1], SECOND))
    segments = cpu_asr.transcribe(channels(a + 0.7 * b, b + 0.7 * a)).segments
    for channel, clip in enumerate((said("en-us")[1], SECOND)):
        heard = "".join(x.text for x in segments if x.channel == channel)
        assert word_error_rate(heard, clip.text) < 0.35


def test_silent_channels_and_copies_are_not_searched():
    section = next(sections(channels(0 * A, A, -A / 2, B, 0 * A + 0.1), RATE))
    assert sorted(candidates(section, "auto").channels) == [1, 3]
    assert sorted(candidates(section, "each").channels) == [1, 2, 3]


def test_mix_and_each_do_as_they_are_told():
    assert seconds_heard(channels(A, B), "mix") == {None: [True, True]}
    assert seconds_heard(channels(A, A), "each") == {0: [True, False], 1: [True, False]}
    assert seconds_heard(channels(0 * A, A)) == {1: [True, False]}


def test_channels_that_differ_only_after_minutes_are_apart_from_then_on(cpu_asr):
    left = placed(np.zeros(140 * RATE, "f"), (1, FIRST), (130, FIRST))
    right = placed(np.zeros(140 * RATE, "f"), (1, FIRST), (131, SECOND))
    segments = cpu_asr.transcribe(channels(left, right)).segments
    assert [(x.channel, round(x.start)) for x in segments] == [(None, 1), (0, 130), (1, 131)]
    assert word_error_rate(segments[2].text, SECOND.text) < 0.35
