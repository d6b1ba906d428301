import pytest

import legato as lg
from tests.support import SAMPLE, SAMPLE_TEXT, WHISPER, run_python


def legato(*arguments, **environment):
    return run_python("-m", "legato", *arguments, **environment)


def test_transcribe_prints_the_sentence(compiled_device):
    done = legato("transcribe", SAMPLE, "--model", WHISPER, "--device", compiled_device)
    assert (done.returncode, done.stdout) == (0, SAMPLE_TEXT + "\n")


def test_one_bad_file_is_reported_and_the_others_go_on():
    done = legato("transcribe", "gone.wav", SAMPLE, "--model", WHISPER, "--device", "cpu")
    assert done.returncode == 1
    assert done.stdout.startswith(f"{SAMPLE}: Today is")
    assert "legato: error: gone.wav: no such file\n" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.flac"], "gone.flac: no such file"),
        ([__file__], "cannot be read as audio"),
        (
            [SAMPLE, "--model", "nobody/no-such-model"],
            "cannot load the model 'nobody/no-such-model'",
        ),
        ([SAMPLE, "--model", "./no/such/folder"], "no such folder"),
        ([SAMPLE, "--model", "~nobody9/model"], "no such folder"),
        (
            [SAMPLE, "--model", WHISPER, "--dtype", "fp16"],
            "runs in float32, float16, bfloat16, not fp16",
        ),
        ([SAMPLE, "--device", "cuda"], "cannot use cuda:0: no NVIDIA GPU was found"),
        ([SAMPLE, "--device", "tpu"], "unknown device 'tpu'"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(arguments, message):
    done = legato("transcribe", *arguments, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE=1)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert line.startswith("legato: error: ")
    assert message in line


def test_the_version_is_that_of_the_package(command):
    assert command("--version") == (0, f"legato {lg.__version__}\n", "")


def test_doctor_runs_a_program(compiled_device):
    done = legato("doctor", "--device", compiled_device)
    assert done.returncode == 0
    assert done.stdout.endswith(
        f"ok  device     {compiled_device} compiled and ran a test program\n"
    )


def test_doctor_gives_the_cure_and_fails_if_the_device_does():
    done = legato("doctor", "--device", "cuda", CUDA_VISIBLE_DEVICES="", CC="no-such-compiler")
    assert done.returncode == 1
    assert "install gcc or clang" in done.stdout
    assert 'use the device "cpu"' in done.stdout
