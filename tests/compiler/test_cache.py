from concurrent.futures import ThreadPoolExecutor

from tests.support import run_python

SCRIPT = "import legato as lg; print(lg.jit(lambda x: x * 3 + 1)(2).item(), lg.compile_count() > 0)"


def test_processes_share_the_cache_and_recover_from_damage(compiled_device, tmp_path):
    def run(_=None):
        return run_python(
            "-c", SCRIPT, LEGATO_CACHE_DIR=tmp_path, LEGATO_DEVICE=compiled_device
        ).stdout

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, range(4))) <= {"7 True\n", "7 False\n"}
    assert run() == "7 False\n"
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert (run(), run()) == ("7 True\n", "7 False\n")


def test_a_cache_that_cannot_be_written_only_costs_a_compile(tmp_path):
    (tmp_path / "file").touch()
    done = run_python("-c", SCRIPT, LEGATO_CACHE_DIR=tmp_path / "file", LEGATO_DEVICE="cpu")
    assert (done.stdout, done.stderr) == ("7 True\n", "")
