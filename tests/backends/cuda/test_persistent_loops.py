"""A loop is one kernel, whose phases exchange their results through tagged words."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import legato as lg
from legato import nn
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.persistent import payoff
from legato.backends.cuda.target import Target
from legato.runtime.devices import get_device
from tests.backends.cuda.loop_bodies import TRIPS, Body
from tests.backends.cuda.stand_ins import without_cooperative_launch
from tests.backends.cuda.test_other_gpus import plan_of
from tests.support import TOLERANCES, assert_close, environment_with, normal, run_python

PERSISTENT = ("while", "persistent")


@pytest.fixture
def hopper(gpu):
    if get_device(gpu).arch != 90:
        pytest.skip("persistent loops need sm_90")


@pytest.fixture
def at_any_cost(monkeypatch):
    monkeypatch.setattr(payoff, "pays", lambda *arguments: True)


def half(*shape, seed=0):
    return (normal(*shape, seed=seed) * shape[-1] ** -0.5).astype(np.float16)


def repeat(step):
    """A function of the trips, the first state and anything else."""

    def function(trips, state, *rest):
        body = lambda s: (s[0] + 1, step(s[0], s[1], *rest))  # noqa: E731
        return lg.while_loop(lambda s: s[0] < trips, body, (lg.zeros((), lg.int32), state))[1]

    return function


@repeat
def swiglu(i, x, gate, up, down):
    h = nn.rms_norm(x, x.shape[-1])
    return lg.tanh(x + nn.linear(nn.silu(nn.linear(h, gate)) * nn.linear(h, up), down))


def swiglu_arrays(trips=3, width=256, inner=704):
    weights = half(inner, width), half(inner, width, seed=1), half(width, inner)
    return np.int32(trips), half(1, width) * 16, *weights


def report_of(function, *arrays, target="sm_90", **options):
    return lg.jit(function, **options).compile(*arrays, target=target).explain()


def phases(report):
    return [kernel for kernel in report.kernels if kernel.within[-1:] == ("persistent",)]


def test_explain_lists_the_phases_and_a_glu_needs_none_of_its_own():
    report = report_of(swiglu, *swiglu_arrays())
    first, second, *_ = inside = phases(report)
    assert {kernel.within for kernel in inside} == {PERSISTENT}
    assert (first.name, second.name) == ("gemv", "gemv")
    assert "multiply" in first.ops
    assert report.declined == ()
    assert report.launches == len(report.kernels) - len(inside) + 1
    assert "while: persistent: gemv" in str(report)


@pytest.mark.parametrize(
    ("step", "state", "target", "reason"),
    [
        (lambda i, x: x + 1, np.zeros(4), "sm_80", "that needs sm_90"),
        (lambda i, x: lg.sort(x), np.zeros(4), "sm_90", "sort cannot be a phase"),
        (lambda i, x: x @ x, np.zeros((512, 512)), "sm_90", "cuBLASLt cannot be a phase"),
        (
            lambda i, x: x + 1,
            np.zeros(1 << 21, np.int8),
            "sm_90",
            "a map or reduction is too large",
        ),
        (lambda i, x: lg.cond(i > 1, lambda: x + 1, lambda: -x), 0.0, "sm_90", "it has a branch"),
    ],
)
def test_explain_says_why_a_loop_is_not_one_kernel(step, state, target, reason):
    report = report_of(repeat(step), np.int32(2), np.asarray(state), target=target)
    assert not phases(report)
    (line,) = report.declined
    assert "test_persistent_loops.py" in line
    assert line.endswith(f"is not one kernel: {reason}")


def test_a_map_that_may_be_of_any_size_keeps_its_own_launch():
    function = repeat(lambda i, x: x * 2)
    program = lg.jit(function, dynamic={"state": {0: "n"}})
    report = program.compile(np.int32(2), normal(8), target="sm_90").explain(n=8)
    assert report.declined[0].endswith("has no bound")


def test_a_loop_whose_blocks_would_exchange_much_keeps_its_launches():
    @repeat
    def layers(i, x, w):
        for _ in range(8):
            x = nn.linear(x, w)
        return x

    assert not report_of(layers, np.int32(2), half(1, 1024), half(1024, 1024)).declined
    (line,) = report_of(layers, np.int32(2), half(16, 1024), half(1024, 1024)).declined
    assert "would be slower" in line


def test_floats_of_any_number_keep_their_launch_beside_a_gemv_too():
    function = repeat(lambda i, x, w, data: nn.linear(x, w) + lg.tanh(data * x[0, 0]).mean())
    program = lg.jit(function)
    arrays = np.int32(2), normal(1, 64), normal(64, 64), lg.Spec(["n"])
    assert program.compile(*arrays, target="sm_90").explain(n=8).declined[0].endswith("no bound")


def test_a_tall_map_of_a_gemvs_few_columns_is_spread_over_every_block():
    @repeat
    def function(i, particles, v):
        return particles * 0.9 + nn.linear(particles[:21].reshape(1, 63)[:, :56], v)

    report = report_of(function, np.int32(2), half(100_000, 3), half(3, 56))
    assert [kernel.name for kernel in phases(report)][:2] == ["gemv", "map"]


def test_a_body_of_many_different_steps_is_not_compiled_as_one_function():
    @repeat
    def function(i, x):
        for n in range(70):
            x = lg.tanh(x[::-1] * (n + 2.5) - x.mean())[::-1] + lg.extend.stored(x * n)[::-1]
        return x

    (line,) = plan_of(
        function, np.int32(2), normal(3000), backend=CudaBackend(Target.of(90))
    ).declined
    assert line.endswith("too many steps or arrays")


def test_bad_bounds_of_packed_sequences_are_an_error_in_a_loop_too(compiled_device):
    @repeat
    def function(i, carry, w, bounds):
        x, state = carry
        q = nn.linear(x, w).reshape(1, 4, 2, 32)
        gates = lg.full((1, 4, 2), 0.5)
        options = {"g": -gates, "beta": gates, "l2norm": True, "cu_seqlens": bounds}
        y, state = nn.gated_delta_rule(q, q, q, initial_state=state, **options)
        return nn.linear(y.reshape(4, 64), w), state

    carry, bounds = (half(4, 64), normal(2, 2, 32, 32)), np.array([0, 1, 3], np.int32)
    with pytest.raises(lg.OutOfRangeError):
        lg.jit(function)(np.int32(2), carry, half(64, 64), bounds)[0].tolist()


def test_many_layers_of_wide_attention_are_one_kernel():
    @repeat
    def function(i, x, w, k, v):
        for _ in range(32):
            q = nn.linear(x, w).reshape(1, 32, 1, 128)
            x = nn.attention(q, k, v, kv_length=i + 1).reshape(1, 4096)
        return x

    shapes = [1, 4096], [4096, 4096], *[[1, 8, 8192, 128]] * 2
    report = report_of(function, np.int32(2), *(lg.Spec(x, lg.bfloat16) for x in shapes))
    assert report.declined == ()
    assert [kernel.name for kernel in phases(report)].count("decode_attention") == 32


def test_what_is_made_once_for_every_layer_comes_before_the_first():
    @repeat
    def function(i, x, weights, k, v):
        for w in weights:
            q = nn.rope(nn.linear(x, w).reshape(1, 4, 1, 64), i[None])
            x = nn.attention(q, k, v, kv_length=i + 1).reshape(1, 256)
        return x

    arrays = half(1, 256), [half(256, 256)] * 3, *[half(1, 4, 99, 64)] * 2
    first, *later = phases(report_of(function, np.int32(2), *arrays))
    assert "cos" in first.ops
    assert later[0].ops == later[2].ops


def test_without_a_cooperative_launch_the_loop_is_a_graphs():
    target = replace(Target.of(90), has_cooperative_launch=False)
    (line,) = plan_of(swiglu, *swiglu_arrays(), backend=CudaBackend(target)).declined
    assert line.endswith("needs a cooperative launch")


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sampled(12)
def test_a_generated_body_compiles(seed, cpu, at_any_cost):
    body = Body(seed)
    report = report_of(body.function, *body.arrays)
    assert phases(report) or any("is not one kernel" in line for line in report.declined)


@pytest.mark.parametrize("seed", range(48))
def test_a_generated_body_agrees_with_the_graph_and_the_reference_and_repeats_its_bits(
    seed, hopper, at_any_cost
):
    body = Body(seed)
    compiled = lg.jit(body.function)
    first, *others = (lg.tree.map(np.asarray, compiled(*body.arrays)) for _ in range(4))
    for other in others:
        assert_close(other, first, 0)
    # Trips magnify each other's roundings. So the peers make one, from where the kernel had got to.
    peers = [lg.jit(body.function, device=x) for x in (without_cooperative_launch(), "reference")]
    before = body.start
    for last in np.arange(1, TRIPS + 1, dtype=np.int32):
        after = lg.tree.map(np.asarray, compiled(last, body.start, body.weights))
        for peer in peers:
            assert_close(after, peer(last, before, body.weights), 2 * TOLERANCES[body.dtype])
        before = after


@repeat
def rotations(i, x, there, back):
    """Exact: each matrix permutes, and every element counts the trips modulo 1021."""
    y = nn.linear(x, there) + 1
    return nn.linear(lg.where(y >= 1021, y - 1021, y), back)


def rotations_arrays(trips):
    there = np.eye(512, dtype=np.float16)[np.random.default_rng(0).permutation(512)]
    return np.int32(trips), np.arange(512, dtype=np.float16)[None], there, there.T.copy()


@pytest.mark.parametrize("trips", [0, 1, 65535, 65536, 200_000])
def test_a_tag_may_wrap(trips, hopper):
    program = lg.jit(rotations).compile(*rotations_arrays(trips))
    assert phases(program.explain())
    for _ in range(2):
        assert program(*rotations_arrays(trips)).tolist() == [
            [(n + trips) % 1021 for n in range(512)]
        ]


def test_a_tag_may_wrap_where_each_trip_is_a_launch(hopper):
    @repeat
    def function(i, x, there, back):
        for _ in range(4):
            x = nn.linear(nn.linear(x, there) + 1, back)
        return lg.cond(i % 2 == 0, lambda: x - 7, lambda: x % 1021)

    program = lg.jit(function).compile(*rotations_arrays(70_000))
    assert phases(program.explain())
    expected = [[(n + 35_000) % 1021 for n in range(512)]]
    assert program(*rotations_arrays(70_000)).tolist() == expected


def test_a_block_that_has_had_no_keys_for_a_whole_round_of_tags_is_waited_for(hopper):
    def attend(i, total, k, v):
        q = lg.full((1, 1, 1, 64), 1.0, dtype=lg.float16) * (i // 65536 * 2 - 1).astype(lg.float16)
        is_long = i % 65536 == 5
        y = nn.attention(q, k, v, kv_length=lg.where(is_long, 2048, 1))
        return lg.where(is_long, y, total)

    k, v = (normal(1, 1, 2048, 64, dtype=np.float16, seed=seed) for seed in range(2))
    result = lg.jit(repeat(attend))(np.int32(65536 + 6), np.zeros((1, 1, 1, 64), np.float16), k, v)
    expected = lg.jit(nn.attention, device="reference")(np.ones((1, 1, 1, 64), np.float16), k, v)
    assert_close(result, expected)


@pytest.mark.parametrize("count", [4, 100_000], ids=["in every block", "in one block"])
def test_a_bad_index_ends_an_endless_loop_and_is_reported(count, hopper):
    def function(x, w, table, places):
        def step(state):
            i, x, total = state
            return i + 1, lg.tanh(nn.linear(x, w)), total + table[places + i].sum()

        return lg.while_loop(lambda s: s[0] >= 0, step, (lg.zeros((), lg.int32), x, 0.0))

    places = np.zeros(count, np.int32)
    places[-1] = 90
    arrays = half(1, 64), half(64, 64), normal(100), places
    assert phases(lg.jit(function).compile(*arrays).explain())
    with pytest.raises(lg.OutOfRangeError, match=r"test_persistent_loops\.py"):
        lg.jit(function)(*arrays)[0].item()
    assert lg.jit(rotations)(*rotations_arrays(3))[0, 0].item() == 3


INTERRUPTED = """
import os, signal, threading, legato as lg
from tests.backends.cuda.test_persistent_loops import rotations, rotations_arrays
signal.signal(signal.SIGINT, signal.default_int_handler)
function = lg.jit(rotations)
function(*rotations_arrays(1)).tolist()
threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    function(*rotations_arrays(2**31 - 1)).tolist()
except KeyboardInterrupt:
    print(function(*rotations_arrays(5))[0, 0].item())
"""


def test_ctrl_c_ends_the_kernel_and_the_next_call_works(hopper):
    assert run_python("-c", INTERRUPTED, timeout=120).stdout == "5.0\n"


SHARING = """
import sys, torch, legato as lg
from tests.backends.cuda.test_persistent_loops import rotations, rotations_arrays
function, x = lg.jit(rotations), torch.ones(4096, 4096, device="cuda", dtype=torch.half)
function(*rotations_arrays(1)).tolist()
print("ready", flush=True)
sys.stdin.readline()
with torch.cuda.stream(torch.cuda.Stream()):
    for trips in range(3000, 3020):
        products = [x @ x for _ in range(20)]
        assert function(*rotations_arrays(trips))[0, 0].item() == trips % 1021
        assert products[-1][0, 0].item() == 4096
"""


def test_two_processes_and_their_pytorch_streams_share_the_gpu(hopper):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SHARING]
    with (
        subprocess.Popen(command, env=environment_with(), **pipes) as first,
        subprocess.Popen(command, env=environment_with(), **pipes) as second,
    ):
        try:
            assert [x.stdout.readline() for x in (first, second)] == ["ready\n"] * 2
            for process in (first, second):
                process.stdin.close()
            assert [x.wait(200) for x in (first, second)] == [0, 0]
        finally:
            first.kill()
            second.kill()


def test_a_profile_times_each_phase(hopper):
    arrays = swiglu_arrays(trips=7)
    program = lg.jit(swiglu).compile(*arrays)
    timed = phases(program.profile(*arrays))
    assert [x.name for x in timed] == [x.name for x in phases(program.explain())]
    assert {x.count for x in timed} == {7}
    assert all(x.seconds > 0 for x in timed)


def test_a_nan_reaches_no_other_row(hopper):
    trips, _, *weights = swiglu_arrays(width=200, inner=1096)
    x = half(5, 200) * 16
    spoilt = x.copy()
    spoilt[2, 7] = np.nan
    clean, result = (np.asarray(lg.jit(swiglu)(trips, y, *weights)) for y in (x, spoilt))
    assert np.isnan(result[2]).all()
    np.testing.assert_array_equal(np.delete(result, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.parametrize("rows", [1, 3, 4])
def test_the_number_of_rows_may_be_dynamic(rows, hopper):
    trips, _, *weights = swiglu_arrays()
    arrays, dynamic = (trips, half(rows, 256) * 16, *weights), {"state": {0: lg.Dim("n", 1, 4)}}
    program = lg.jit(swiglu, dynamic=dynamic).compile(*arrays)
    assert phases(program.explain(n=rows))
    assert_close(program(*arrays), lg.jit(swiglu, device="reference")(*arrays))


def test_an_inner_loop_is_one_kernel_in_each_trip_of_the_outer(hopper):
    function = repeat(lambda i, x, *weights: rotations(i, x, *weights))
    assert lg.jit(function)(*rotations_arrays(5))[0, 1].item() == 1 + sum(range(5))
