"""`legato transcribe` on collections."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from legato.cli.transcription import output_folder
from legato.models import Whisper
from tests.cli.support import WEATHER, put, written
from tests.ffmpeg import ffmpeg, needs_ffmpeg
from tests.support import SAMPLE, SAMPLE_TEXT, WHISPER, environment_with


def test_a_folder_is_mirrored_a_bad_file_is_reported_and_a_rerun_does_only_that(transcribe):
    put("in/é b/Talk 1.FLAC", SAMPLE)
    put("in/other/Talk 1.FLAC", WEATHER)
    for name in ("in/bad.wav", "in/._junk.wav", "in/notes.txt"):
        Path(name).write_text("not audio")
    os.symlink("..", "in/other/loop")
    status, out, errors = transcribe("in", "--output-dir", "out")
    assert (status, out, errors.count("error")) == (1, "", 1) and "in/bad.wav" in errors
    soundless = "legato: 1 file held no sound: in/notes.txt\n"
    assert errors.count("\n") == 2 and errors.endswith(soundless)
    texts = written()
    assert texts.keys() == {"é b/Talk 1.txt", "other/Talk 1.txt"}
    assert texts["é b/Talk 1.txt"] == SAMPLE_TEXT + "\n" and "morning" in texts["other/Talk 1.txt"]

    Path("out/é b/Talk 1.txt").write_text("corrected")
    put("in/bad.wav")
    assert transcribe("in", "--output-dir", "out") == (
        0,
        "",
        "legato: 2 of 3 are finished already\n" + soundless,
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
        (lambda: None, ["--language", "en", "--quantize", "int8"], other),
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


@needs_ffmpeg
def test_every_file_with_sound_is_transcribed_and_one_line_counts_the_rest(transcribe):
    put("in/REC0001")
    put("in/.hidden.wav")
    put("in/.Trash/old.wav")
    ffmpeg("-i", SAMPLE, "-f", "mp4", "in/a.m4p")
    ffmpeg("-i", SAMPLE, "-t", 0.05, "-ar", 8000, "in/a.gsm")
    ffmpeg("-f", "lavfi", "-i", "color=s=16x16:d=1", "in/silent.mp4")
    Path("in/REC0002").write_bytes(Path("in/a.m4p").read_bytes()[:9000])
    Path("in/list.m3u").write_text("a.gsm\n")
    Path("in/notes").write_text("Good morning.\n")
    os.mkfifo("in/pipe.wav")
    # The transcripts lie among the recordings, and a second run must not count them.
    for _ in range(2):
        status, _, errors = transcribe("in", "--output-dir", "in")
        *_, error, soundless, hidden = errors.splitlines()
        assert (status, errors.count("error")) == (1, 1) and "REC0002: cannot be read" in error
        assert soundless == "legato: 4 files held no sound: in/list.m3u, in/notes, in/pipe.wav, ..."
        assert hidden == "legato: 1 hidden folder was left out: in/.Trash"
        texts = {x.name: x.read_text() for x in Path("in").glob("*.txt")}
        empty = dict.fromkeys(["REC0001.txt", ".hidden.txt", "a.txt"], "\n")
        assert texts == empty | {"a.m4p.txt": SAMPLE_TEXT + "\n"}
    assert errors.startswith("legato: 4 of 6 are finished already\n")


def test_a_name_stays_on_its_line_and_cannot_steer_the_terminal(transcribe):
    put("a  b\n\x1b[2J\udce9.wav")
    assert transcribe("a  b\n\x1b[2J\udce9.wav", "c  \r.wav") == (
        1,
        "a  b\\n\\x1b[2J\\xe9.wav: \n",
        "legato: error: c  \\r.wav: no such file\n",
    )


@pytest.mark.parametrize("problem", ["no space left on device", "broken pipe"])
def test_standard_output_that_takes_no_more_is_one_error(problem, transcribe, monkeypatch):
    for name in "abc":
        put(f"in/{name}.wav")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe if "pipe" in problem else full)
        status, _, errors = transcribe("in")
    assert (status, errors) == (1, f"legato: error: cannot write to standard output: {problem}\n")


def test_options_that_are_not_given_are_left_to_the_checkpoint(transcribe, monkeypatch):
    def spy(self, *arguments, **options):
        seen.append([options.get(name) for name in ("language", "task", "beam_size")])
        return real(self, *arguments, **options)

    seen, real = [], Whisper.transcribe_many
    monkeypatch.setattr(Whisper, "transcribe_many", spy)
    put("x.wav")
    transcribe("x.wav")
    transcribe("x.wav", "--language", "de", "--task", "transcribe", "--beam-size", 1)
    assert seen == [[None, None, None], ["de", "transcribe", 1]]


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
        (["x.wav", "--language", "klingon"], "unknown language"),
        (["x.wav", "--initial-prompt", "caf\udce9"], "not valid Unicode"),
        (["x.wav", "--output-dir", "x.wav"], "cannot write to x.wav"),
        (["x.wav", "--output-dir", "busy"], "another legato transcribe"),
        (["busy"], "no audio or video files"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, transcribe):
    put("x.wav")
    with output_folder.Outputs(Path("busy"), "txt", None, {}, [Path()]):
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
            found += [process.pid] * ("_Actor.transcribe" in " ".join(process.cmdline()))
    return found


@pytest.mark.slow
def test_with_two_ray_workers_and_one_killed_each_file_gets_one_transcript(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    names = [f"{n % 2}/{n // 2}" for n in range(8)]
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


DIES_ON_POISON = """
import os, sys
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("poison.wav"):
        with open(os.environ["TRIES"], "a") as tries:
            tries.write("x")
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


def test_a_file_that_kills_ray_workers_gets_three_tries_and_the_rest_finish(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    for name in ("a", "poison", "z"):
        put(f"in/{name}.wav")
    Path("in/list.m3u").write_text("a.wav\n")
    Path("sitecustomize.py").write_text(DIES_ON_POISON)
    environment = environment_with(TRIES=tmp_path / "tries")
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    options = ["--model", WHISPER, "--output-dir", "out", "--ray", "local", "--device", "cpu"]
    command = [sys.executable, "-m", "legato", "transcribe", "in", "--workers", "1", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert [line for line in done.stderr.splitlines() if line.startswith("legato")] == [
        "legato: error: in/poison.wav: each of the 3 Ray workers that were given it died",
        "legato: 1 file held no sound: in/list.m3u",
    ]
    assert (done.returncode, Path("tries").read_text()) == (1, "xxx")
    assert written() == {"a.txt": "\n", "z.txt": "\n"}
