"""Real whisper-tiny weights, against transformers on the same weights."""

import functools
import json
import os
import re
import shutil

import numpy as np
import pytest
import soxr
import torch
import transformers
from safetensors.torch import save_file

import legato as lg
from legato.models import Whisper
from legato.models.checkpoint import Checkpoint
from tests.support import SAMPLE, SAMPLE_TEXT, WHISPER

# LEGATO_TEST_SPEECH names an English recording of under 30 s to compare on, in place of the sample.
SPEECH = lg.audio.load(os.environ.get("LEGATO_TEST_SPEECH", SAMPLE), 16000)[0]
SENTENCE = lg.audio.load(SAMPLE, 16000)[0]

load = functools.cache(lambda device, dtype=lg.float32: Whisper.load(WHISPER, dtype, device))


@functools.cache
def peer():
    torch.set_num_threads(2)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER, dtype=torch.float32
    )
    return model.eval(), transformers.WhisperFeatureExtractor()


def peer_features():
    return peer()[1](SPEECH, sampling_rate=16000, return_tensors="pt").input_features


@functools.cache
def peer_tokens(**options):
    model = peer()[0]
    tokens = model.generate(peer_features(), do_sample=False, num_beams=1, **options)[0].tolist()
    return [token for token in tokens if not 50257 <= token <= 50363]


def tokens_of(result):
    return [token for segment in result.segments for token in segment.tokens]


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def test_float32_gives_the_greedy_tokens_of_transformers(compiled_device):
    result = load(compiled_device).transcribe(SPEECH, "en", timestamps=False)
    assert tokens_of(result) == peer_tokens(language="en", task="transcribe")


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16], ids=str)
def test_half_precision_gives_the_same_words(compiled_device, dtype):
    text = load(compiled_device, dtype).transcribe(SPEECH, "en", timestamps=False).text
    expected = Checkpoint(WHISPER).tokenizer().decode(peer_tokens(language="en", task="transcribe"))
    assert words(text) == words(expected)


def test_timestamps_and_the_detected_language_are_those_of_transformers(compiled_device):
    result = load(compiled_device).transcribe(SPEECH)
    assert result.language == "en"
    assert tokens_of(result) == peer_tokens(return_timestamps=True)
    assert 0 <= result.segments[0].start < result.segments[-1].end <= SPEECH.size / 16000


def test_an_initial_prompt_conditions_the_text_as_in_transformers(compiled_device):
    prompt = "hello, THIS IS ALL LOUD."
    ids = Checkpoint(WHISPER).tokenizer().encode(f" {prompt}", add_special_tokens=False).ids
    expected = peer()[0].generate(
        peer_features(), language="en", prompt_ids=torch.tensor([50361, *ids])
    )
    result = load(compiled_device).transcribe(SPEECH, "en", initial_prompt=prompt, timestamps=False)
    assert tokens_of(result) == [token for token in expected[0].tolist() if token < 50257]


def test_the_scores_are_those_of_the_logits_of_transformers(compiled_device):
    (segment,) = load(compiled_device).transcribe(SPEECH, "en", timestamps=False).segments
    model, chosen = peer()[0], [*segment.tokens, 50257]
    inputs = torch.tensor([[50258, 50259, 50359, 50363, *segment.tokens]])
    with torch.no_grad():
        logits = model(peer_features(), decoder_input_ids=inputs).logits[0]
    assert segment.no_speech_prob == pytest.approx(logits[0].softmax(-1)[50362].item(), rel=1e-2)
    logits[:, model.generation_config.suppress_tokens] = -torch.inf
    logits[3, model.generation_config.begin_suppress_tokens] = -torch.inf
    expected = logits[3:].log_softmax(-1)[range(len(chosen)), chosen].mean().item()
    assert segment.avg_logprob == pytest.approx(expected, abs=1e-3)


def test_log_mel_agrees_with_the_feature_extractor(device):
    features = lg.signal.whisper_log_mel(np.pad(SPEECH, (0, 480000 - SPEECH.size)))
    np.testing.assert_allclose(features, peer_features()[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("timestamps", [False, True])
def test_audio_longer_than_a_window_is_not_cut_off(compiled_device, timestamps):
    audio = np.zeros(16000 * 70, np.float32)
    for second in (1, 33, 65):
        audio[16000 * second :][: SENTENCE.size] = SENTENCE
    result = load(compiled_device).transcribe(audio, "en", timestamps=timestamps)
    assert [word for word in words(result.text) if word in ("today", "friends")] == [
        "today",
        "friends",
    ] * 3
    assert result.segments[-1].end > 65


def test_a_sentence_across_the_thirtieth_second_comes_once(cpu):
    result = load(cpu).transcribe(np.pad(SENTENCE, (16000 * 29, 0)), "en")
    assert words(result.text) == words(SAMPLE_TEXT)
    assert 28 < result.segments[0].start < 30


def test_token_limits_are_exact(compiled_device):
    for count in (1, 40):
        limits = {"min_tokens": count, "max_tokens": count}
        result = load(compiled_device).transcribe(SENTENCE, "en", timestamps=False, **limits)
        assert len(tokens_of(result)) == count


def test_stereo_at_another_rate_gives_the_same_words(cpu):
    stereo = np.stack([soxr.resample(SENTENCE, 16000, 48000)] * 2)
    assert words(load(cpu).transcribe(stereo, sample_rate=48000).text) == words(SAMPLE_TEXT)


@pytest.mark.parametrize(
    "audio", [SENTENCE[:0], SENTENCE[8000:8001], SENTENCE[8000:8199], np.zeros(480000)], ids=len
)
def test_silence_and_scraps_give_no_text(cpu, audio):
    result = load(cpu).transcribe(audio)
    assert (result.text, result.segments) == ("", [])


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [lg.float16, lg.float32], ids=str)
def test_every_kernel_compiles_without_a_gpu(target, dtype):
    for timestamps in (False, True):
        report = load("cpu", dtype).explain(timestamps=timestamps, target=target)
        looped = {kernel.name for kernel in report.kernels if kernel.within}
        assert (report.target, report.host_syncs) == (target, 0)
        assert {"matvec", "decode_attention"} <= looped
        assert "cublaslt" not in looped
        # The cache is written in place: nothing of its size is copied in the loop.
        assert all(k.nbytes < 100 for k in report.kernels if k.within and k.ops == ("copy",))


def test_a_window_is_one_launch_with_no_transfer_inside(gpu):
    model = load(gpu, lg.float16)
    assert model.explain(timestamps=False).host_syncs == 0
    model.transcribe(SPEECH, "en", timestamps=False)
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        model.transcribe(SPEECH, "en", timestamps=False)
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    names = [event.name for event in sorted(events, key=lambda event: event.time_range.start)]
    kinds = "".join("U" if "HtoD" in name else "D" if "DtoH" in name else "k" for name in names)
    assert re.fullmatch("U+k{50,}D+", kinds), kinds
    assert "mel" in names


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"language": "klingon"}, ValueError, "unknown language 'klingon'.* en "),
        ({"task": "summarise"}, ValueError, "unknown task"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be an integer of at least 1"),
        ({"audio": np.zeros(100, np.int16)}, TypeError, "floats from -1 to 1"),
        ({"audio": np.zeros((100, 2))}, ValueError, r"\[channels, time\]"),
        ({"audio": np.full(100, np.nan)}, ValueError, "NaN"),
        ({"audio": SENTENCE * 1e25}, ValueError, "overflowed"),
        ({"initial_prompt": [1]}, TypeError, "must be text"),
        ({"audio": "no-such.wav"}, FileNotFoundError, "no-such.wav: no such file"),
    ],
)
def test_a_bad_argument_is_a_clear_error(cpu, options, error, message):
    with pytest.raises(error, match=message) as caught:
        load(cpu).transcribe(**{"audio": SENTENCE} | options)
    assert isinstance(caught.value, lg.Error)


@pytest.fixture
def folder(tmp_path):
    """The model's folder, without its weights."""
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        shutil.copyfile(Checkpoint(WHISPER).path(name), tmp_path / name)
    return tmp_path


def test_a_folder_of_bfloat16_shards_loads(folder, cpu):
    weights = [(k, v.bfloat16()) for k, v in peer()[0].model.state_dict(prefix="model.").items()]
    shards = {"a.safetensors": dict(weights[::2]), "b.safetensors": dict(weights[1::2])}
    for file, shard in shards.items():
        save_file(shard, folder / file)
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert words(Whisper.load(folder).transcribe(SAMPLE).text) == words(SAMPLE_TEXT)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("unrelated", "", "it has no model.safetensors"),
        ("model.safetensors", "cut short", "model.safetensors: "),
        ("config.json", "{", "config.json: "),
        ("config.json", '{"model_type": "bert"}', "it is a bert, not a Whisper"),
        ("tokenizer.json", "[]", "tokenizer.json: "),
    ],
)
def test_a_damaged_folder_is_a_clear_error(folder, cpu, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(lg.FileError, match=message):
        Whisper.load(folder)
