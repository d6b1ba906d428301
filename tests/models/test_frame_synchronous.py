"""Parakeet and the wav2vec2 family, on random weights, against transformers."""

import functools
import io
import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
import soundfile

import legato as lg
from legato.generation import hotwords
from legato.models import Parakeet, Recognizer, Wav2Vec2
from legato.speech import bucketing, pipeline
from tests.models.tiny_speech import KINDS, Peer, sound
from tests.speech.voices import noise, said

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


def test_a_scaled_input_beyond_fp16_does_not_overflow(tmp_path, compiled_device):
    peer = Peer("parakeet_ctc", tmp_path)
    peer.model.encoder.subsampling.linear.weight.data *= 20_000
    peer.model.save_pretrained(tmp_path)
    peaks = []
    peer.model.encoder.layers[0].register_forward_pre_hook(lambda _, x: peaks.append(x[0].max()))
    theirs, (ours,) = peer.encoded(CLIPS[0]), encoded(load(tmp_path, lg.float16), CLIPS[:1], 0)
    assert peaks[0] > 65504
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", HEADS)
def test_a_word_starts_at_its_first_letters_frame(kind, speech_peer, compiled_device):
    peer, clip = speech_peer(kind), CLIPS[3]
    asr = load(peer.folder, lg.float32, compiled_device)
    result = asr.transcribe(clip, "en", vad=False, word_timestamps=True)
    words = [word for segment in result.segments for word in segment.words]
    step, expected, is_new = 0.02 if kind == "wav2vec2" else 0.08, [], True
    for token, frame in peer.timed_tokens(clip):
        is_new |= (text := asr._pieces.texts[token]).startswith(" ")
        if is_new and any(map(str.isalpha, text)):
            expected, is_new = [*expected, frame * step], False
    assert [word.start for word in words] == pytest.approx(expected)
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(words))
    assert all(0 < word.probability <= 1 for word in words) and words[-1].end <= 4.5
    assert "".join(word.text for word in words).strip() == result.text
    assert result.language == "en"


@pytest.mark.parametrize("kind", HEADS)
def test_hotwords_reach_the_search_of_every_row(kind, speech_peer, compiled_device, monkeypatch):
    # Random weights are far from writing any word.
    monkeypatch.setattr(hotwords, "_FIRST", 100)
    monkeypatch.setattr(hotwords, "_EACH_LETTER", 50)
    monkeypatch.setattr(hotwords, "_MOST", 1000)
    asr = load(speech_peer(kind).folder, lg.float32, compiled_device)
    for given in ([], ["Quiz"]):
        for result in asr.transcribe_many(CLIPS[3::2], vad=False, hotwords=given):
            assert ("quiz" in result.text.lower()) == bool(given)


def test_16_bit_samples_give_what_their_floats_do(speech_peer, compiled_device):
    asr = load(speech_peer("parakeet_ctc").folder, lg.float32, compiled_device)
    integers = [(x * 16000).astype(np.int16) for x in CLIPS[:2]]
    floats = [x / np.float32(32768) for x in integers]
    expected = list(asr.transcribe_many(floats, vad=False))
    for given in (integers, [integers[0], floats[1]], [np.stack([x, x]) for x in integers]):
        assert list(asr.transcribe_many(given, vad=False)) == expected


def test_a_clip_that_is_started_before_its_detection_ends_gives_the_same(
    speech_peer, compiled_device, monkeypatch
):
    asr = load(speech_peer("parakeet_tdt").folder, lg.float32, compiled_device)
    speech, launch, lengths = said("en-us")[0].samples[:-7], asr._programs.launch, []
    ends = [], noise(3, 0.1), np.zeros(48000)
    clips = [np.concatenate([speech, x], dtype=np.float32) for x in ends]
    expected = list(asr.transcribe_many(clips))

    def counted(trie, pool, requests):
        lengths[-1] += (len(x.samples) for x in requests)
        return launch(trie, pool, requests)

    monkeypatch.setattr(pipeline, "BucketScheduler", lambda _: bucketing.BucketScheduler(True))
    monkeypatch.setattr(asr._programs, "launch", counted)
    for clip, wanted in zip(clips, expected, strict=True):
        lengths.append([])
        found = asr.transcribe(clip)
        assert tokens_of(found) == tokens_of(wanted) != []
        assert [x.end for x in found.segments] == [x.end for x in wanted.segments]
    # Only the noise misleads it.
    assert list(map(len, lengths)) == [1, 2, 1] and lengths[1][0] > lengths[1][1]


def test_a_file_of_16_and_then_24_bits_gives_what_its_floats_do(speech_peer, cpu, tmp_path):
    asr, path = load(speech_peer("parakeet_ctc").folder, lg.float32, cpu), tmp_path / "joined.wav"
    with path.open("wb") as file:
        for subtype in ("PCM_16", "PCM_24"):
            soundfile.write(part := io.BytesIO(), CLIPS[0], 16000, subtype, format="WAV")
            file.write(part.getvalue())
    assert asr.transcribe(path, vad=False) == asr.transcribe(lg.audio.load(path)[0], vad=False)


def test_a_transcript_can_be_pickled_with_its_words(speech_peer, cpu):
    result = load(speech_peer("parakeet_ctc").folder, lg.float32, cpu).transcribe(
        CLIPS[3], vad=False
    )
    assert pickle.loads(pickle.dumps(result)).format("srt") == result.format("srt")


def test_a_transducer_is_one_launch_whose_loop_is_one_kernel(speech_peer, cpu):
    report = load(speech_peer("parakeet_tdt").folder, lg.float16, cpu).explain(target="sm_90")
    assert (report.host_syncs, report.declined) == (0, ())
    assert ("while", "persistent") in {kernel.within for kernel in report.kernels}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beam_size": 2}, TypeError, "Parakeet has no option 'beam_size'"),
        ({"language": "in English"}, ValueError, "language must be a code"),
        ({"hotwords": ["東京"]}, ValueError, "no tokens to write the hotword '東京'"),
        ({"hotwords": ["a" * 5000]}, ValueError, "limit of 4096 characters"),
    ],
)
def test_a_bad_option_is_named(options, error, message, speech_peer, cpu):
    with pytest.raises(error, match=message):
        load(speech_peer("parakeet_ctc").folder, lg.float32, cpu).transcribe(CLIPS[0], **options)


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("parakeet_tdt", "config.json", {"durations": [0, -1]}, "durations must be"),
        ("parakeet_tdt", "config.json", {"blank_token_id": 9999}, "under vocab_size"),
        ("parakeet_ctc", "config.json", {"encoder_config": {"conv_kernel_size": 8}}, "must be odd"),
        ("parakeet_ctc", "preprocessor_config.json", {"sampling_rate": 8000}, "sampling_rate"),
        ("parakeet_ctc", "preprocessor_config.json", {"feature_size": 64}, "feature_size"),
        ("wav2vec2", "config.json", {"architectures": ["Wav2Vec2ForPreTraining"]}, "no CTC head"),
        ("wav2vec2", "config.json", {"adapter_attn_dim": 16}, "adapter_attn_dim"),
        ("wav2vec2", "config.json", {"conv_stride": [5, 2]}, "equally long"),
        ("wav2vec2", "vocab.json", {"eng": {"a": 1}}, "an integer id"),
        ("wav2vec2", "tokenizer_config.json", {"tokenizer_class": "Phonemes"}, "tokenizer_class"),
    ],
)
def test_a_folder_that_is_not_supported_is_refused(
    kind, file, change, message, speech_peer, tmp_path
):
    path = shutil.copytree(speech_peer(kind).folder, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(lg.FileError, match=f"{file}.*{message}"):
        Recognizer.load(path.parent, device="cpu")
