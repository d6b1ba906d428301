"""Serve 200 live streams, each with a recurrent state of its own, with one compiled program.

    python examples/streams.py

The states lie in a pool on the device. At each tick, the streams that have a chunk ready form a
batch. The pool is donated, so only their slots are written, and the batch axis is dynamic, so
nothing is compiled as streams come and go.
"""

import time

import numpy as np

import legato as lg
from legato import nn

SLOTS, CHUNK = 200, 4
WIDTH, HEADS, DEPTH = 32, 2, 16


def initial_weights(rng):
    inner = HEADS * DEPTH
    shapes = {"qkv": (3 * inner, WIDTH), "gates": (2 * HEADS, WIDTH), "out": (WIDTH, inner)}
    return {name: lg.asarray(rng.normal(0, 0.2, s), lg.float32) for name, s in shapes.items()}


def layer(weights, x, state=None):
    """The output for `x` [batch, time, WIDTH], and the state after it."""
    rows = x.shape[:2]
    q, k, v = lg.unstack(nn.linear(x, weights["qkv"]).reshape(*rows, 3, HEADS, DEPTH), axis=2)
    keep, write = lg.unstack(nn.linear(x, weights["gates"]).reshape(*rows, 2, HEADS), axis=2)
    o, state = nn.gated_delta_rule(
        q, k, v, g=nn.logsigmoid(keep + 3), beta=nn.sigmoid(write), initial_state=state, l2norm=True
    )
    return nn.linear(o.reshape(*rows, HEADS * DEPTH), weights["out"]), state


def empty_pool():
    return lg.zeros((SLOTS, HEADS, DEPTH, DEPTH))


def compile_step(weights):
    @lg.jit(donate_argnames="pool")
    def step(pool, slots, joining, x):
        # A slot still holds the state of the stream that last left it.
        y, state = layer(weights, x, lg.where(joining[:, None, None, None], 0, pool[slots]))
        return pool.at[slots].set(state), y

    batch = lg.Dim("batch", min=1, max=SLOTS)
    program = step.compile(
        empty_pool(),
        lg.Spec((batch,), lg.int64),
        lg.Spec((batch,), lg.bool),
        lg.Spec((batch, CHUNK, WIDTH), lg.float32),
    )
    program.warmup()
    return program


def random_streams(rng, count=300):
    """More streams than slots, each [chunks, CHUNK, WIDTH]."""
    return [rng.standard_normal((n, CHUNK, WIDTH), np.float32) for n in rng.integers(5, 20, count)]


def serve(step, streams, rng):
    """Each stream's chunks of output, and the number that were live at each tick."""
    pool, free = empty_pool(), list(range(SLOTS))
    waiting, live = list(range(len(streams))), {}
    outputs, crowds = [[] for _ in streams], []
    while waiting or live:
        for _ in range(min(rng.poisson(40), len(waiting), len(free))):
            live[waiting.pop()] = free.pop()
        crowds.append(len(live))
        ready = [n for n in live if rng.random() < 0.8]
        if not ready:
            continue
        slots = np.array([live[n] for n in ready])
        joining = np.array([not outputs[n] for n in ready])
        pool, y = step(pool, slots, joining, np.stack([streams[n][len(outputs[n])] for n in ready]))
        for n, chunk in zip(ready, np.asarray(y), strict=True):
            outputs[n].append(chunk)
            if len(outputs[n]) == len(streams[n]):
                free.append(live.pop(n))
    return outputs, crowds


def main():
    rng = np.random.default_rng(0)
    step, streams = compile_step(initial_weights(rng)), random_streams(rng)
    compiled, start = lg.compile_count(), time.perf_counter()
    outputs, crowds = serve(step, streams, rng)
    elapsed = time.perf_counter() - start
    print(f"{len(streams)} streams, up to {max(crowds)} at once, in {len(crowds)} ticks")
    print(f"{sum(map(len, outputs)) * CHUNK:,} steps in {elapsed * 1e3:.0f} ms")
    print(f"{lg.compile_count() - compiled} kernels compiled while serving")


if __name__ == "__main__":
    main()
