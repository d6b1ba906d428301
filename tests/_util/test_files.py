import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato as lg
from legato._util import files
from tests.support import environment_with

PAUSED_SAVE = """
import os, sys, numpy, legato
def pause(descriptor):
    print(flush=True)
    sys.stdin.readline()
os.fsync = pause
legato.save_arrays(sys.argv[1], numpy.arange(3))
"""


@pytest.fixture
def paused_save(tmp_path):
    """Another process, in the middle of saving to the folder."""
    command = [sys.executable, "-c", PAUSED_SAVE, tmp_path / "theirs"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment_with(), **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield process


def test_a_save_removes_the_draft_of_a_killed_process(paused_save, tmp_path):
    lg.save_arrays(tmp_path / "ours", 1)
    (tmp_path / ".legato-notes").mkdir()
    paused_save.kill()
    paused_save.wait()
    assert len(os.listdir(tmp_path)) == 3
    lg.save_arrays(tmp_path / "ours", 2)
    assert sorted(os.listdir(tmp_path)) == [".legato-notes", "ours"]


def test_a_save_leaves_the_draft_of_a_live_process(paused_save, tmp_path):
    lg.save_arrays(tmp_path / "ours", 1)
    paused_save.communicate(b"\n", timeout=120)
    assert np.asarray(lg.load_arrays(tmp_path / "theirs")).tolist() == [0, 1, 2]
    assert sorted(os.listdir(tmp_path)) == ["ours", "theirs"]


def write(path):
    with files.replacing(path) as draft:
        draft.write_text(path.name)


def test_writers_that_sweep_one_folder_at_once_all_succeed(tmp_path):
    names = [str(n) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, (tmp_path / name for name in names)))
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {name: name for name in names}


def test_a_large_folder_is_not_listed_for_every_write(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda x: listings.append(x) or ["name"] * 50000)
    for n in range(20):
        write(tmp_path / str(n))
    assert listings == [tmp_path]


def test_the_copy_of_a_pipe_never_has_a_name(tmp_path):
    command = [sys.executable, "-c", "import legato; legato.audio.load('/dev/stdin')"]
    environment = environment_with(TMPDIR=tmp_path)
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        # More than a pipe holds, so the copy has begun.
        process.stdin.write(bytes(1 << 20))
        process.stdin.flush()
        process.kill()
    assert os.listdir(tmp_path) == []
