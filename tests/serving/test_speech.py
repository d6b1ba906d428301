"""`/v1/audio`, through OpenAI's client, against the Python API."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import audio as types

from legato.serving.settings import Limits
from legato.serving.speech.uploads import Upload
from tests.models.tiny_speech import sound
from tests.serving.support import RATE, encoded, on_a_thread, strictly, until
from tests.speech.voices import noise, placed, said
from tests.support import SAMPLE, SAMPLE_TEXT

ENGLISH = said("en-us")
LONG = placed(noise(130, 0.002), (1, ENGLISH[0]), (70, ENGLISH[2]), (125, ENGLISH[4]))


@pytest.fixture
def expected(models, tmp_path):
    def transcribe(file, model="whisper", **options):
        (tmp_path / file[0]).write_bytes(file[1])
        return models[model].transcribe(tmp_path / file[0], **options)

    return transcribe


def test_each_format_is_the_python_apis(client, models):
    def get(form):
        return client.audio.transcriptions.create(
            file=SAMPLE, model="whisper-1", response_format=form
        )

    wanted = models["whisper"].transcribe(SAMPLE)
    assert get("json").text == wanted.text == SAMPLE_TEXT
    assert [get(x) for x in ("text", "srt", "vtt")] == list(
        map(wanted.format, ("txt", "srt", "vtt"))
    )
    verbose = strictly(types.TranscriptionVerbose, get("verbose_json").to_dict())
    assert (verbose.language, verbose.duration, verbose.words) == ("en", wanted.duration, None)
    assert [(x.start, x.end, x.text, x.tokens) for x in verbose.segments] == [
        (x.start, x.end, x.text, x.tokens) for x in wanted.segments
    ]


@pytest.mark.parametrize("model", ["whisper", "parakeet"])
def test_words_have_the_python_apis_times_in_a_long_stereo_file(client, expected, model):
    file = encoded(np.stack([LONG, LONG]), "FLAC")
    found = client.audio.transcriptions.create(
        file=file,
        model=model,
        language="en",
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    wanted = expected(file, model, language="en", word_timestamps=True)
    words = [(x.text.strip(), x.start, x.end) for y in wanted.segments for x in y.words]
    assert [(x.word, x.start, x.end) for x in found.words] == words and words[-1][1] > 125
    assert [x.text for x in found.segments] == [x.text for x in wanted.segments]


def test_a_stream_adds_up_to_the_transcript(client, expected):
    file = encoded(LONG)
    *deltas, done = client.audio.transcriptions.create(file=file, model="whisper", stream=True)
    assert len(deltas) == 3 and {x.type for x in deltas} == {"transcript.text.delta"}
    assert "".join(x.delta for x in deltas) == done.text == expected(file).text


def test_a_translation_and_hints_reach_the_model(client, expected):
    file = encoded(said("de")[0].samples)
    found = client.audio.translations.create(file=file, model="whisper")
    assert found.text == expected(file, task="translate").text != expected(file).text
    hints = {"prompt": "ALLES GROSS.", "keywords": ["Gartenn"], "language": "de"}
    found = client.audio.transcriptions.create(file=file, model="whisper", **hints)
    options = {"initial_prompt": "ALLES GROSS.", "hotwords": ["Gartenn"], "language": "de"}
    assert found.text == expected(file, **options).text != expected(file).text


def test_requests_with_other_options_share_batches_and_get_their_own_text(
    client, expected, models, monkeypatch
):
    files = [encoded(sound(2.1 + n / 100, n)) for n in range(12)]
    wanted = [expected(x, "parakeet", vad=False).text for x in files]
    programs, sizes = models["parakeet"]._programs, []

    def launch(trie, pool, requests, real=programs.launch):
        sizes.append(len(requests))
        until(lambda: sum(sizes) + len(models["parakeet"]._batcher._waiting) > 4)
        return real(trie, pool, requests)

    def get(n):
        options = {"language": ["en", "de"][n % 2], "extra_body": {"vad_filter": False}}
        return client.audio.transcriptions.create(file=files[n], model="parakeet", **options).text

    monkeypatch.setattr(programs, "launch", launch)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(get, range(12))) == wanted and len(set(wanted)) == 12
    assert max(sizes) > 2


def test_a_clip_passes_an_hour_whose_work_ends_when_its_client_leaves(client, served, models):
    hour = encoded(np.resize(ENGLISH[0].samples, 3600 * RATE), subtype="ULAW")
    create = client.audio.transcriptions.create
    with create(file=hour, model="parakeet", stream=True) as events:
        assert next(events).end < 120
        assert create(file=SAMPLE, model="parakeet").text
        assert served.metric("legato_requests_running") == 1
        before = served.metric('legato_audio_seconds_total{model="parakeet"}')
    until(lambda: not (models["parakeet"]._batcher._thread or served.service.running["http"]))
    assert served.metric('legato_audio_seconds_total{model="parakeet"}') == before


def test_clips_that_are_cancelled_within_a_round_are_not_heard(models, monkeypatch):
    asr, jobs, heard, told = models["parakeet"], [], [], []

    def launch(trie, pool, requests, real=asr._programs.launch):
        heard.append(len(requests))
        for job in jobs[1:]:
            job.cancel()
        return real(trie, pool, requests)

    monkeypatch.setattr(asr._programs, "launch", launch)
    with asr._batcher._lock:  # They are all in the first round.
        jobs += (asr.submit(sound(2, n), told.append, vad=False) for n in range(40))
    until(lambda: not asr._batcher._thread)
    assert len(heard) == 1 and heard[0] < 40
    assert told[-1].text == asr.transcribe(sound(2, 0), vad=False).text


def test_a_model_is_retrieved_by_any_name_that_finds_it(client):
    names = {"parakeet": "parakeet", "whisper-1": "whisper", "gpt-4o": "llama"}
    assert {x: client.models.retrieve(x).id for x in names} == names


def test_only_a_whole_plain_wav_passes_the_decoders_by():
    def uploaded(data):
        (file := tempfile.SpooledTemporaryFile(1 << 20)).write(data)  # noqa: SIM115
        return Upload(file, "a.wav", 3600)

    samples = sound(1.01, 0)
    plain = encoded(samples)[1]
    tagged = plain[:4] + (len(plain) + 4).to_bytes(4, "little") + plain[8:36]
    for data in (plain, tagged + b"LIST\4\0\0\0INFO" + plain[36:]):
        np.testing.assert_array_equal(uploaded(data).plain_samples(), uploaded(data).audio()[0])
    others = [
        *(encoded(samples, **x)[1] for x in ({"rate": 8000}, {"subtype": "FLOAT"})),
        *(encoded(samples, **x)[1] for x in ({"kind": "FLAC"}, {"endian": "BIG"})),
        encoded(np.stack([samples, samples]))[1],
        *(plain[:-100], plain + plain, plain[:40] + bytes(4) + plain[44:]),
    ]
    for data in others:
        assert (upload := uploaded(data)).plain_samples() is None
        assert upload.audio().size > RATE
    assert all(uploaded(plain[:n]).plain_samples() is None for n in range(46))


def test_a_file_that_is_cut_short_gives_what_it_has_and_says_so(client):
    name, data = encoded(np.concatenate([ENGLISH[0].samples] * 2))
    raw = client.audio.transcriptions.with_raw_response
    found = raw.create(file=(name, data[: len(data) // 2]), model="whisper")
    assert "winter" in found.parse().text
    assert "cut short" in found.headers["Legato-Warning"] == found.parse().warnings[0]


@pytest.mark.parametrize("samples", [np.zeros(0), np.zeros(RATE)], ids=["empty", "silent"])
def test_no_sound_is_no_text(client, samples):
    found = client.audio.transcriptions.create(
        file=encoded(samples), model="whisper", response_format="verbose_json"
    )
    assert (found.text, found.segments, found.duration) == ("", [], len(samples) / RATE)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("file", {"file": ("a.wav", b"")}),
        ("file", {"file": ("a.mp3", b"no audio" * 99)}),
        ("file", {"file": ("a.m3u8", f"#EXTM3U\n#EXTINF:3,\n{SAMPLE}\n#EXT-X-ENDLIST".encode())}),
        ("file", {"file": ("a.concat", f"ffconcat version 1.0\nfile '{SAMPLE}'".encode())}),
        ("file", {"file": encoded(np.full(RATE, np.nan), subtype="FLOAT")}),
        ("file", {"file": encoded(np.zeros((17, 100)))}),
        ("language", {"language": "klingon"}),
        ("languages", {"languages": ["en", "de"]}),
        ("languages", {"languages": ["en"], "language": "de"}),
        ("include", {"include": ["subtitles"], "response_format": "text"}),
        ("response_format", {"response_format": "diarized_json"}),
        ("include[0]", {"include": ["logprobs"]}),
        ("known_speaker_names", {"known_speaker_names": ["a"]}),
        ("chunking_strategy[threshold]", {"chunking_strategy": {"threshold": 0.1}}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        ("stream", {"stream": True, "response_format": "srt"}),
        ("temperature", {"temperature": float("nan")}),
        ("temperature", {"temperature": 0.5, "model": "parakeet"}),
        ("prompt", {"prompt": "Hello.", "model": "parakeet"}),
        ("model", {"model": "llama"}),
        ("url", {"extra_body": {"url": "file:///etc/passwd"}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, param, fields):
    with pytest.raises(openai.BadRequestError) as refused:
        client.audio.transcriptions.create(**{"file": SAMPLE, "model": "whisper", **fields})
    assert refused.value.param == param and param in refused.value.message


def test_a_request_names_neither_a_file_nor_a_model_to_load(served, client, folders):
    path = served.http("POST", "/v1/audio/transcriptions", data={"file": str(SAMPLE)})
    assert (path.status_code, path.json()["error"]["param"]) == (400, "file")
    for name in ("openai/whisper-base", str(folders["llama"].parent / "other")):
        with pytest.raises(openai.NotFoundError, match="this server has whisper, parakeet"):
            client.audio.transcriptions.create(file=SAMPLE, model=name)
    with pytest.raises(openai.BadRequestError, match="model: Parakeet has no option 'task'"):
        client.audio.translations.create(file=SAMPLE, model="parakeet")


@pytest.mark.parametrize(("limit", "seconds"), [(10, 11), (600, 7200)])
def test_audio_that_is_too_long_is_refused_before_a_model_hears_it(models, limit, seconds):
    file = encoded(np.zeros(seconds * 8000, np.int16), "FLAC", 8000)
    with on_a_thread(models, limits=Limits(audio_seconds=limit)) as server:
        create = server.client().audio.transcriptions.create
        with pytest.raises(openai.BadRequestError, match=f"over the limit of {limit} s"):
            create(file=file, model="parakeet", stream=True)
        assert create(file=encoded(np.zeros(limit * 8000), "FLAC", 8000), model="parakeet").usage
