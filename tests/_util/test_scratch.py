"""Temporary folders that are full, read-only or noexec, and those that a killed process left."""

import shutil
import subprocess
import sys

import pytest

from legato._util.scratch import remove_abandoned, scratch_folder
from tests.support import environment_with, run_python

SCRIPT = "import legato as lg; print(lg.jit(lambda x: x * 3 + 1)(2).item())"
# The second has room for a kernel's source, so that the compiler is what finds it full.
FAULTS = ["size=4k", "size=24k", "ro", "noexec"]


@pytest.fixture
def run_with_mounts(tmp_path):
    """Runs Python in a namespace of its own, with a tmpfs for TMPDIR and another for the cache."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    probe = [*unshare, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs mount namespaces")

    def run(temporary, cache, *arguments):
        folders = {"TMPDIR": tmp_path / "temporary", "LEGATO_CACHE_DIR": tmp_path / "cache"}
        script = "".join(
            f'mkdir "${name}" && mount -t tmpfs -o {options} none "${name}" && '
            for name, options in zip(folders, (temporary, cache), strict=True)
        )
        command = [*unshare, "sh", "-c", script + 'exec "$@"', "sh", sys.executable, *arguments]
        environment = environment_with(LEGATO_DEVICE="cpu", **folders)
        return subprocess.run(command, env=environment, text=True, capture_output=True, timeout=300)

    return run


@pytest.mark.parametrize(
    ("temporary", "cache"), [*((fault, "rw") for fault in FAULTS), ("rw", "size=4k,noexec")]
)
def test_one_usable_folder_of_the_two_is_enough(temporary, cache, run_with_mounts):
    done = run_with_mounts(temporary, cache, "-c", SCRIPT)
    assert (done.stdout, done.stderr) == ("7\n", "")


@pytest.mark.parametrize(
    ("temporary", "cache", "cause"),
    [("size=24k", "size=4k", "No space left"), ("noexec", "ro", "Read-only")],
)
def test_doctor_names_the_cure_if_neither_folder_is_usable(
    temporary, cache, cause, run_with_mounts
):
    done = run_with_mounts(temporary, cache, "-m", "legato", "doctor")
    *_, of_cache, of_device = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "")
    assert of_cache.startswith("no  cache") and cause in of_cache
    assert cause in of_device and "set TMPDIR or LEGATO_CACHE_DIR" in of_device


def test_what_a_process_killed_while_compiling_left_is_removed_by_the_next(tmp_path):
    temporary, compiler = tmp_path / "temporary", tmp_path / "cc"
    temporary.mkdir()
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.so*) mktemp; kill -9 $PPID; exit;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    settings = {"TMPDIR": temporary, "LEGATO_CACHE_DIR": tmp_path, "LEGATO_DEVICE": "cpu"}
    assert run_python("-c", SCRIPT, CC=compiler, **settings).returncode == -9
    assert list(temporary.iterdir())
    assert run_python("-c", SCRIPT, **settings).stdout == "7\n"
    assert not list(temporary.iterdir())


KILLED_AT_A_DRAFT = (
    "import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
)


def test_the_draft_of_a_cache_entry_does_not_outlive_the_next_start(tmp_path):
    settings = {"LEGATO_CACHE_DIR": tmp_path, "LEGATO_DEVICE": "cpu", "TMPDIR": tmp_path}
    assert run_python("-c", KILLED_AT_A_DRAFT + SCRIPT, **settings).returncode == -9
    left = set((tmp_path / "kernels").iterdir())
    assert run_python("-c", SCRIPT, **settings).stdout == "7\n"
    assert left and not left & set((tmp_path / "kernels").iterdir())


def test_a_folder_in_use_and_what_a_link_leads_to_are_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "legato-scratch-link").symlink_to("mine")
    with scratch_folder(tmp_path) as folder:
        remove_abandoned.__wrapped__(tmp_path)
        assert folder.exists()
    assert not folder.exists() and not list((tmp_path / "mine").iterdir())
