"""Mamba-2's `ssd` against flash-linear-attention, and both state-space ops against a copy.

It needs the package fla-core, whose `chunk_simple_gla` is the same recurrence without D. Its
operands are prepared outside the timing.
"""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.kernels.bandwidth import copy_seconds
from benchmarks.timing import Row, Work, noise

LENGTH = 4096
HEADS, HEAD_DIM, STATE_DIM = 32, 64, 128
CHANNELS, SCAN_STATE_DIM = 4096, 16
#: The batches at which a step's state is 128 MiB, and so stays in no cache.
SSD_STEP_BATCH, SCAN_STEP_BATCH = 128, 512
TOLERANCE = 2e-2


def _inputs(x, b, a):
    """x, dt, A, B, C and D, from the shapes of three of them."""
    x, (b, c) = noise(*x, dtype=torch.bfloat16), noise(2, *b, dtype=torch.bfloat16)
    return [x, F.softplus(noise(*x.shape[:3]) - 3), -noise(*a).exp(), b, c, noise(a[0])]


def ssd_inputs(batch, length, groups=1):
    return _inputs((batch, length, HEADS, HEAD_DIM), (batch, length, groups, STATE_DIM), (HEADS,))


def scan_inputs(batch, length):
    tokens = batch, length
    return _inputs((*tokens, CHANNELS), (*tokens, SCAN_STATE_DIM), (CHANNELS, SCAN_STATE_DIM))


def ours(x, dt, a, b, c, d=None, state=None):
    op = lg.nn.ssd if x.ndim == 4 else lg.nn.selective_scan
    return op(x, dt, a, b, c, d, initial_state=state)


def backward(cotangent, *arrays):
    return lg.vjp(lambda *xs: ours(*xs)[0], *arrays)[1](cotangent)


def fla(x, dt, a, b, c):
    """The call, on operands that are prepared here."""
    from fla.ops.simple_gla import chunk_simple_gla  # The other groups run without it.

    q, k = (y.repeat_interleave(HEADS // y.shape[2], 2) for y in (c, b))
    v, g = (x * dt[..., None]).to(x.dtype), dt * a
    return lambda *_: chunk_simple_gla(q, k, v, g, scale=1.0, output_final_state=True)


def fla_row(batch, groups, target):
    tensors = ssd_inputs(batch, LENGTH, groups)[:5]
    name = f"ssd, {batch}×{LENGTH}, {groups} group{'s' * (groups > 1)}"  # noqa: RUF001
    return Work(name, ours, tensors).against(
        "FLA in a graph",
        fla(*tensors),
        target=target,
        tolerance=TOLERANCE,
        arrange=lambda results: (results[0], results[1].mT),
    )


def copy_row(name, function, tensors, target=None):
    """Against a copy that moves as many bytes as the operands and the results have."""
    work = Work(name, function, tensors)
    moved = sum(x.size * x.dtype.itemsize for x in (*work.arrays, *work.run()))
    return Row(name, "a copy of its bytes", work.seconds, copy_seconds(noise(moved // 8)), target)


def fla_rows():
    for batch, groups, target in ((4, 1, 1.3), (4, 8, 1.3), (1, 1, None)):
        yield fla_row(batch, groups, target)


def copy_rows():
    for op, inputs, step_batch in (
        ("ssd", ssd_inputs, SSD_STEP_BATCH),
        ("selective_scan", scan_inputs, SCAN_STEP_BATCH),
    ):
        for batch in (4, 1):
            name, tensors = f"{op}, {batch}×{LENGTH}", inputs(batch, LENGTH)  # noqa: RUF001
            yield copy_row(name, ours, tensors)
            yield copy_row(f"{name}, backward", backward, [torch.randn_like(tensors[0]), *tensors])
        x, _, _, b, *_ = tensors = inputs(step_batch, 1)
        state = noise(step_batch, *x.shape[2:], b.shape[-1])
        yield copy_row(f"{op}, a step at batch {step_batch}", ours, [*tensors, state], 0.8)


def rows():
    torch.manual_seed(0)
    yield from fla_rows()
    yield from copy_rows()
