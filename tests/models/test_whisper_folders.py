"""A small saved Whisper is edited, and then loaded by transformers and by legato."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.models import Whisper
from legato.models.checkpoint import Checkpoint
from legato.models.whisper.alignment import Alignment
from legato.models.whisper.languages import language_code
from legato.models.whisper.programs import Answer
from legato.speech import pipeline, scheduler
from tests.models.test_language_folders import edit_weights
from tests.models.tiny_language import edit, make_tokenizer
from tests.support import SAMPLE, SAMPLE_TEXT, WHISPER, normal

AUDIO = lg.audio.load(SAMPLE, 16000)[0]
GENERATION = "generation_config.json"
NAMES = (
    "endoftext startoftranscript en de fr translate transcribe startofprev nospeech notimestamps"
)
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, PREVIOUS, _, NO_TIMESTAMPS = range(256, 266)


def save_whisper(folder):
    """With random weights, and a token for each byte."""
    vocab = make_tokenizer().backend_tokenizer.get_vocab(with_added_tokens=False)
    specials = [f"<|{name}|>" for name in NAMES.split()]
    transformers.WhisperTokenizer(vocab, [], extra_special_tokens=specials[1:]).save_pretrained(
        folder
    )
    ids = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
    sizes = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=NO_TIMESTAMPS + 1502, d_model=16, init_std=0.5, bos_token_id=END, **sizes, **ids
    )
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    settings = {
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": EN, "<|de|>": DE, "<|fr|>": FR},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
        "suppress_tokens": list(range(END, config.vocab_size)),
    }
    (folder / GENERATION).write_text(json.dumps(ids | settings))
    return folder


@pytest.fixture(scope="session")
def saved_whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def folder(saved_whisper, tmp_path):
    return shutil.copytree(saved_whisper, tmp_path / "model")


def peer_tokens(folder, **options):
    """Those of one window, after its prompt."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    features = transformers.WhisperFeatureExtractor()(
        AUDIO, sampling_rate=16000, return_tensors="pt"
    )
    once = {"max_new_tokens": 8, "force_unique_generate_call": True}
    tokens = model.generate(features.input_features, **once, **options)[0].tolist()
    return tokens[:-8], tokens[-8:]


def transcribe(folder, device="reference", **options):
    options = {"timestamps": False, "temperature": 0, "max_tokens": 8, "vad": False} | options
    return Whisper.load(folder, lg.float32, device).transcribe(AUDIO, **options)


def assert_same_result(folder, device="reference", **options):
    (prompt, tokens), result = peer_tokens(folder, **options), transcribe(folder, device, **options)
    assert [token for segment in result.segments for token in segment.tokens] == tokens
    assert result.language == {DE: "de", FR: "fr"}.get(prompt[1], "en")
    assert result.text == make_tokenizer().decode(tokens).strip()
    return result


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (GENERATION, {"language": "<|fr|>", "task": "translate"}),
        (GENERATION, {"forced_decoder_ids": [[1, DE], [2, TRANSLATE], [3, NO_TIMESTAMPS]]}),
        (GENERATION, {"eos_token_id": [END]}),
        (GENERATION, {"num_beams": 3}),
        (GENERATION, {"repetition_penalty": 5.0, "num_beams": 2}),
        (GENERATION, {"begin_suppress_tokens": list(range(200)), "bad_words_ids": [[210]]}),
        ("config.json", {"activation_function": "relu"}),
        ("config.json", {"activation_function": "silu", "scale_embedding": True}),
        ("config.json", {"num_attention_heads": 2, "without": ["max_target_positions"]}),
    ],
    ids=str,
)
def test_an_edited_setting_gives_the_tokens_of_transformers(folder, file, changes):
    edit(folder / file, **changes)
    assert_same_result(folder)


def test_a_repetition_penalty_gives_the_tokens_of_transformers_in_a_batch(folder, compiled_device):
    plain = peer_tokens(folder)[1]
    edit(folder / GENERATION, repetition_penalty=5.0)
    options = {"timestamps": False, "temperature": 0, "max_tokens": 8, "vad": False}
    results = Whisper.load(folder, lg.float32).transcribe_many([AUDIO] * 2, **options)
    expected = peer_tokens(folder)[1]
    assert [x.segments[0].tokens for x in results] == [expected] * 2 and expected != plain


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.sampled(2)
def test_a_head_start_keeps_each_clip_in_its_row(
    saved_whisper, compiled_device, count, monkeypatch
):
    monkeypatch.setattr(scheduler, "HEAD_START", 2)
    monkeypatch.setattr(pipeline, "Scheduler", lambda _: scheduler.Scheduler(is_async=True))
    clips = [AUDIO[n * 3000 :] * (1 - n / 8) for n in range(count)]
    options = {"timestamps": False, "temperature": 0, "max_tokens": 4, "vad": False}
    many = Whisper.load(saved_whisper, lg.float32).transcribe_many(clips, language="en", **options)
    single = Whisper.load(saved_whisper, lg.float32, "reference")
    wanted = [single.transcribe(x, "en", **options).segments[0].avg_logprob for x in clips]
    assert [x.segments[0].avg_logprob for x in many] == pytest.approx(wanted, abs=1e-3)
    assert np.diff(sorted(wanted)).min() > 2e-3


def test_the_checkpoints_language_is_prompted_unless_the_caller_names_one(folder):
    edit(folder / GENERATION, language="german")
    assert assert_same_result(folder).language == "de"
    assert assert_same_result(folder, language="fr").language == "fr"


def test_every_name_of_a_language_has_the_code_that_transformers_gives_it():
    codes = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    assert {name: language_code(name.title()) for name in codes} == codes


def test_without_a_generation_config_the_keys_of_config_json_count(folder):
    (folder / GENERATION).unlink()
    forced = [[1, FR], [2, TRANSLATE], [3, NO_TIMESTAMPS]]
    suppressed = list(range(END, NO_TIMESTAMPS + 1502))
    edit(folder / "config.json", forced_decoder_ids=forced, suppress_tokens=suppressed)
    assert assert_same_result(folder).language == "fr"


@pytest.mark.parametrize("latest", [None, 0])
def test_the_first_timestamp_is_limited_as_in_transformers(folder, latest):
    suppressed = list(range(END, NO_TIMESTAMPS))
    edit(folder / GENERATION, max_initial_timestamp_index=latest, suppress_tokens=suppressed)
    first = transcribe(folder, timestamps=True).segments[0].tokens[0]
    assert first == peer_tokens(folder, return_timestamps=True)[1][0]


def test_a_stored_output_matrix_is_used_and_an_untied_one_must_be_stored(folder):
    edit(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(lg.FileError, match=r"proj_out\.weight is missing"):
        Whisper.load(folder, device="reference")
    edit(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, lambda w: w | {"proj_out.weight": normal(NO_TIMESTAMPS + 1502, 16)})
    assert_same_result(folder)


def test_a_character_whose_bytes_lie_in_two_segments_stays_whole(folder, monkeypatch):
    tokenizer, stamp = make_tokenizer(), NO_TIMESTAMPS + 1
    text = tokenizer.encode(" a你 b")
    tokens = [stamp, *text[:3], stamp + 9, stamp + 9, *text[3:], stamp + 20]
    model = Whisper.load(folder, device="reference")
    script(model, monkeypatch, lambda samples: tokens)
    result = model.transcribe(AUDIO, "en", vad=False)
    assert result.text == tokenizer.decode(text).strip()
    assert [segment.text for segment in result.segments] == [" a", "你 b"]


def script(model, monkeypatch, say):
    """In place of the network: `say` gives the tokens for a window's samples, evenly spread."""

    def launch(method, pool, windows):
        rows = [[*x.prompt, *say(x.samples.dense().ravel()), *[END] * 448][:448] for x in windows]
        return lambda: [Answer(row, -1.0, 0.0, [[1, 0, 0]], None, 0) for row in rows]

    def align(items):
        counts = [(len(item.tokens) - item.first, item.frames) for item in items]
        return lambda: [Alignment([n * k // m for n in range(m + 1)], [1] * m) for m, k in counts]

    monkeypatch.setattr(model._programs, "launch", launch)
    monkeypatch.setattr(model._programs, "align", align)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "activation_function", "mish"),
        ("config.json", "decoder_layers", "4"),
        ("config.json", "max_source_positions", 750),
        ("config.json", "decoder_attention_heads", 3),
        ("config.json", "median_filter_width", 4),
        (GENERATION, "language", "klingon"),
        (GENERATION, "task", "summarise"),
        (GENERATION, "eos_token_id", [END, 5]),
        (GENERATION, "forced_decoder_ids", [[1, EN], [2, TRANSCRIBE], [3, 40]]),
        (GENERATION, "condition_on_prev_tokens", True),
        (GENERATION, "no_repeat_ngram_size", 3),
        (GENERATION, "suppress_tokens", [10**9]),
        (GENERATION, "lang_to_id", {"<|en|>": 10**6}),
        (GENERATION, "length_penalty", 2.0),
        ("preprocessor_config.json", "hop_length", 80),
        ("preprocessor_config.json", "feature_size", 128),
        ("processor_config.json", "feature_extractor", {"sampling_rate": 8000}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(folder, file, name, value):
    edit(folder / file, **{name: value})
    with pytest.raises(lg.FileError, match=f"{file}: .*{name}"):
        transcribe(folder, beam_size=2)


def test_whisper_tiny_with_a_vocab_and_merges_gives_the_text_of_transformers(tmp_path, cpu):
    checkpoint = Checkpoint(WHISPER)
    for name in ("config.json", GENERATION, "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(checkpoint.path(name).absolute())
    model = checkpoint.settings("tokenizer.json").values["model"]
    merges = (x if isinstance(x, str) else " ".join(x) for x in model["merges"])
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]))
    result = Whisper.load(tmp_path).transcribe(AUDIO, "en", timestamps=False)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert result.text == theirs.decode(result.segments[0].tokens).strip() == SAMPLE_TEXT


@pytest.mark.parametrize("marks", ["no timestamps", "one segment", "a segment a word"])
@pytest.mark.parametrize("letters", ["abcdefghijklmnopqrstuvwxyz", "கஙசஞடணதநபமயரலவழளறன"])
def test_no_word_is_lost_when_a_windows_text_is_longer_than_the_model_can_write(
    folder, monkeypatch, marks, letters
):
    """A word is half a second of one level, before as long a pause. The level says which word."""
    choose, tokenizer, stamp = np.random.default_rng(0).choice, make_tokenizer(), NO_TIMESTAMPS + 1
    words = [" " + "".join(choose(list(letters), 16)) for _ in range(45)]
    audio = np.repeat([[(n + 1) / 100, 0] for n in range(45)], 8000).astype(np.float32)
    audio[1::2] *= -1

    def say(samples):
        starts = np.flatnonzero(np.diff(abs(samples), prepend=0) > 0)
        said = [(n // 320, tokenizer.encode(words[round(samples[n] * 100) - 1])) for n in starts]
        if marks == "a segment a word":
            return [x for frame, ids in said for x in (stamp + frame, *ids, stamp + frame + 25)]
        text = [x for _, ids in said for x in ids]
        return text if marks == "no timestamps" else [stamp, *text, stamp + samples.size // 320]

    model = Whisper.load(folder, device="reference")
    script(model, monkeypatch, say)
    # Each length of prompt moves the place in a segment at which the text is cut.
    for length in range(0, 20, 1 if marks == "a segment a word" else 10):
        options = {"timestamps": marks != "no timestamps", "initial_prompt": "a" * length}
        assert model.transcribe(audio, "en", vad=False, **options).text == "".join(words).strip()


def test_a_character_across_a_timestamp_is_whole_in_the_words(folder, monkeypatch):
    tokenizer, stamp = make_tokenizer(), NO_TIMESTAMPS + 1
    ids = tokenizer.encode(" un café noir")
    tokens = [stamp, *ids[:8], stamp + 20, stamp + 20, *ids[8:], stamp + 50]
    assert tokenizer.decode(ids[:8]).endswith("\ufffd")
    model = Whisper.load(folder, device="reference")
    script(model, monkeypatch, lambda _: tokens)
    segments = model.transcribe(AUDIO[:32000], "fr", word_timestamps=True, vad=False).segments
    words = ["".join(word.text for word in x.words) for x in segments]
    assert (words, "".join(words)) == ([x.text for x in segments], tokenizer.decode(ids))
