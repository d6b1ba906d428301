"""The flags of `legato transcribe` that choose a model, and what is heard and written."""

import inspect
import json

import pytest
import soundfile

from legato.cli.commands import transcribe as module
from legato.models import Recognizer, Transcript, Whisper
from tests.cli.support import put
from tests.speech.voices import RATE, channels, said
from tests.support import SAMPLE


def test_every_option_has_a_flag():
    functions = Whisper._decoder, Recognizer._events, Transcript.format
    options = {name for function in functions for name in inspect.signature(function).parameters}
    flags = inspect.signature(module.transcribe).parameters.keys()
    assert options - flags == {"self", "audios", "options", "kind", "progress"}


@pytest.mark.parametrize(
    ("has_gpu", "flags", "name"),
    [
        (False, [], "small"),
        (True, [], "large-v3-turbo"),
        (True, ["--task", "translate"], "large-v3"),
    ],
)
def test_the_default_model_suits_the_device_and_is_named(
    has_gpu, flags, name, command, transcribe, monkeypatch
):
    asked, load = [], Recognizer.load
    monkeypatch.setattr(module, "_has_gpu", lambda *_: has_gpu)
    monkeypatch.setattr(Recognizer, "load", lambda name, *_, **__: asked.append(name) or load())
    put("x.wav")
    status, _, errors = command("transcribe", "x.wav", *flags)
    assert (status, asked) == (0, [f"openai/whisper-{name}"])
    assert errors == f"legato: using openai/whisper-{name}; --model names another\n"


def test_flags_reach_the_model_and_the_subtitles(transcribe):
    first, second = said("en-us")[6], said("en-us")[3]
    soundfile.write("x.wav", channels(first.samples, second.samples).T, RATE)
    flags = "--format srt --max-line-width 24 --max-lines 1 --temperature 0,0.5 --hotwords"
    status, text, _ = transcribe("x.wav", *flags.split(), "Our neighbour, colour")
    lines = [block.split("\n", 2)[2] for block in text.split("\n\n")[:-1]]
    assert status == 0 and "neighbour" in text
    assert {line[:7] for line in lines} == {"[ch 0] ", "[ch 1] "} and max(map(len, lines)) <= 24

    flags = "--format json --channels each --no-vad --no-timestamps --max-tokens 3"
    segments = json.loads(transcribe("x.wav", *flags.split())[1])["segments"]
    assert sorted((x["channel"], len(x["tokens"])) for x in segments) == [(0, 3), (1, 3)]


@pytest.mark.parametrize("flags", ["--no-vad", "--channels mix", "--hotwords a", "--max-lines 1"])
def test_a_rerun_with_another_flag_makes_the_transcript_again(transcribe, flags):
    put("x.wav")
    usual = "x.wav", "--output-dir", "out", "--format", "vtt"
    told = [transcribe(*usual, *x.split())[2] for x in ("", flags, flags, "")]
    assert ["done again" in x for x in told] == [False, True, False, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature warm", "--temperature must be numbers"),
        ("--temperature 0,-1", "--temperature must be numbers"),
        ("--max-lines 1", "--max-lines needs --format srt or vtt"),
        ("--format srt --max-seconds 0", "max_seconds must be"),
        ("--no-vad --vad-model here", "--vad-model has no use"),
        ("--vad-model .", "it has no onnx/model.onnx"),
    ],
)
def test_a_bad_flag_is_one_error(transcribe, flags, message):
    status, text, errors = transcribe(SAMPLE, *flags.split())
    assert (status, text, errors.count("\n")) == (1, "", 1) and message in errors
