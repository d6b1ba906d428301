"""Real whisper-tiny weights, against transformers on the same weights."""

import functools
import json
import os
import re
import shutil
import zlib

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from safetensors.torch import save_file

import legato as lg
from legato.models import Whisper
from legato.models.checkpoint import Checkpoint
from legato.models.whisper.decoding import Method
from tests.speech.voices import words
from tests.support import ROOT, SAMPLE, SAMPLE_TEXT, WHISPER, assert_close, normal

# LEGATO_TEST_SPEECH names an English recording of under 30 s to compare on, in place of the sample.
SPEECH = lg.audio.load(os.environ.get("LEGATO_TEST_SPEECH", SAMPLE), 16000)[0]
SENTENCE = lg.audio.load(SAMPLE, 16000)[0]
# Both were synthesised with espeak-ng.
SPANISH, WEATHER = (lg.audio.load(ROOT / f"tests/data/{x}.flac")[0] for x in ("spanish", "weather"))

load = functools.cache(lambda device, dtype=lg.float32: Whisper.load(WHISPER, dtype, device))


@functools.cache
def peer():
    torch.set_num_threads(2)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER, dtype=torch.float32
    )
    return model.eval(), transformers.WhisperFeatureExtractor()


@functools.cache
def peer_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(WHISPER)


def peer_text(tokens):
    return peer_tokenizer().decode(tokens, skip_special_tokens=True)


def peer_features(audio=SPEECH):
    return peer()[1](audio, sampling_rate=16000, return_tensors="pt").input_features


@functools.cache
def peer_tokens(spanish=False, **options):
    features = peer_features(SPANISH if spanish else SPEECH)
    tokens = peer()[0].generate(features, do_sample=False, **{"num_beams": 1} | options)[0].tolist()
    return [token for token in tokens if not 50257 <= token <= 50363]


def tokens_of(result):
    return [token for segment in result.segments for token in segment.tokens]


def test_float32_gives_the_greedy_tokens_of_transformers(compiled_device):
    result = load(compiled_device).transcribe(SPEECH, "en", timestamps=False)
    assert tokens_of(result) == peer_tokens(language="en", task="transcribe")


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16], ids=str)
@pytest.mark.sampled(2)
def test_half_precision_gives_float32s_best_tokens_or_ones_that_tie(compiled_device, dtype):
    """In the sample, the logits of "good" and "god" are nearer than bf16 can tell apart."""
    result = load(compiled_device, dtype).transcribe(SPEECH, "en", timestamps=False)
    prompt, tokens = [50258, 50259, 50359, 50363], tokens_of(result)
    with torch.no_grad():
        logits = peer()[0](
            peer_features(), decoder_input_ids=torch.tensor([prompt + tokens])
        ).logits
    logits = logits[0, len(prompt) - 1 :]
    logits[:, peer()[0].generation_config.suppress_tokens] = -torch.inf
    best, chosen = logits.amax(-1), logits[range(len(logits)), [*tokens, 50257]]
    assert (best - chosen <= best.abs() * float(lg.finfo(dtype).eps)).all(), result.text


def test_timestamps_and_the_detected_language_are_those_of_transformers(compiled_device):
    result = load(compiled_device).transcribe(SPEECH)
    assert result.language == "en"
    assert tokens_of(result) == peer_tokens(return_timestamps=True)
    assert 0 <= result.segments[0].start < result.segments[-1].end <= SPEECH.size / 16000


def test_an_initial_prompt_conditions_the_text_as_in_transformers(compiled_device):
    prompt = "hello, THIS IS ALL LOUD."
    ids = peer_tokenizer().encode(f" {prompt}", add_special_tokens=False)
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


def test_a_sentence_across_the_thirtieth_second_and_one_after_it_come_once_each(compiled_device):
    audio = np.zeros(16000 * 45, np.float32)
    for second, sentence in ((29, SENTENCE), (40, WEATHER)):
        audio[16000 * second :][: sentence.size] = sentence
    result = load(compiled_device).transcribe(audio, "en")
    assert [words(result.text).count(word) for word in ("today", "friends", "morning")] == [1] * 3
    assert 28 < result.segments[0].start < 30 and result.segments[-1].end > 40


def test_another_language_is_detected_and_translated_as_by_transformers(compiled_device):
    for task in ("transcribe", "translate"):
        result = load(compiled_device).transcribe(SPANISH, task=task, temperature=0, min_tokens=1)
        assert result.language == "es"
        assert tokens_of(result) == peer_tokens(True, task=task, return_timestamps=True)


@pytest.mark.parametrize(("width", "timestamps"), [(5, True), (2, False)])
@pytest.mark.sampled(2)
def test_beam_search_finds_the_tokens_of_transformers(width, timestamps, compiled_device):
    # With min_tokens there is no retry, which would find the sentence that both searches skip.
    options = {"task": "translate", "timestamps": timestamps, "beam_size": width, "min_tokens": 1}
    found = load(compiled_device).transcribe_many([SPANISH, SPEECH], temperature=0, **options)
    peers = {"task": "translate", "return_timestamps": timestamps}
    wanted = [peer_tokens(spanish, num_beams=width, **peers) for spanish in (True, False)]
    assert list(map(tokens_of, found)) == wanted
    assert wanted[0] != peer_tokens(True, **peers)


def test_words_have_the_times_that_transformers_gives_their_tokens(compiled_device):
    inputs = peer()[1](
        SPANISH, sampling_rate=16000, return_tensors="pt", return_attention_mask=True
    )
    options = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True}
    segments = peer()[0].generate(**inputs, **options)["segments"][0]
    tokens, times = (
        [x.item() for s in segments for x in s[key]] for key in ("tokens", "token_timestamps")
    )
    decode = peer_text
    opening = [n for n, token in enumerate(tokens) if token < 50257 and decode([token])[0] == " "]

    result = load(compiled_device).transcribe(SPANISH, word_timestamps=True)
    found = [word for segment in result.segments for word in segment.words]
    assert "".join(word.text for word in found).strip() == result.text
    assert [word.start for word in found] == pytest.approx(
        [times[n - 1] for n in opening], abs=0.021
    )
    # transformers gives the last word the silence after it too.
    last_sound = np.flatnonzero(abs(SPANISH) > 0.01)[-1] / 16000
    assert found[-1].end == pytest.approx(last_sound, abs=0.1) and found[-1].end < times[-2]


def test_words_are_timed_from_the_start_of_the_recording_without_timestamps_too(cpu):
    audio = np.pad(SENTENCE, (16000 * 31, 0))
    (segment,) = load(cpu).transcribe(audio, "en", timestamps=False, word_timestamps=True).segments
    assert [word.text.strip() for word in segment.words] == segment.text.split()
    assert segment.words[0].end - segment.words[0].start < 1.5
    assert all(31 < word.end <= audio.size / 16000 for word in segment.words)


def test_a_draw_is_alike_in_any_batch_and_replaces_no_loop_with_nonsense(compiled_device):
    # Made to go on, the model can only repeat itself.
    model, options = (
        load(compiled_device),
        {"timestamps": False, "min_tokens": 90, "max_tokens": 90},
    )
    (greedy,) = model.transcribe(SENTENCE, temperature=0, **options).segments
    (retried,) = model.transcribe(SENTENCE, temperature=(0, 1.5), **options).segments
    (alone,) = model.transcribe(SENTENCE, temperature=1.5, **options).segments
    ratios = [len(x.text) / len(zlib.compress(x.text.encode())) for x in (greedy, alone)]
    assert ratios[0] > 2.4 > ratios[1] and alone.avg_logprob < -1 and retried == greedy
    _, second = model.transcribe_many([WEATHER, SENTENCE], temperature=1.5, **options)
    assert second.segments[0].tokens == alone.tokens


def test_speech_that_repeats_is_split_at_pauses_and_not_drawn_again(cpu):
    phrase = np.pad(WEATHER, (0, 6400))
    count = 29 * 16000 // phrase.size
    result = load(cpu).transcribe(np.tile(phrase, count))
    assert [words(result.text).count(word) for word in ("sunday", "morning")] == [count] * 2
    assert {segment.temperature for segment in result.segments} == {0}


@pytest.mark.parametrize(("dtype", "count"), [(lg.float16, 21), (lg.bfloat16, 66)], ids=str)
def test_a_large_batch_in_halves_gives_the_words_of_transformers(gpu, dtype, count):
    """SENTENCE would not do: its "good" leads "god" by 0.08, which is under a step of bfloat16."""
    audios, decode = [WEATHER, SPANISH, SPANISH], peer_text
    tokens = (peer()[0].generate(peer_features(audio), num_beams=1)[0].tolist() for audio in audios)
    expected = [words(decode(each)) for each in tokens]
    options = {"timestamps": False, "min_tokens": 1}
    found = load(gpu, dtype).transcribe_many(audios * (count // 3), count, **options)
    assert [words(result.text) for result in found] == expected * (count // 3)


def test_the_decoder_gives_the_same_whether_or_not_the_audio_is_projected(compiled_device):
    def hidden(decoder, encoded, projected):
        encoder_kv = decoder.project_kv(encoded) if projected else [encoded] * len(decoder.layers)
        tokens, caches = lg.asarray([[50258], [440]]), decoder.empty_caches(2, 4)
        return decoder(tokens, lg.asarray(0), caches, encoder_kv, None)[0]

    decoder = load(compiled_device)._programs.model.decoder
    f = lg.jit(functools.partial(hidden, decoder), static_argnames="projected")
    assert_close(*(f(normal(2, 50, 384), projected) for projected in (False, True)), 1e-4)


def test_many_recordings_give_what_each_gives_alone_in_order(compiled_device):
    model, told = load(compiled_device), {}
    long = np.concatenate([WEATHER, np.zeros(16000 * 30, np.float32), SENTENCE])
    audios = [long, SPANISH, "gone.wav", SENTENCE[:0], SAMPLE, WEATHER * 1e25]
    options = {"initial_prompt": "Hello.", "return_errors": True}
    found = list(model.transcribe_many(iter(audios), 3, progress=told.__setitem__, **options))
    assert [type(found[n]) for n in (2, 5)] == [lg.MissingFileError, lg.ArgumentError]
    for n in (0, 1, 3, 4):
        alone = model.transcribe(audios[n], initial_prompt="Hello.")
        assert (tokens_of(found[n]), found[n].language) == (tokens_of(alone), alone.language)
        assert told[n] == found[n].duration == alone.duration


def test_an_iterator_may_refill_its_array_or_fail_and_nothing_before_is_lost(cpu):
    def clips(buffer):
        for sentence in (SENTENCE, WEATHER):
            buffer[:] = np.pad(sentence, (0, buffer.size - sentence.size))
            yield buffer
        raise ConnectionError

    results = load(cpu).transcribe_many(clips(np.zeros(80000, np.float32)), language="en")
    assert "friends" in next(results).text and "morning" in next(results).text
    with pytest.raises(ConnectionError):
        next(results)


def test_a_short_recording_need_not_wait_for_a_long_one(cpu):
    results = load(cpu).transcribe_many([SENTENCE, SENTENCE[:10]], as_completed=True)
    assert [number for number, _ in results] == [1, 0]


def test_noise_before_the_speech_gives_no_text_and_does_not_choose_the_language(cpu):
    noise = np.random.default_rng(0).standard_normal(16000 * 31) * 0.02
    result = load(cpu).transcribe(np.concatenate([noise, SENTENCE]), max_tokens=100)
    assert result.language == "en" and result.segments[0].start >= 25


def test_speech_that_starts_at_the_end_of_a_quiet_window_is_kept(cpu):
    audio = np.random.default_rng(0).standard_normal(16000 * 36) * 1e-3
    audio[int(16000 * 29.2) :][: SENTENCE.size] += SENTENCE
    result = load(cpu).transcribe(audio, "en", word_timestamps=True)
    assert words(result.text)[:3] == words(SAMPLE_TEXT)[:3]
    assert result.segments[0].start == result.segments[0].words[0].start > 27.5


def test_a_float_file_on_the_scale_of_integers_is_an_error(cpu, tmp_path):
    soundfile.write(tmp_path / "a.wav", SENTENCE * 32768, 16000, "FLOAT")
    with pytest.raises(lg.ArgumentError, match="from -1 to 1"):
        load(cpu).transcribe(tmp_path / "a.wav")


def test_scores_that_overflow_are_an_error(cpu, monkeypatch):
    monkeypatch.setattr("legato.speech.source._LOUDEST", np.inf)
    with pytest.raises(lg.ArgumentError, match="overflowed"):
        load(cpu).transcribe(SENTENCE * 1e18, "en", max_tokens=1, vad=False)


def test_a_bad_recording_raises_in_its_turn(cpu):
    results = load(cpu).transcribe_many([SENTENCE[:10], "gone.wav"])
    assert next(results).text == ""
    with pytest.raises(FileNotFoundError):
        next(results)
    with pytest.raises(TypeError, match="a list of recordings"):
        load(cpu).transcribe_many("talk.wav")


def test_token_limits_are_exact(compiled_device):
    for count in (1, 40):
        limits = {"min_tokens": count, "max_tokens": count}
        result = load(compiled_device).transcribe(SENTENCE, "en", timestamps=False, **limits)
        assert len(tokens_of(result)) == count


def test_stereo_at_another_rate_gives_the_same_words(cpu):
    stereo = np.stack([soxr.resample(SENTENCE, 16000, 48000)] * 2)
    assert words(load(cpu).transcribe(stereo, sample_rate=48000).text) == words(SAMPLE_TEXT)


@pytest.mark.parametrize(
    "audio",
    [*(SENTENCE[8000:][:n] for n in (0, 1, 199)), np.zeros(480000), normal(48000) * 5e-5],
    ids=len,
)
def test_silence_and_scraps_give_no_text(cpu, audio, tmp_path):
    soundfile.write(tmp_path / "a.wav", audio, 16000)
    result = load(cpu).transcribe(tmp_path / "a.wav")
    assert (result.text, result.segments, result.language) == ("", [], None)


@pytest.mark.parametrize("dtype", [lg.float16, lg.float32], ids=str)
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.sampled(2)
def test_every_kernel_compiles_without_a_gpu(target, dtype):
    for timestamps in (False, True):
        report = load("cpu", dtype).explain(timestamps=timestamps, target=target)
        looped = {kernel.name for kernel in report.kernels if kernel.within}
        assert (report.target, report.host_syncs) == (target, 0)
        assert {"gemv", "decode_attention"} <= looped
        assert "cublaslt" not in looped
        # The cache is written in place: nothing of its size is copied in the loop.
        assert all(k.nbytes < 10**4 for k in report.kernels if k.within and k.ops == ("copy",))


@pytest.mark.parametrize(
    ("method", "windows"), [(Method(True, sampled=True), 2), (Method(True, beams=5), 40)]
)
@pytest.mark.sampled(2)
def test_batches_and_beams_compile_without_a_gpu_and_never_copy_a_cache(method, windows):
    program = load("cpu", lg.float16)._programs.decoder(method, windows, "sm_90")
    report = program.explain(windows=1)
    assert report.host_syncs == 0
    assert all(k.nbytes < 10**5 for k in report.kernels if k.within and k.ops == ("copy",))


@pytest.mark.parametrize(
    ("target", "dtype", "windows", "unprojected"),
    [
        ("sm_90", lg.float16, 17, True),
        ("sm_90", lg.float16, 65, True),
        ("sm_90", lg.float16, 16, False),
        ("sm_90", lg.float32, 17, False),
        ("sm_80", lg.float16, 17, False),
    ],
    ids=str,
)
@pytest.mark.sampled(5)
def test_many_windows_attend_to_the_encoder_itself_where_a_kernel_can(
    target, dtype, windows, unprojected
):
    program = load("cpu", dtype)._programs.decoder(Method(False), windows, target)
    looped = [k for k in program.explain(windows=windows).kernels if k.within]
    encoded = windows * 1500 * 384 * 2
    reads = [round(k.nbytes / encoded) for k in looped if k.name == "wide_attention"]
    assert reads == [1] * 4 * unprojected
    assert any(k.nbytes > 2 * encoded and "attention" in k.name for k in looped) != unprojected


def test_a_window_is_one_launch_with_no_transfer_inside(gpu):
    model = load(gpu, lg.float16)
    assert model.explain(timestamps=False).host_syncs == 0
    # So that there is no detection before it, and no alignment after.
    options = {"timestamps": False, "vad": False, "min_tokens": 1}
    model.transcribe(SPEECH, "en", **options)
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        model.transcribe(SPEECH, "en", **options)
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
        ({"beam_size": 0}, ValueError, "beam_size must be"),
        ({"temperature": -1}, ValueError, "temperature must be"),
        ({"temperature": []}, ValueError, "temperature must be"),
        ({"audio": np.zeros(100, np.int32)}, TypeError, "floats from -1 to 1"),
        ({"audio": np.zeros((100, 2))}, ValueError, r"\[channels, time\]"),
        ({"audio": np.full(100, np.nan)}, ValueError, "NaN"),
        ({"audio": SENTENCE * 32768}, ValueError, "from -1 to 1, but these reach"),
        ({"initial_prompt": [1]}, TypeError, "must be text"),
        ({"audio": "no-such.wav"}, FileNotFoundError, "no-such.wav: no such file"),
    ],
)
def test_a_bad_argument_is_a_clear_error(cpu, options, error, message):
    with pytest.raises(error, match=message) as caught:
        load(cpu).transcribe(**{"audio": SENTENCE} | options)
    assert isinstance(caught.value, lg.Error)


@pytest.mark.parametrize("multilingual", [False, True], ids=["english", "turbo"])
def test_the_other_layouts_decode_as_in_transformers(multilingual, folder, cpu):
    """With random weights. English-only models have each special token one lower than tiny has it,
    and large-v3 and turbo have 128 mels and one more language.
    """
    shift, settings = (
        2 * multilingual - 1,
        Checkpoint(WHISPER).settings("generation_config.json").values,
    )
    for name in ("no_timestamps_token_id", "prev_sot_token_id"):
        settings[name] += shift
    if multilingual:
        settings["lang_to_id"]["<|yue|>"] = 50358
        settings["task_to_id"] = {"translate": 50359, "transcribe": 50360}
    else:
        del settings["lang_to_id"], settings["task_to_id"]
        settings |= {"decoder_start_token_id": 50257, "eos_token_id": 50256, "pad_token_id": 50256}
    settings |= {"is_multilingual": multilingual, "forced_decoder_ids": None}
    sizes = {f"{half}_attention_heads": 2 for half in ("encoder", "decoder")}
    sizes |= {"encoder_layers": 2, "decoder_layers": 1, "d_model": 16, "init_std": 0.5}
    mels = 128 if multilingual else 80
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=51865 + shift, num_mel_bins=mels, **sizes)
    ).eval()
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model.generation_config = transformers.GenerationConfig(**settings)

    features = transformers.WhisperFeatureExtractor(mels)(SPEECH, sampling_rate=16000)
    given = {"language": "yue", "task": "translate"} if multilingual else {}
    wanted = model.generate(
        torch.tensor(np.array(features.input_features)), max_new_tokens=8, **given
    )
    options = {"timestamps": False, "temperature": 0, "max_tokens": 8}
    assert (
        tokens_of(Whisper.load(folder).transcribe(SPEECH, **given, **options))
        == wanted[0].tolist()[:8]
    )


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
