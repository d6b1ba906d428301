"""What is done to a chunk's samples before a model hears them."""

import numpy as np
import pytest

from legato.speech.chunks import Chunk
from legato.speech.conditioning import conditioner
from legato.speech.frames import Lazy, Spliced, power
from tests.speech import voices
from tests.speech.voices import RATE, joined, noise, said

SPEECH = joined(said("en-us"))[: 20 * RATE]


def heard(audio):
    frames = audio.reshape(1000, -1)
    prepare = conditioner(
        Chunk(
            Spliced((frames,)),
            np.arange(1000),
            power(frames),
            Lazy(lambda: np.ones(1000)),
            np.zeros(1000),
        )
    )
    return prepare(Spliced((frames,))).dense().ravel() if prepare else audio


def test_clean_speech_is_left_alone_and_quiet_speech_is_only_amplified():
    assert heard(SPEECH) is SPEECH
    raised = heard(SPEECH / 1000)
    assert power(raised.reshape(1000, -1)).max() ** 0.5 == pytest.approx(0.2, rel=1e-3)
    assert np.corrcoef(raised, SPEECH)[0, 1] > 0.99999


def test_steady_noise_falls_by_several_decibels_and_the_speech_stays_in_place():
    added = noise(20, SPEECH.std() / 3)
    assert 10 * np.log10(added.var() / (heard(SPEECH + added) - SPEECH).var()) > 3


@pytest.mark.parametrize("rate", [16000, 32000])
def test_quiet_speech_is_heard_on_a_large_dc_offset(rate, asr):
    clip = voices.said("en-us")[4]
    audio = np.repeat(clip.samples[:-7], rate // 16000) / 200 + 0.1
    assert voices.word_error_rate(asr.transcribe(audio, sample_rate=rate).text, clip.text) < 0.2
    stream = asr.live()
    updates = (
        stream.push(clip.samples[: len(clip.samples) // 320 * 320] / 200 + 0.1) + stream.close()
    )
    assert voices.word_error_rate("".join(x.text for x in updates if x.is_final), clip.text) < 0.2
