"""Host arrays to and from the device, and `Program.map`.

A pageable download makes a new array, so it pays for its pages; PyTorch's are small, and NumPy's
large. Batches from an iterator take about 0.15 ms more than those of a list on an H200.
"""

import numpy as np
import torch

import legato as lg
from benchmarks.timing import Row, in_turns

NBYTES = 256 << 20
BATCH_SHAPE, BATCHES = (8192, 2048), 96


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
        sides = (ours, lg.synchronize), (theirs, torch.cuda.synchronize)
        yield Row(f"{name}, 256 MiB", "PyTorch", *in_turns(sides, repeats=1), target)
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
    sides = [
        (lambda: [lg.asarray(buffer).shape for buffer in buffers], lg.synchronize),
        (lambda: [program(x).shape for _ in buffers], lg.synchronize),
        (lambda: [np.copyto(out, y) for _ in buffers], lg.synchronize),
        (lambda: sum(1 for _ in program.map(batches)), lg.synchronize),
    ]
    *stages, whole = in_turns(sides, repeats=1)
    stages = [seconds / len(buffers) for seconds in stages]
    peer = f"its slowest stage, of {', '.join(f'{x * 1e3:.2f}' for x in stages)} ms"
    return Row(f"A batch of map, {name}", peer, whole / BATCHES, max(stages), 1 / 1.15)


def rows():
    yield from copy_rows()
    yield map_row("bound by upload", 6, lambda y: y[:, : y.shape[1] // 2])
    yield map_row("bound by compute", 16, lambda y: y)
    yield map_row("bound by download", 8, lambda y: lg.concat([y, -y]))
    yield map_row("with like stages", 10, lambda y: y)
