"""Parakeet and wav2vec2 with their real weights, which docs/speech.md has the figures of."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from legato.models import Recognizer
from tests.speech import voices
from tests.speech.voices import word_error_rate

WAV2VEC2, TDT = "facebook/wav2vec2-base-960h", "nvidia/parakeet-tdt-0.6b-v3"
#: The most word errors on the recorded utterances.
MODELS = {WAV2VEC2: 0.04, TDT: 0.015, "nvidia/parakeet-ctc-0.6b": 0.02}


@torch.no_grad()
def peer_tokens(name, clips):
    processor = transformers.AutoProcessor.from_pretrained(name)
    kind = transformers.ParakeetForTDT if name == TDT else transformers.AutoModelForCTC
    model = kind.from_pretrained(name, dtype=torch.float32)
    for clip in clips:
        inputs = processor(clip, sampling_rate=16000, return_tensors="pt")
        if name == TDT:
            tokens = model.generate(**inputs, max_new_tokens=1000).sequences[0].tolist()
            yield [x for x in tokens if x != model.config.blank_token_id]
        else:
            labels = (
                model(**inputs).logits.argmax(-1) if name == WAV2VEC2 else model.generate(**inputs)
            )
            yield [
                x
                for x, _ in itertools.groupby(labels[0].tolist())
                if x != model.config.pad_token_id
            ]


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


def test_wav2vec2_gives_transformers_tokens_for_synthesised_speech(cpu):
    clips = [clip.samples for clip in voices.said("en-us")[:3]]
    found = Recognizer.load(WAV2VEC2).transcribe_many(clips, vad=False)
    assert list(map(tokens_of, found)) == list(peer_tokens(WAV2VEC2, clips))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_tokens_are_transformers_alone_and_in_batches(name, cpu):
    utterances, asr = voices.recorded().utterances, Recognizer.load(name)
    clips = [clip.samples for clip in utterances]
    expected, together = list(peer_tokens(name, clips)), list(asr.transcribe_many(clips, vad=False))
    assert list(map(tokens_of, together)) == expected
    assert [tokens_of(asr.transcribe(clip, vad=False)) for clip in clips] == expected
    texts = (" ".join(x.text for x in side) for side in (together, utterances))
    assert word_error_rate(*texts) < MODELS[name]


@pytest.mark.slow
@pytest.mark.parametrize("longest", [3000, 100_000])
@pytest.mark.parametrize("name", [*MODELS, "openai/whisper-tiny"])
def test_live_text_is_nearly_as_right_as_offline_text(name, longest, cpu):
    utterances, asr = voices.recorded().utterances, Recognizer.load(name)
    audio, truth = voices.joined(utterances), " ".join(x.text for x in utterances)
    cuts = np.random.default_rng(0).integers(longest, size=2 * len(audio) // longest).cumsum()
    stream = asr.live()
    updates = [x for piece in np.split(audio, cuts) for x in stream.push(piece)] + stream.close()
    text = "".join(update.text for update in updates if update.is_final)
    assert word_error_rate(text, truth) < word_error_rate(asr.transcribe(audio).text, truth) + 0.02
