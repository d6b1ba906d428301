"""A `scan` whose body is a recurrent cell, as one kernel with resident weights."""

import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import legato as lg
from legato import nn
from legato.backends.cuda.kernels.recurrent import persistent_scan, scan_layout
from legato.backends.cuda.kernels.recurrent.scan_layout import CellShape, MatmulShape
from legato.backends.cuda.target import Target
from tests import cells
from tests.support import assert_close, environment_with, kernel_names, normal, run_python

KERNEL = "persistent_scan"
#: An LSTM's shape, with nothing optional.
PLAIN = cells.Cell(
    0,
    lg.float16,
    5,
    6,
    128,
    4,
    "unstack",
    "transposed",
    "before",
    "none",
    "none",
    False,
    False,
    False,
)
#: Cells that lie in one block, in a cluster and across the grid, each sharded and replicated.
GROUPS = [
    replace(PLAIN, width=width, norm=norm)
    for width in (32, 256, 1024)
    for norm in ("none", "layer")
]


def jit(cell, **options):
    return lg.jit(lambda xs, h, weights, lengths: cell(xs, h, weights, lengths), **options)


def report_of(function, *operands, target="sm_90"):
    return lg.jit(function).compile(*operands, target=target).explain()


def assert_same_bits(a, b):
    for x, y in zip(*map(lg.tree.leaves, (a, b)), strict=True):
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def tolerance(cell):
    """Roundings add up over the steps, and a gradient's over the rows too."""
    return {lg.float32: 1e-4, lg.float16: 1e-2, lg.bfloat16: 8e-2}[cell.dtype]


def rnn(xs, w, h, inside=lambda h: h):
    return lg.scan(lambda h, x: (lg.tanh(x + inside(h) @ w),) * 2, h, xs)


@pytest.mark.parametrize("cell", [cells.draw(seed) for seed in range(48)], ids=str)
def test_generated_cells_agree_with_the_reference_and_the_graph_form(any_gpu, cell):
    operands = cell.operands()
    program = jit(cell).compile(*operands)
    assert KERNEL in [kernel.name for kernel in program.explain().kernels]
    found = program(*operands)
    assert_close(found, jit(cell, device="reference")(*operands), tolerance(cell))
    for _ in range(3):
        assert_same_bits(program(*operands), found)
    with mock.patch.object(persistent_scan, "_MIN_STEPS", 100):
        graph_form = jit(cell).compile(*operands)
    assert KERNEL not in [kernel.name for kernel in graph_form.explain().kernels]
    assert_close(found, graph_form(*operands), tolerance(cell))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize("cell", [cells.draw(seed) for seed in (2, 7, 9, 14, 20, 29)], ids=str)
def test_a_cell_leaves_no_loop_in_the_plan(cell, target):
    cell = replace(cell, dtype=lg.float32 if cell.gradient else lg.float16, batch=9)
    report = jit(cell).compile(*cell.operands(), target=target).explain()
    scans = [kernel for kernel in report.kernels if kernel.name == KERNEL]
    assert len(scans) == 1 + cell.gradient and all("matmul" in kernel.ops for kernel in scans)
    assert not any(kernel.within for kernel in report.kernels)


@pytest.mark.parametrize(
    "cell", [*GROUPS[:5], replace(PLAIN, width=50, gradient=True, dtype=lg.float32)], ids=str
)
def test_any_batch_and_length_run_without_compiling_again(any_gpu, cell):
    dynamic = {"xs": {0: "time", 1: "batch"}, "h": {0: "batch"}, "lengths": {0: "batch"}}
    cell = replace(cell, masked=True)
    ours, reference = (jit(cell, dynamic=dynamic, device=x) for x in (any_gpu, "reference"))
    for batch, steps in ((3, 5), (1, 1), (30, 2), (70, 3), (301, 2), (4, 0), (0, 5)):
        operands = cell.operands(batch, steps)
        assert_close(ours(*operands), reference(*operands), tolerance(cell))


@pytest.mark.parametrize(
    "cell", [PLAIN, replace(PLAIN, norm="rms", dtype=lg.float32, width=72)], ids=str
)
@pytest.mark.parametrize("number", range(12))
def test_every_layout_gives_the_same_numbers(gpu, cell, number):
    cell = replace(cell, batch=200, width=cell.width + 3)
    operands = cell.operands()

    def choose(*arguments):
        found = list(scan_layout.candidates(*arguments))
        return found[number * (len(found) - 1) // 11]

    with (
        mock.patch.object(scan_layout, "choose", choose),
        mock.patch.object(persistent_scan, "_GRAPH_CYCLES", np.inf),
    ):
        found = jit(cell)(*operands)
    assert_close(found, jit(cell, device="reference")(*operands), tolerance(cell))


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "max_cluster"), [(75, None), (90, 4), (120, None)])
def test_other_gpus_keep_the_weights_resident_too(arch, max_cluster):
    from tests.backends.cuda.stand_ins import stand_in

    cell = replace(PLAIN, width=384)
    program = jit(cell, device=stand_in(arch, max_cluster)).compile(*cell.operands())
    assert KERNEL in [kernel.name for kernel in program.explain().kernels]
    wanted = jit(cell, device="reference")(*cell.operands())
    assert_close(program(*cell.operands()), wanted, tolerance(cell))


@pytest.mark.parametrize("cell", [*GROUPS, replace(PLAIN, width=100)], ids=str)
def test_a_nan_stays_in_its_row(gpu, cell):
    cell = replace(cell, batch=150 if cell.width < 1024 else 9)
    xs, *rest = cell.operands()
    function = jit(cell)
    clean = np.asarray(function(xs, *rest)[1])
    xs[2, [4, -1]] = np.nan
    spoiled = np.asarray(function(xs, *rest)[1])
    clean = clean.copy()
    clean[2:, [4, -1]] = np.nan
    np.testing.assert_array_equal(spoiled, clean)


def ring(steps, width, norm=False):
    """A 1 that moves on by one unit in each step, so that a stale or lost exchange shows."""
    shift = np.roll(np.eye(width, dtype=np.float16), 1, axis=1)

    def step(h, _):
        moved = h @ shift
        return (moved / moved.sum(1, keepdims=True) if norm else moved), None

    return lg.jit(lambda h: lg.scan(step, h, length=steps)[0])


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("width", [48, 600, 1800])
def test_no_exchange_is_lost_in_200_000_steps(any_gpu, width, norm):
    width = min(width, 1000) if norm else width
    start = np.eye(3, width, dtype=np.float16)
    program = ring(200_000, width, norm).compile(start)
    assert KERNEL in [kernel.name for kernel in program.explain().kernels]
    assert_close(program(start), np.roll(start, 200_000, axis=1), 0)


SHARING = """
import numpy as np, torch
from tests.backends.cuda.test_persistent_scan import ring
busy, stream = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
for width in (600, 1800):
    start, function = np.eye(3, width, dtype=np.float16), ring(5000, width)
    for _ in range(15):
        with torch.cuda.stream(stream):
            for _ in range(4):
                busy @ busy
        assert (np.asarray(function(start)) == np.roll(start, 5000, axis=1)).all()
"""


def test_two_processes_and_their_pytorch_streams_can_share_the_gpu(gpu):
    command = [sys.executable, "-c", SHARING]
    processes = [subprocess.Popen(command, env=environment_with()) for _ in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


INTERRUPT = """
import os, signal, threading, numpy as np
from tests.backends.cuda.test_persistent_scan import ring
signal.signal(signal.SIGINT, signal.default_int_handler)
for width in (48, 600, 1800):
    start = np.eye(3, width, dtype=np.float16)
    endless = ring(10**9, width).compile(start)
    running = endless(start)
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        np.asarray(running)
    except KeyboardInterrupt:
        print(np.asarray(ring(7, width)(start))[0].argmax(), end=" ")
"""


def test_ctrl_c_ends_the_kernel_and_the_next_call_works(gpu):
    assert run_python("-c", INTERRUPT, timeout=90).stdout == "7 7 7 "


def test_a_bad_index_in_a_step_is_reported(gpu):
    table, w, h = normal(10, 64), normal(64, 64) / 16, normal(2, 64)

    def embedded(tokens):
        return lg.scan(lambda h, x: (lg.tanh(lg.asarray(table)[x] + h @ w), None), h, tokens)[0]

    tokens = np.arange(12).reshape(6, 2) % 10
    program = lg.jit(embedded).compile(tokens)
    assert KERNEL in [kernel.name for kernel in program.explain().kernels]
    with pytest.raises(lg.OutOfRangeError):
        np.asarray(program(tokens + 1))
    assert_close(program(tokens), lg.jit(embedded, device="reference")(tokens))


def both_directions(x, forward, backward):
    return lg.concat([nn.gru(x, *forward)[0], nn.gru(x, *backward, reverse=True)[0]], axis=-1)


def two_layers(x, forward, backward):
    return nn.gru(nn.gru(x, *forward)[0], *backward)[0]


def layer_operands(width, batch=3):
    weights = (normal(2, 3 * width, width, dtype=np.float16, seed=n) / width**0.5 for n in (0, 1))
    return normal(batch, 5, width, dtype=np.float16), *(list(x.astype(np.float16)) for x in weights)


def with_gradient(function):
    return lambda *operands: lg.value_and_grad(
        lambda *x: function(*x).astype(lg.float32).sum(), (0, 1, 2)
    )(*operands)


def test_independent_scans_share_a_launch():
    operands = layer_operands(64)
    assert kernel_names(both_directions, *operands).count(KERNEL) == 1
    assert kernel_names(with_gradient(both_directions), *operands).count(KERNEL) == 2
    assert kernel_names(two_layers, *operands).count(KERNEL) == 2


@pytest.mark.parametrize(("width", "batch"), [(40, 200), (256, 3), (800, 20)])
def test_both_directions_in_one_launch_agree_with_the_reference(any_gpu, width, batch):
    operands = layer_operands(width, batch)
    for function in (both_directions, with_gradient(both_directions)):
        wanted = lg.jit(function, device="reference")(*operands)
        assert_close(lg.jit(function)(*operands), wanted, 1e-2)


def test_a_scan_inside_a_loop_is_one_kernel_of_its_body(any_gpu):
    def repeated(xs, w, h, count):
        return lg.fori_loop(0, count, lambda _, h: rnn(xs, w, h)[0], h)

    operands = normal(6, 3, 400), normal(400, 400) / 40, normal(3, 400), np.array(3)
    program = lg.jit(repeated).compile(*operands)
    assert any(x.name == KERNEL and x.within for x in program.explain().kernels)
    assert_close(program(*operands), lg.jit(repeated, device="reference")(*operands))


def mapped_layer(x, w_ih, w_hh):
    return lg.vmap(lambda x: nn.lstm(x, w_ih, w_hh))(x)


def on_vectors(xs, w, h):
    return lg.scan(lambda h, x: (lg.tanh(x + w @ h), h.sum()), h, xs)


def with_swapped_carries(xs, w, h):
    def step(carry, x):
        newer, older, gate = carry
        return (lg.tanh(x + gate * (older @ w)), newer, nn.sigmoid(newer @ w[:, :1])), None

    return lg.scan(step, (h, -h, h[:, :1]), xs)


def with_one_carry(xs, w, state):
    def step(state, x):
        c = state[:, 20:] / 2 + lg.tanh(x + state @ w)
        return lg.concat([lg.tanh(c), c], axis=1), c.T

    return lg.scan(step, state, xs)


def with_a_loss(xs, w, h):
    def step(carry, x):
        h = lg.tanh(x + carry[0] @ w)
        return (h, carry[1] + ((h - x) ** 2).sum()), None

    return lg.scan(step, (h, 0.0), xs)


def with_other_dtypes(xs, w, h):
    def step(carry, row):
        (h, phase), (x, keeps) = carry, row
        scores = x + h @ w
        best = lg.argmax(scores, axis=1)[:, None]
        phase = phase / 2 + (scores * 1j).sum(1, keepdims=True)
        moved = lg.where(lg.arange(40) == best, 1, lg.tanh(scores + lg.imag(phase) / 9))
        h = lg.where(keeps & lg.any(scores > 0.4, axis=1, keepdims=True), h, moved)
        return (h, phase), best

    return lg.scan(step, (h, h[:, :1] * 1j), (xs, xs[..., :1] > 0))


def with_dropout(xs, w, h):
    def step(carry, x):
        key = lg.random.fold_in(lg.random.key(0), carry[0])
        return (carry[0] + 1, lg.tanh(x + nn.dropout(carry[1], 0.3, key=key) @ w)), None

    return lg.scan(step, (0, h), xs)


def with_work_around(xs, w, h, cache):
    last, ys = rnn(xs[::-1] * 2, w.T * 0.5, h + 1)
    return cache.at[1].set(last), (ys + xs).transpose(1, 2, 0)


def shaped(*shapes):
    return [normal(*shape, seed=n) / 5 for n, shape in enumerate(shapes)]


FORMS = pytest.mark.parametrize(
    ("function", "operands"),
    [
        (mapped_layer, shaped((2, 3, 6, 5), (80, 5), (80, 20))),
        (on_vectors, shaped((6, 20), (20, 20), (20,))),
        (lg.vmap(on_vectors, (0, None, 0)), shaped((3, 6, 20), (20, 20), (3, 20))),
        (with_swapped_carries, shaped((6, 20, 20), (20, 20), (20, 20))),
        (with_one_carry, shaped((6, 3, 20), (40, 20), (3, 40))),
        (with_other_dtypes, shaped((6, 3, 40), (40, 40), (3, 40))),
        (with_dropout, shaped((6, 3, 20), (20, 20), (3, 20))),
        (with_work_around, shaped((6, 3, 20), (20, 20), (3, 20), (2, 3, 20))),
        (with_a_loss, shaped((6, 3, 20), (20, 20), (3, 20))),
    ],
)


@FORMS
def test_other_forms_of_state_are_cells_too(function, operands):
    assert KERNEL in kernel_names(function, *operands)


@FORMS
def test_other_forms_of_state_agree_with_the_reference(gpu, function, operands):
    assert_close(lg.jit(function)(*operands), lg.jit(function, device="reference")(*operands))


def test_without_cooperative_launches_a_cluster_is_the_largest_group():
    target = replace(Target.of(90), has_cooperative_launch=False)
    narrow, wide = (CellShape(n, (MatmulShape(2, 1, 4),), (), 10, 80) for n in (512, 1024))
    assert scan_layout.choose(narrow, 8, 1, target).is_clustered
    assert scan_layout.choose(wide, 8, 1, target) is None


@pytest.mark.parametrize(
    ("inside", "width", "reason"),
    [
        (lambda h: h - h.mean(0), 32, "mix rows|only over the hidden units"),
        (lambda h: lg.roll(h, 1, axis=1), 32, "shift or index"),
        (lambda h: lg.cumulative_sum(h, axis=1), 32, "cannot hold"),
        (lambda h: (h @ h.T) @ h, 32, "one matrix in each matmul"),
        (lambda h: h, 8192, "no room"),
    ],
)
def test_a_scan_that_is_no_cell_says_why(inside, width, reason):
    specs = lg.Spec([9, 20, width]), lg.Spec([width, width]), lg.Spec([20, width])
    report = report_of(lambda *operands: rnn(*operands, inside), *specs)
    assert any(kernel.within for kernel in report.kernels)
    assert any(re.search(f"scan .*{KERNEL} .*({reason})", line) for line in report.declined)


def test_a_scan_with_no_matmul_needs_no_reason():
    assert not report_of(
        lambda xs: lg.scan(lambda h, x: (h * x, h), xs[0], xs), lg.Spec([9, 4])
    ).declined


@pytest.mark.parametrize("length", [200_000, "steps"])
def test_a_scan_that_keeps_only_a_sum_does_not_store_every_step(length):
    def loss(tokens, h, table, w):
        def step(carry, token):
            h = lg.tanh(table[token] + carry[0] @ w)
            return (h, carry[1] + (h * h).sum()), None

        return lg.scan(step, (h, 0.0), tokens)[0]

    specs = lg.Spec([length, 64], lg.int32), *map(lg.Spec, ([64, 512], [256, 512], [512, 512]))
    sizes = {"steps": 200_000} if length == "steps" else {}
    report = lg.jit(loss).compile(*specs, target="sm_90").explain(**sizes)
    assert report.arena_bytes < 4 << 20
    assert "too much memory" in report.declined[0]
