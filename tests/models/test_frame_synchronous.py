"""Parakeet and the wav2vec2 family, on random weights, against transformers."""

import functools

import numpy as np
import pytest

import legato as lg
from legato.models import Parakeet, Recognizer, Wav2Vec2
from tests.models.tiny_speech import KINDS, sound

HEADS = "parakeet_ctc", "parakeet_rnnt", "parakeet_tdt", "wav2vec2"
# One ends within a frame, one on a block's edge, and one is as short as a chunk can be.
CLIPS = [sound(x, n) for n, x in enumerate([2.0137, 1.28, 0.1, 4.5, 1.1001, 2.3])]

load = functools.cache(Recognizer.load)


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_transformers_alone_and_in_a_batch(kind, speech_peer, compiled_device):
    peer = speech_peer(kind)
    asr, expected = load(peer.folder, lg.float32, compiled_device), list(map(peer.tokens, CLIPS))
    assert isinstance(asr, Parakeet if kind.startswith("parakeet") else Wav2Vec2)
    assert len({token for row in expected for token in row}) > 10
    together = list(asr.transcribe_many(CLIPS, vad=False))
    assert list(map(tokens_of, together)) == expected
    assert [tokens_of(asr.transcribe(x, vad=False)) for x in CLIPS[:3]] == expected[:3]
    assert [" ".join(x.text.split()) for x in together] == list(map(peer.text, CLIPS))


def encoded(asr, clips, filling):
    model, lengths = asr._programs.model, np.array([len(x) for x in clips], np.int32)
    audio = np.stack([np.pad(x, (0, 81920 - len(x)), constant_values=filling) for x in clips])
    states, frames = lg.jit(getattr(model, "encode", model.encoder))(audio, lengths)
    return [
        x[:n].astype(np.float32) for x, n in zip(np.asarray(states), frames.tolist(), strict=True)
    ]


@pytest.mark.parametrize("dtype", [lg.float32, lg.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_the_encoder_is_transformers_whatever_pads_a_row(kind, dtype, speech_peer, compiled_device):
    peer = speech_peer(kind)
    found = encoded(load(peer.folder, dtype, compiled_device), CLIPS, filling=np.nan)
    for ours, theirs in zip(found, map(peer.encoded, CLIPS), strict=True):
        assert ours.shape == theirs.shape
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        assert error < (1e-4 if dtype == lg.float32 else 1e-2)
