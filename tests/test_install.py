"""The package works once installed, away from the repository. These download its dependencies."""

import subprocess
import sys

import pytest

from tests.support import ROOT, SAMPLE, SAMPLE_TEXT, WHISPER


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_legato_transcribes_from_another_folder(source, tmp_path):
    requirement = f"legato[models] @ git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        requirement = f"{next(tmp_path.glob('*.whl'))}[models]"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", requirement, cwd=tmp_path)
    assert (
        run("env/bin/legato", "transcribe", SAMPLE, "--model", WHISPER, cwd=tmp_path)
        == SAMPLE_TEXT + "\n"
    )
