"""The package works once installed, away from the repository. These download its dependencies,
and so also find a new release of one that breaks it.
"""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, SAMPLE, SAMPLE_TEXT, WHISPER


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.mark.skipif(os.path.isdir(WHISPER), reason="a machine with no network cannot install")
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_legato_transcribes_from_another_folder(source, tmp_path):
    requirement = f"legato[models] @ git+file://localhost{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        requirement = f"{next(tmp_path.glob('*.whl'))}[models]"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--no-compile", requirement, cwd=tmp_path)
    assert (
        run("env/bin/legato", "transcribe", SAMPLE, "--model", WHISPER, cwd=tmp_path)
        == SAMPLE_TEXT + "\n"
    )
