"""The gated delta rule, against flash-linear-attention.

It needs the package fla-core. A call has 20 steps at batch 1 and 4 at batch 64, each from the state
before it.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.exclusive import clock
from benchmarks.timing import Row, Work, noise, require_agreement

HEADS, DEPTH = 32, 128
FLA = "FLA in a graph"
TOLERANCE = 2e-2
#: The target for each batch, and the steps in a call, each of which takes the state before it.
STEPS = {1: (1, 20), 64: (1.25, 4)}
CHUNKED = [(1, 8192), (8, 2048)]


def inputs(batch, length):
    """q, k, v, g and beta."""
    q, k, v = (noise(batch, length, HEADS, DEPTH, dtype=torch.bfloat16) for _ in "qkv")
    g, beta = noise(2, batch, length, HEADS)
    return (
        F.normalize(q, dim=-1),
        F.normalize(k, dim=-1),
        v,
        F.logsigmoid(g + 3),
        beta.sigmoid().bfloat16(),
    )


def ours(q, k, v, g, beta, state=None):
    return lg.nn.gated_delta_rule(q, k, v, g=g, beta=beta, initial_state=state)


def theirs(kind, q, k, v, g, beta, state=None):
    from fla.ops import gated_delta_rule  # The other groups run without it.

    function = getattr(gated_delta_rule, f"{kind}_gated_delta_rule")
    return function(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)


def steps(rule, count, q, k, v, g, beta, state):
    for _ in range(count):
        v, state = rule(q, k, v, g, beta, state)
    return v, state


def step_work(batch):
    count, tensors = STEPS[batch][1], [*inputs(batch, 1), noise(batch, HEADS, DEPTH, DEPTH)]
    return Work(f"Gated delta step, batch {batch}", partial(steps, ours, count), tensors, count)


def chunked_work(batch, length):
    return Work(f"Gated delta rule, {batch}×{length}", ours, inputs(batch, length))  # noqa: RUF001


def with_gradients(cotangent, *arrays):
    o, pull_back = lg.vjp(lambda *xs: ours(*xs)[0], *arrays)
    return o, pull_back(cotangent)


def backward_work(batch, length):
    name = f"Gated delta rule, {batch}×{length}, forward and backward"  # noqa: RUF001
    cotangent = noise(batch, length, HEADS, DEPTH, dtype=torch.bfloat16)
    return Work(name, with_gradients, [cotangent, *inputs(batch, length)])


def first_call(side):
    """The seconds to the first result, in a process whose arrays are on the device already."""
    tensors = inputs(*CHUNKED[0])
    if side == "legato":
        run, wait = partial(lg.jit(ours), *map(lg.from_dlpack, tensors)), lg.synchronize
    else:
        import fla.ops.gated_delta_rule  # noqa: F401

        run, wait = partial(theirs, "chunk", *tensors), torch.cuda.synchronize
    torch.cuda.synchronize()
    start = clock()
    run()
    wait()
    return clock() - start


def first_call_row(folder):
    """It leaves the peer's kernels in `folder`, for the other rows."""
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
    run = partial(
        subprocess.check_output,
        env=os.environ | {"LEGATO_CACHE_DIR": f"{folder}/legato"},
        text=True,
    )
    seconds = (
        float(run([sys.executable, "-m", __name__, side]).split()[-1]) for side in ("legato", "fla")
    )
    return Row("Gated delta rule, first call, from empty caches", "FLA", *seconds, 10)


def rows():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        yield first_call_row(folder)
        for batch, (target, count) in STEPS.items():
            peer = partial(steps, partial(theirs, "fused_recurrent"), count)
            yield step_work(batch).against(FLA, peer, target=target, tolerance=TOLERANCE)
        for shape in CHUNKED:
            row = chunked_work(*shape).against(
                FLA, partial(theirs, "chunk"), target=1.1, tolerance=TOLERANCE
            )
            yield row
            both = backward_work(*shape)
            require_agreement(
                both.name, both.run()[0], theirs("chunk", *both.tensors[1:])[0], TOLERANCE
            )
            yield Row(both.name, "FLA's forward alone", both.seconds, row.theirs, 1 / 4)


if __name__ == "__main__":
    print(first_call(sys.argv[1]))
