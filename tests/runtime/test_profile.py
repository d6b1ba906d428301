import contextlib
import itertools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import legato as lg
from legato.backends.common.host_storage import HostDevice


def profile_of(function, *args, **options):
    return lg.jit(function, **options).compile(*args).profile(*args)


def layer(x, w):
    return lg.nn.softmax(x @ w)


def halve(x):
    def body(state):
        x, n = state
        return lg.cond(n < 2, lambda: x / 2, lambda: lg.sin(x)), n + 1

    x, n = lg.while_loop(lambda state: state[1] < 5, body, (x, 0))
    return lg.cond(n > 9, lambda: lg.exp(x), lambda: lg.cos(x))


def row_with(profile, op):
    (row,) = [kernel for kernel in profile.kernels if op in kernel.ops]
    return row


def test_a_profile_has_the_rows_of_explain_with_times_and_rates(compiled_device):
    x, w = lg.ones((64, 32)), lg.ones((32, 48))
    program = lg.jit(layer).compile(x, w)
    profile = program.profile(x, w=w)

    def facts(report):
        return [(k.name, k.ops, k.source, k.within) for k in report.kernels]

    assert facts(profile) == facts(program.explain())
    assert profile.device == compiled_device
    assert profile.seconds == pytest.approx(sum(k.seconds for k in profile.kernels))
    for kernel in profile.kernels:
        assert kernel.count == 1 and kernel.seconds > 0
        assert kernel.share == pytest.approx(kernel.nbytes / kernel.seconds / profile.ceiling)
    product, softmax = profile.kernels
    assert product.nbytes == 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert product.flop_rate * product.seconds == pytest.approx(2 * 64 * 32 * 48)
    assert (softmax.nbytes, softmax.flop_rate) == (2 * 4 * 64 * 48, 0)
    assert program.profile(x, w).ceiling == profile.ceiling

    header, first, _, summary = str(profile).splitlines()
    assert "ceiling" in header and product.source in first and "2 launches" in summary
    np.testing.assert_allclose(program(x, w), np.full((64, 48), 1 / 48), rtol=1e-5)


def test_launches_in_loops_and_branches_are_counted(compiled_device):
    profile = profile_of(halve, lg.ones(8))
    rows = [row_with(profile, op) for op in ("divide", "sin", "exp", "cos")]
    assert [(k.within, k.count) for k in rows] == [
        (("while", "if"), 2),
        (("while", "else"), 3),
        (("if",), 0),
        (("else",), 1),
    ]
    assert (rows[2].seconds, rows[2].share) == (0, 0)
    assert "while: else: " in str(profile)


def test_sizes_come_from_the_arguments_and_from_the_data(compiled_device):
    program = lg.jit(lambda x: lg.exp(x[x > 0])).compile(lg.Spec(["n"]))
    profile = program.profile(np.arange(-90, 10, dtype=np.float32))
    assert profile.sizes["n"] == 100 and sorted(profile.sizes.values()) == [9, 100]
    assert len(profile.kernels) == len(program.explain().kernels)
    assert row_with(profile, "exp").count == 1
    assert row_with(profile, "exp").nbytes < 4 * 100
    assert row_with(program.profile(np.zeros(0, np.float32)), "exp").nbytes == 0


def test_a_program_with_no_launches_has_an_empty_profile(compiled_device):
    profile = profile_of(lambda x: x, lg.ones(4), donate_argnames="x")
    assert (profile.kernels, profile.seconds) == ((), 0)
    assert "0 launches" in str(profile)


def test_a_lookup_counts_its_rows_and_not_the_table(compiled_device):
    profile = profile_of(lg.nn.embedding, lg.asarray([3, 1, 4]), lg.ones((1000, 16)))
    assert [k.nbytes for k in profile.kernels] == [3 * 8 + 2 * 3 * 16 * 4]


def test_a_product_counts_only_the_slice_that_it_reads(compiled_device):
    profile = profile_of(lambda x, w: x @ w[2], lg.ones((16, 32)), lg.ones((10, 32, 24)))
    assert [k.nbytes for k in profile.kernels] == [4 * (16 * 32 + 32 * 24 + 16 * 24)]


def test_an_update_counts_what_it_writes_and_leaves_the_donated_array_alone(compiled_device):
    def remember(cache, x, w, at):
        return lg.dynamic_update_slice(cache, lg.nn.linear(x, w), [at, 0])

    cache = lg.zeros((1000, 16))
    arguments = cache, lg.ones((1, 32)), lg.ones((16, 32)), 7
    profile = profile_of(remember, *arguments, donate_argnames="cache")
    assert 4 * 16 * 32 < sum(k.nbytes for k in profile.kernels) < 2 * 4 * 16 * 32
    assert not np.asarray(cache).any()


def test_a_bad_index_ends_a_loop_and_raises(compiled_device):
    def search(x):
        return lg.while_loop(lambda n: x[n] >= 0, lambda n: n + 1, lg.asarray(0))

    program = lg.jit(search).compile(lg.Spec([3]))
    with pytest.raises(lg.OutOfRangeError):
        program.profile(lg.ones(3))
    assert program(lg.asarray([1.0, 1.0, -1.0])).item() == 2


def test_a_trace_has_an_event_for_each_launch_that_ran(compiled_device, tmp_path):
    profile = profile_of(halve, lg.ones(8))
    path = tmp_path / "trace.json"
    path.write_text("old")
    profile.save(path)
    assert list(tmp_path.iterdir()) == [path]
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(events) == sum(k.count for k in profile.kernels)
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(events))
    ops = [op for e in events for op in e["args"]["ops"] if op in ("divide", "sin", "exp", "cos")]
    assert ops == ["divide"] * 2 + ["sin"] * 3 + ["cos"]
    for event in events:
        args, kernel = event["args"], profile.kernels[event["args"]["row"]]
        assert (event["name"], args["source"]) == (kernel.name, kernel.source)
        assert args["share"] == pytest.approx(args["nbytes"] / args["seconds"] / profile.ceiling)
    with pytest.raises(lg.MissingFileError, match="cannot save"):
        profile.save(tmp_path / "absent" / "trace.json")


def test_each_launch_is_inside_a_range_named_for_it(compiled_device, monkeypatch):
    entered = []

    class Range(contextlib.nullcontext):
        def __init__(self, message, domain):
            self.message = message

        def __enter__(self):
            entered.append(self.message)

    monkeypatch.setitem(sys.modules, "nvtx", SimpleNamespace(annotate=Range))
    profile = profile_of(layer, lg.ones((64, 32)), lg.ones((32, 48)))
    assert entered == [f"{k.name} at {k.source}" for k in profile.kernels] * 6


def test_the_cpu_needs_no_nvtx(cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    assert profile_of(lambda x: x + 1, lg.ones(8)).seconds > 0


def test_a_gpu_without_nvtx_names_the_cure(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(lg.DependencyError, match='extra "cuda"'):
        profile_of(lambda x: x + 1, lg.ones(8))


def test_the_ceiling_is_measured_with_what_memory_there_is():
    class Cramped(HostDevice):
        load = None

        def time_copy(self, nbytes):
            if nbytes > 5_000_000:
                raise lg.OutOfMemoryError("full")
            return 1.0

    assert Cramped("cramped").copy_rate == 2 * 2**22


def test_what_cannot_be_profiled_says_why(cpu):
    x, function = np.ones(8, np.float32), lg.jit(lambda x: x + 1)
    with pytest.raises(lg.ArgumentError, match="without target="):
        function.compile(x, target="sm_90").profile(x)
    with pytest.raises(lg.ShapeError, match="the program takes"):
        function.compile(x).profile(x[1:])
    with lg.default_device("reference"), pytest.raises(lg.ArgumentError, match="interprets"):
        function.compile(x).profile(x)
