"""Host arrays to and from the device, and `Program.map`."""

import numpy as np
import torch

import legato as lg
from benchmarks.timing import Row, wall

NBYTES = 256 << 20
BATCH_SHAPE, BATCHES = (8192, 2048), 64


def seconds(function, wait):
    return wall(function, wait, repeats=9, warmups=2)


def require_equal(work, ours, theirs):
    if not np.array_equal(ours, theirs):
        raise SystemExit(f"{work}: the values that arrived are wrong")


def copy_rows():
    host = np.random.default_rng(0).random(NBYTES // 4, np.float32)
    pinned, tensor = lg.pinned_empty(host.shape, host.dtype), torch.from_numpy(host)
    pinned[...] = host
    locked, x, resident = tensor.pin_memory(), lg.asarray(host), tensor.cuda()
    require_equal("up", torch.from_dlpack(lg.asarray(host)).cpu(), host)
    require_equal("pinned up", torch.from_dlpack(lg.asarray(pinned)).cpu(), host)
    require_equal("down", x, host)
    pinned[...] = 0
    cases = {
        "Pageable, up": (lambda: lg.asarray(host), tensor.cuda, 3),
        "Pageable, down": (lambda: np.asarray(x), resident.cpu, 2),
        "Pinned, up": (lambda: lg.asarray(pinned), lambda: locked.cuda(non_blocking=True), 0.95),
        "Pinned, down": (
            lambda: np.copyto(pinned, x),
            lambda: locked.copy_(resident, non_blocking=True),
            0.95,
        ),
    }
    for name, (ours, theirs, target) in cases.items():
        times = seconds(ours, lg.synchronize), seconds(theirs, torch.cuda.synchronize)
        yield Row(f"{name}, 256 MiB", "PyTorch", *times, target)
    require_equal("pinned down", pinned, host)


def map_row(name, layers, finish):
    random = np.random.default_rng(0)
    width = BATCH_SHAPE[1]
    weight = lg.asarray(random.standard_normal((width, width)) / width**0.5, lg.float16)

    def network(x):
        x = x.astype(lg.float16)
        for _ in range(layers):
            x = lg.tanh(x @ weight)
        return finish(x.astype(lg.float32))

    buffers = [lg.pinned_empty(BATCH_SHAPE) for _ in range(4)]
    for buffer in buffers:
        buffer[...] = random.standard_normal(BATCH_SHAPE, np.float32)
    batches = buffers * (BATCHES // len(buffers))
    x = lg.asarray(buffers[0])
    program = lg.jit(network).compile(x)
    for batch, result in zip(buffers * 2, program.map(buffers * 2), strict=True):
        require_equal("map", result, program(batch))

    y = program(x)
    out = lg.pinned_empty(y.shape, y.dtype)
    stages = {
        "upload": seconds(lambda: lg.asarray(buffers[0]), lg.synchronize),
        "compute": wall(lambda: program(x), lg.synchronize, batch=BATCHES, repeats=3, warmups=1),
        "download": seconds(lambda: np.copyto(out, y), lg.synchronize),
    }
    whole = wall(lambda: sum(1 for _ in program.map(batches)), repeats=5, warmups=1)
    listed = ", ".join(f"{stage} {time * 1e3:.2f}" for stage, time in stages.items())
    peer = f"its slowest stage ({listed} ms)"
    return Row(f"A batch of map, {name}", peer, whole / BATCHES, max(stages.values()), 1 / 1.15)


def rows():
    yield from copy_rows()
    yield map_row("bound by upload", 6, lambda y: y[:, : y.shape[1] // 2])
    yield map_row("bound by compute", 16, lambda y: y)
    yield map_row("bound by download", 8, lambda y: lg.concat([y, -y]))
    yield map_row("with like stages", 10, lambda y: y)
