import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import legato as lg
from legato.backends.common.kernel_cache import compile_all
from legato.backends.common.module_cache import Modules
from legato.backends.cpu import toolchain as c
from tests.support import run_python

SCRIPT = "import legato as lg; print(lg.jit(lambda x: x * 3 + 1)(2).item(), lg.compile_count() > 0)"


def test_processes_share_the_cache_and_recover_from_damage(compiled_device, tmp_path):
    def run(_=None):
        return run_python(
            "-c", SCRIPT, LEGATO_CACHE_DIR=tmp_path, LEGATO_DEVICE=compiled_device
        ).stdout

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(run, range(8))) <= {"7 True\n", "7 False\n"}
    assert run() == "7 False\n"
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert (run(), run()) == ("7 True\n", "7 False\n")


def test_a_cache_that_cannot_be_written_only_costs_a_compile(tmp_path):
    (tmp_path / "file").touch()
    done = run_python("-c", SCRIPT, LEGATO_CACHE_DIR=tmp_path / "file", LEGATO_DEVICE="cpu")
    assert (done.stdout, done.stderr) == ("7 True\n", "")


def test_cpu_kernels_share_runs_of_the_compiler_and_are_cached_one_by_one(
    cpu, tmp_path, monkeypatch
):
    def shifted(lengths):
        monkeypatch.setattr(c, "LIBRARIES", Modules(c._open, c._LOADER.dlclose))
        inputs, before = [np.arange(n, dtype=np.int32) for n in lengths], lg.compile_count()
        results = lg.jit(lambda xs: [x + x.size for x in xs])(inputs)
        assert [y.tolist() for y in results] == [list(range(n, 2 * n)) for n in lengths]
        return lg.compile_count() - before

    runs, compile = [], c.CCompiler.compile
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    shifted([2])
    monkeypatch.setattr(c, "core_count", lambda: 2)
    monkeypatch.setattr(c.CCompiler, "compile", lambda *x: runs.append(x) or compile(*x))
    assert (shifted(range(3, 23)), len(runs)) == (20, 3)
    assert (shifted([17, 4]), shifted([5, 30]), len(runs)) == (0, 1, 4)


class Repeater:
    """A toolchain whose binaries have 100 kB."""

    identity = "repeater"

    def __init__(self):
        self.compiled = []

    def compile(self, source):
        self.compiled.append(source)
        return source.encode().ljust(100_000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LEGATO_CACHE_MIB", "1")
    (tmp_path / "kernels").mkdir()
    return tmp_path / "kernels"


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(folder):
    (folder / "notes.txt").write_text("mine")
    toolchain = Repeater()
    for n in range(40):
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        compile_all(toolchain, ["favourite", f"kernel {n}"])
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1 << 20
    assert toolchain.compiled.count("favourite") == 1
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.iterdir())) > 5


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_still_serves_and_is_left_clean(folder, monkeypatch, code):
    toolchain = Repeater()
    compile_all(toolchain, ["old"])
    before = set(folder.iterdir())

    def refuse(path, *arguments):
        if code == errno.ENOSPC:
            Path(path).touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    if code == errno.EROFS:
        monkeypatch.setattr(os, "utime", refuse)
    binaries = compile_all(toolchain, ["old", "new"])
    assert {source: x.strip() for source, x in binaries.items()} == {"old": b"old", "new": b"new"}
    assert (toolchain.compiled, set(folder.iterdir())) == (["old", "new"], before)


def test_a_limit_that_is_no_number_is_named(folder, monkeypatch):
    monkeypatch.setenv("LEGATO_CACHE_MIB", "1 GB")
    with pytest.raises(lg.ArgumentError, match="LEGATO_CACHE_MIB must be a whole number of MiB"):
        compile_all(Repeater(), ["kernel"])
