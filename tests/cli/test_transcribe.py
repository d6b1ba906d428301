"""`legato transcribe` on collections."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import soundfile

from legato.cli import outputs, transcribing
from tests.models.test_whisper import load
from tests.support import ROOT, SAMPLE, SAMPLE_TEXT, WHISPER, environment_with

WEATHER = ROOT / "tests" / "data" / "weather.flac"


@pytest.fixture
def transcribe(command, cpu, monkeypatch):
    """The command, with a model that is loaded already."""
    model = load(cpu)
    monkeypatch.setattr(transcribing.Whisper, "load", lambda *_: model)
    return lambda *arguments: command("transcribe", *map(str, arguments))


def put(name, source=None):
    """A copy of `source`, or else a recording too short to take any time."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if source:
        shutil.copyfile(source, name)
    else:
        with open(name, "wb") as file:
            soundfile.write(file, [0.0], 8000, format="WAV")


def written(folder="out"):
    files = (x for x in Path(folder).rglob("*") if x.is_file() and x.name != ".legato.jsonl")
    return {str(x.relative_to(folder)): x.read_text() for x in files}


def test_a_folder_is_mirrored_a_bad_file_is_reported_and_a_rerun_does_only_that(transcribe):
    put("in/é b/Talk 1.FLAC", SAMPLE)
    put("in/other/Talk 1.FLAC", WEATHER)
    for name in ("in/bad.wav", "in/._junk.wav", "in/notes.txt"):
        Path(name).write_text("not audio")
    os.symlink("..", "in/other/loop")
    status, out, errors = transcribe("in", "--output-dir", "out")
    assert (status, out, errors.count("\n")) == (1, "", 1) and "in/bad.wav" in errors
    texts = written()
    assert texts.keys() == {"é b/Talk 1.txt", "other/Talk 1.txt"}
    assert texts["é b/Talk 1.txt"] == SAMPLE_TEXT + "\n" and "morning" in texts["other/Talk 1.txt"]

    Path("out/é b/Talk 1.txt").write_text("corrected")
    put("in/bad.wav")
    assert transcribe("in", "--output-dir", "out") == (
        0,
        "",
        "legato: 2 of 3 are finished already\n",
    )
    assert written() == texts | {"é b/Talk 1.txt": "corrected", "bad.txt": "\n"}


def test_equal_names_never_collide_even_across_runs(transcribe):
    for name in ("a/x.wav", "a/x.mp3", "b/x.wav", "c/X.wav"):
        put(name)
    put("out/x.mp3.txt", __file__)
    for _ in range(2):
        for folder in "abc":
            assert transcribe(folder, "--output-dir", "out")[0] == 0
        assert written().keys() == {"x.txt", "x.wav.txt", "x.wav.2.txt", "X.wav.3.txt", "x.mp3.txt"}
    assert written()["x.mp3.txt"] == Path(__file__).read_text()


def test_a_changed_file_changed_options_or_a_lost_transcript_are_done_again(transcribe):
    put("x.wav")
    other = "legato: 1 of 1 had another model or other options, and are done again\n"
    transcribe("x.wav", "--output-dir", "out")
    for change, options, told in (
        (lambda: os.utime("x.wav", (1, 1)), [], ""),
        (lambda: os.remove("out/x.txt"), [], ""),
        (lambda: None, ["--language", "en"], other),
    ):
        change()
        with open("out/.legato.jsonl", "a") as ledger:
            ledger.write('\n{"source": "cut sh')
        assert transcribe("x.wav", "--output-dir", "out", *options) == (0, "", told)
        assert written() == {"x.txt": "\n"}
    Path("out/x.txt").write_text("corrected")
    transcribe("x.wav", "--output-dir", "out")
    assert written() == {"x.txt": "corrected", "x.wav.txt": "\n"}


def test_another_recording_at_the_same_path_or_a_translation_replaces_nothing(transcribe):
    put("x.wav", SAMPLE)
    transcribe("x.wav", "--output-dir", "out")
    put("x.wav")
    _, _, told = transcribe("x.wav", "--output-dir", "out")
    assert told == "legato: out/x.txt is kept, and the new transcript is x.wav.txt\n"
    transcribe("x.wav", "--output-dir", "out", "--task", "translate")
    assert written() == {"x.txt": SAMPLE_TEXT + "\n", "x.wav.txt": "\n", "x.wav.2.txt": "\n"}
    assert "1 of 1 are finished" in transcribe("x.wav", "--output-dir", "out")[2]


def test_a_failed_write_leaves_no_part_of_a_file(transcribe, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    put("x.wav")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        status, _, errors = transcribe("x.wav", "--output-dir", "out")
    assert (status, written()) == (1, {}) and "no space left" in errors
    assert (transcribe("x.wav", "--output-dir", "out")[0], written()) == (0, {"x.txt": "\n"})


def test_formats_on_standard_output(transcribe):
    odd = os.fsdecode(b"caf\xe9.wav")
    put(odd)
    _, out, _ = transcribe(SAMPLE, odd, "--format", "json", "--word-timestamps")
    first, second = map(json.loads, out.splitlines())
    assert (first["file"], second["file"]) == (str(SAMPLE), "caf\ufffd.wav")
    assert first["segments"][0]["words"][0]["text"] == " Today"
    assert transcribe(odd, "--format", "vtt") == (0, "WEBVTT\n\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.wav", "x.wav", "--format", "srt"], "needs --output-dir"),
        (["x.wav", "--word-timestamps"], "needs --format json"),
        (["x.wav", "--workers", 2], "needs --ray"),
        (["x.wav", "--language", "english"], "unknown language"),
        (["x.wav", "--initial-prompt", "caf\udce9"], "not valid Unicode"),
        (["x.wav", "--output-dir", "x.wav"], "cannot write to x.wav"),
        (["x.wav", "--output-dir", "busy"], "another legato transcribe"),
        (["busy"], "no audio or video files"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, transcribe):
    put("x.wav")
    with outputs.Outputs(Path("busy"), "txt", {}, [Path()]):
        status, out, errors = transcribe(*arguments)
    assert (status, out, errors.count("\n")) == (1, "", 1) and message in errors


def test_a_terminal_shows_a_bar_and_results_stay_on_standard_output(transcribe, monkeypatch):
    put("x.wav")
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with (
        open(screen, "rb", 0) as shown,
        open(terminal, "w") as errors,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", errors)
        assert transcribe("x.wav")[:2] == (0, "\n")
        assert b"0/1" in shown.read(10000)


def busy_workers(ancestor):
    """The Ray workers under a process that are in the middle of a batch, as their titles say."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process.pid] * ("_Actor)).submit" in " ".join(process.cmdline()))
    return found


def test_with_two_ray_workers_and_one_killed_each_file_gets_one_transcript(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    names = [f"{n % 2}/{n // 2}" for n in range(10)]
    for name in names:
        put(f"in/{name}.flac", SAMPLE)
    Path("in/z.wav").write_text("not audio")
    options = ["--ray", "local", "--workers", "2", "--batch-size", "1", "--device", "cpu"]
    arguments = ["transcribe", "in", "--model", WHISPER, "--output-dir", "out", *options]
    command, environment = [sys.executable, "-m", "legato", *arguments], environment_with()
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (
                Path("out").exists()
                and written()
                and len(workers := busy_workers(process.pid)) == 2
            ):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            os.kill(workers[0], signal.SIGKILL)
            assert len(written()) < len(names) - 1
            errors = process.communicate(timeout=300)[1]
        finally:
            process.terminate()
    assert process.returncode == 1 and errors.count("legato: ") == 1 and "z.wav" in errors
    assert written() == {f"{name}.txt": SAMPLE_TEXT + "\n" for name in names}
    lines = map(json.loads, Path("out/.legato.jsonl").read_text().split("\n")[1:])
    assert sorted(line["output"] for line in lines if line["made_with"]) == sorted(written())
