"""Everything said is in the transcript, at its time, and nothing else is. Options are defaults."""

import io
import itertools
import os
import re

import numpy as np
import pytest
import soundfile
import soxr

from tests.speech.conftest import load
from tests.speech.voices import (
    RATE,
    Clip,
    channels,
    cut,
    joined,
    music,
    noise,
    placed,
    read,
    recorded,
    recording,
    said,
    word_error_rate,
    words,
)


def assert_says(segments, *clips):
    text, truth = "".join(x.text for x in segments), " ".join(clip.text for clip in clips)
    assert word_error_rate(text, truth) < 0.4, text


def test_channels_in_opposite_phase_are_heard_once(asr, voices):
    clip = voices.utterances[0]
    result = asr.transcribe(channels(clip.samples, -clip.samples))
    assert_says(result.segments, clip)
    assert {segment.channel for segment in result.segments} == {None}


def test_speakers_on_two_channels_at_once_are_both_heard_and_labelled(asr, voices):
    left, right = voices.utterances[0:3:2], [voices.other_speaker]
    result = asr.transcribe(channels(joined(left), joined(right)))
    for channel, clips in enumerate((left, right)):
        assert_says([x for x in result.segments if x.channel == channel], *clips)
    starts = [segment.start for segment in result.segments]
    assert starts == sorted(starts)
    assert "[ch 0] " in result.format("txt") and "[ch 1] " in result.format("srt")


def test_speech_far_apart_in_noise_has_its_own_times(asr, voices):
    timed = (12, voices.utterances[0]), (60, voices.utterances[2])
    result = asr.transcribe(placed(noise(80, 0.002), *timed))
    for second, clip in timed:
        own = [x for x in result.segments if abs(x.start - second) < 20]
        assert_says(own, clip)
        assert own[0].start == pytest.approx(second + clip.onset, abs=0.3)
        assert own[-1].end == pytest.approx(second + clip.seconds, abs=0.7)


@pytest.mark.parametrize("level", [0.001, 0.003])
def test_a_greeting_in_faint_noise_is_one_short_segment(asr, voices, level):
    (segment,) = asr.transcribe(placed(noise(30, level), (20, voices.greeting))).segments
    assert words(segment.text) == words(voices.greeting.text)
    assert 19.8 < segment.start < 20.3 and segment.end < 21.2


def test_a_repeated_sentence_is_written_as_often_as_it_is_said(asr, voices):
    result = asr.transcribe(joined([voices.phrase] * 6))
    assert words(result.text).count(voices.phrase.text) == 6


def test_a_drill_is_a_short_segment_for_each_round_and_none_is_drawn(asr, voices):
    clip = voices.utterances[1]
    segments = asr.transcribe(joined([clip] * 12, pause=0.6)).segments
    rounds = [int((x.start + x.end) / 2 // (clip.seconds + 0.6)) for x in segments]
    assert rounds == list(range(12))
    assert all(x.end - x.start < clip.seconds and x.temperature == 0 for x in segments)
    assert all(words(x.text)[0] == words(clip.text)[0] for x in segments)


@pytest.mark.parametrize("vad", [True, False])
def test_a_greeting_that_is_said_again_and_again_is_no_stock_phrase(cpu_asr, voices, vad):
    clip = voices.greeting
    segments = cpu_asr.transcribe(joined([clip] * 5, pause=1), vad=vad).segments
    assert [int((x.start + x.end) / 2 // (clip.seconds + 1)) for x in segments] == list(range(5))


def test_a_word_that_the_model_overcounts_has_a_segment_for_each_round(cpu_asr):
    word = Clip(cut(read(recording("call.flac")), 7.55, 8.25), "Hello?")
    segments = cpu_asr.transcribe(joined([word] * 6, pause=1)).segments
    assert [round(segment.start / 1.7) for segment in segments] == list(range(6))


def test_three_sentences_amid_another_language_keep_their_own(cpu_asr, voices):
    before, german = joined(voices.utterances[:1], pause=1), joined(said("de")[:3])
    audio = np.concatenate([before, german, np.zeros(RATE, "f"), voices.utterances[6].samples])
    for segment in cpu_asr.transcribe(audio).segments:
        is_german = 0 < (segment.start + segment.end) / 2 * RATE - before.size < german.size
        assert segment.language == ("de" if is_german else "en")


def test_music_gives_nothing_and_does_not_choose_the_language(asr):
    result = asr.transcribe(np.concatenate([music(30), joined(said("fr"))]))
    assert result.language == "fr" and {segment.language for segment in result.segments} == {"fr"}
    assert 29.7 < result.segments[0].start < 30.5 and "bonjour" in words(result.text)


@pytest.mark.parametrize("seconds", [30, 12])
def test_each_part_of_a_recording_is_in_its_own_language(asr, voices, seconds):
    english = joined(voices.utterances)[: seconds * RATE]
    german = joined(said("de"), pause=0.2)[: seconds * RATE]
    result = asr.transcribe(np.concatenate([english, german]))
    for segment in result.segments:
        middle = (segment.start + segment.end) / 2
        assert segment.language == ("en" if middle < seconds else "de") or abs(middle - seconds) < 1
    for language, start in (("en", 0), ("de", seconds)):
        own = [segment for segment in result.segments if segment.language == language]
        assert own[0].start < start + 1.5 and own[-1].end > start + seconds - 2
    assert {"ist", "und", "wir", "der", "nach", "in"} & set(words(result.text))


def test_a_short_chunk_takes_the_language_of_its_neighbours(asr):
    # Alone, this sentence passes for another language.
    short = said("de")[7].samples[: RATE * 3 // 2]
    assert asr.transcribe(short).language != "de"
    german = joined(said("de"))[: 28 * RATE]
    result = asr.transcribe(
        np.concatenate([german, np.zeros(RATE, "f"), german[: -RATE // 2], short])
    )
    assert {segment.language for segment in result.segments} == {"de"}


@pytest.mark.parametrize("name", ["tiny", "base"])
def test_a_call_has_its_times_and_nothing_invented(compiled_device, name, asr):
    call = read(recording("call.flac"))
    if name == "base":
        asr = load(
            os.environ.get("LEGATO_TEST_WHISPER_BASE", "openai/whisper-base"), compiled_device
        )
    result = asr.transcribe(call)
    (diane,) = (segment for segment in result.segments if "This is Diane" in segment.text)
    assert diane.start == pytest.approx(12.5, abs=0.3)
    assert result.segments[0].start == pytest.approx(6.7, abs=0.3)
    assert words(result.text)[-3:] == ["new", "jersey", "now"]


@pytest.mark.parametrize("sound", ["music", "noise", "hum", "laughter"])
def test_sound_that_is_not_speech_gives_no_segments(asr, sound):
    audio = {
        "music": lambda: music(30),
        "noise": lambda: noise(30, 0.1),
        "hum": lambda: np.sin(np.arange(10 * RATE) * 2 * np.pi * 50 / RATE) / 3,
        "laughter": lambda: joined(said("en-us")[-1:] * 2, pause=0.5),
    }[sound]()
    result = asr.transcribe(audio)
    assert (result.text, result.segments, result.language) == ("", [], None)


def test_a_speaker_far_quieter_than_the_others_is_heard(asr, voices):
    loud, quiet, last = (voices.utterances[n] for n in (2, 3, 4))
    audio = np.concatenate([loud.samples, quiet.samples / 100, last.samples])
    assert_says(asr.transcribe(audio).segments, loud, quiet, last)


def test_subtitles_are_at_most_two_lines_of_42_characters_and_7_seconds(asr, voices):
    result = asr.transcribe(joined(voices.utterances))
    cues = [block.split("\n") for block in result.format("srt").split("\n\n")[:-1]]
    clocks = [re.findall(r"(\d+):(\d+),(\d+)", cue[1]) for cue in cues]
    times = [[60 * int(m) + int(s) + int(ms) / 1000 for m, s, ms in pair] for pair in clocks]
    assert all(len(cue) in (3, 4) and max(map(len, cue[2:])) <= 42 for cue in cues)
    assert all(0 < end - start <= 7 for start, end in times)
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(times))
    assert " ".join(line for cue in cues for line in cue[2:]) == result.text


def as_telephone(audio):
    soundfile.write(
        file := io.BytesIO(), soxr.resample(audio, RATE, 8000), 8000, "ULAW", format="WAV"
    )
    return read(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("change", "most"),
    [
        # In percent: what 0.1.0 gives on the CPU, and what may be added to that.
        pytest.param(lambda x: x, 7.55 + 0.5, id="clean"),
        pytest.param(lambda x: x / 100, 8.56 + 1, id="-40 dB"),
        pytest.param(as_telephone, 9.06 + 1, id="8 kHz mu-law"),
        pytest.param(lambda x: x + noise(x.size / RATE, x.std() / 10**0.5), 16.78 + 1, id="10 dB"),
    ],
)
def test_joined_utterances_have_few_errors_and_none_is_missing(asr, change, most):
    clips = recorded().utterances
    result = asr.transcribe(change(joined(clips)), word_timestamps=True)
    rate = 100 * word_error_rate(result.text, " ".join(clip.text for clip in clips))
    print(f"word error rate: {rate:.2f}%")
    assert rate <= most
    assert {segment.language for segment in result.segments} == {"en"}
    middles = [(x.start + x.end) / 2 for segment in result.segments for x in segment.words]
    edges = np.cumsum([0, *(clip.seconds for clip in clips)])
    for clip, count in zip(clips, np.histogram(middles, edges)[0], strict=True):
        assert count >= len(words(clip.text)) / 2, clip.text
