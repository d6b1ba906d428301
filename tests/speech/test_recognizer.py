"""The public names: `Recognizer`, `VoiceActivity`, and the options that every family has."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import legato as lg
from legato.models import Recognizer, VoiceActivity, Whisper, voice_activity
from legato.speech.pipeline import Batching
from tests.speech.voices import RATE, Clip, channels, joined, noise, placed, said, words
from tests.support import SAMPLE, SAMPLE_TEXT, WHISPER, run_python

CLIPS = said("en-us")
DETECTOR = "onnx-community/pyannote-segmentation-3.0"


def test_a_recognizer_is_the_family_that_its_config_names(cpu_asr, tmp_path):
    assert isinstance(cpu_asr, Whisper) and isinstance(cpu_asr, Recognizer)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(lg.FileError, match=r"it is a bert; the recognisers are .*whisper"):
        Recognizer.load(tmp_path)


def test_segments_are_those_of_the_transcript(asr):
    audio = joined(CLIPS[:9], pause=0.5)
    assert list(asr.segments(audio, "en")) == asr.transcribe(audio, "en").segments
    with pytest.raises(FileNotFoundError):
        next(asr.segments("gone.wav"))


def test_the_detector_gives_the_seconds_of_speech_in_any_channel(compiled_device):
    left, right = (
        placed(noise(130, 0.002, n), (second, CLIPS[2])) for n, second in enumerate((3, 119))
    )
    found = VoiceActivity.load()(channels(left, right))
    end = CLIPS[2].seconds - 0.35  # espeak-ng ends on a pause.
    np.testing.assert_allclose(found, [(3, 3 + end), (119, 119 + end)], atol=0.25)
    assert VoiceActivity.load()(np.zeros(0)) == VoiceActivity.load()(np.zeros(RATE)) == []


def test_a_folder_or_a_loaded_detector_can_be_given(cpu_asr, tmp_path):
    shutil.copyfile(VoiceActivity.load()._path, tmp_path / "model.onnx")
    audio = placed(noise(20, 0.002), (15, CLIPS[1]))
    for vad in (tmp_path, str(tmp_path / "model.onnx"), VoiceActivity.load(tmp_path)):
        assert [round(x.start) for x in cpu_asr.transcribe(audio, vad=vad).segments] == [15]


def test_a_detector_that_was_named_must_be_there(cpu_asr, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"it has no onnx/model\.onnx or model\.onnx"):
        cpu_asr.transcribe(SAMPLE, vad=tmp_path)
    (tmp_path / "model.onnx").write_text("not a model")
    monkeypatch.setenv("LEGATO_VAD_MODEL", str(tmp_path))
    with pytest.raises(lg.FileError, match=r"model\.onnx"):
        cpu_asr.transcribe(SAMPLE)


def test_offline_it_transcribes_and_says_once_how_to_bring_the_detector(tmp_path):
    audio = placed(noise(75, 0.001), (1, CLIPS[0]), (28, CLIPS[2]), (70, CLIPS[3]))
    soundfile.write(tmp_path / "a.wav", audio, RATE)
    folder = (
        voice_activity.hub_file(WHISPER, "config.json").parent if "openai/" in WHISPER else WHISPER
    )
    options = ["--model", folder, "--format", "json", "--device", "cpu"]
    done = run_python(
        *("-m", "legato", "transcribe", tmp_path / "a.wav", SAMPLE, *options),
        HF_HUB_OFFLINE=1,
        HF_HUB_CACHE=tmp_path / "hub",
        LEGATO_VAD_MODEL="",
    )
    assert done.returncode == 0 and done.stderr.count("\n") == 1
    assert DETECTOR in done.stderr and "LEGATO_VAD_MODEL" in done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    assert [round(segment["start"]) for segment in first["segments"]] == [1, 28, 70]
    assert second["text"] == SAMPLE_TEXT


def test_without_onnx_the_warning_names_the_extra_and_not_the_network():
    code = (
        "import sys; sys.modules['onnx'] = None;"
        "from legato.models.voice_activity import detector_for; print(detector_for(True, 'cpu'))"
    )
    done = run_python("-c", code)
    assert done.stdout == "None\n"
    assert "its extra" in done.stderr and "network" not in done.stderr


def test_hotwords_spell_a_name_in_every_chunk(cpu_asr):
    name = Clip(CLIPS[6].samples, "neighbour")
    audio = joined([name, *CLIPS[2:6], *CLIPS[7:9], name, CLIPS[0]], pause=0.8)
    plain, told = (cpu_asr.transcribe(audio, hotwords=x) for x in ((), ["Our neighbour", "colour"]))
    assert [words(x.text).count("neighbour") for x in (plain, told)] == [0, 2]
    assert "colour" not in told.text


def test_laughter_does_not_drown_the_sentence_after_it(cpu_asr):
    result = cpu_asr.transcribe(joined([CLIPS[-1], CLIPS[-1], CLIPS[4]], pause=0.5))
    assert words(result.text)[:7] == words(CLIPS[4].text)[:7]
    assert result.segments[0].start == pytest.approx(2 * CLIPS[-1].seconds + 1, abs=0.3)


def test_the_prompt_leads_to_the_first_speech_even_after_a_false_start(cpu_asr):
    audio = placed(np.zeros(400 * RATE, "f"), (0, CLIPS[-1]), (390, CLIPS[6]))
    result = cpu_asr.transcribe(
        audio, initial_prompt="Our neighbour is kind. Our neighbour is old."
    )
    assert "neighbour" in words(result.text)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channels": "left"}, ValueError, "channels must be one of 'auto', 'mix', 'each'"),
        ({"vad": 0.5}, TypeError, "vad must be True, False"),
        ({"hotwords": [3]}, TypeError, "hotwords must be a list of strings"),
        ({"hotwords": [f"w{n}" for n in range(10**5)]}, ValueError, "limit of 223 tokens"),
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"chunk_seconds": 5}, TypeError, "Whisper has no option 'chunk_seconds'"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_option_is_an_error_at_the_call(cpu_asr, options, error, message):
    with pytest.raises(error, match=message) as caught:
        cpu_asr.segments("gone.wav", **options)
    assert isinstance(caught.value, lg.Error)


def test_the_default_batch_fits_half_of_the_free_memory(compiled_device):
    free = lg.extend.free_memory()
    sizes = [Batching(compiled_device, None, need).size for need in (1, free // 12, 2 * free)]
    assert sizes == [8 if compiled_device == "cpu" else 64, 4, 1]
