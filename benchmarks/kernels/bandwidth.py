"""Memory-bound kernels over 256 MiB, against a copy of the same bytes."""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.timing import Row, graphed, require_agreement, wall

NBYTES = 256 << 20
BATCH = 40


def cases(width):
    """For each work: legato's function, and PyTorch's to check it against."""
    return {
        "Elementwise chain": (
            lambda x, w, b: lg.tanh(x * 1.5 + 0.25) * x - lg.maximum(x, 0),
            lambda x, w, b: torch.tanh(x * 1.5 + 0.25) * x - x.relu(),
        ),
        "Softmax": (lambda x, w, b: lg.nn.softmax(x), lambda x, w, b: x.softmax(-1)),
        "Layer norm": (
            lambda x, w, b: lg.nn.layer_norm(x, width, w, b),
            lambda x, w, b: F.layer_norm(x, [width], w, b),
        ),
        "Transpose": (lambda x, w, b: x.T, lambda x, w, b: x.T),
    }


def copy_seconds(x):
    target = torch.empty_like(x)
    graph, _ = graphed(lambda: [target.copy_(x) for _ in range(BATCH)])
    # The copy at its best: the driver's or a kernel's, whichever is faster on this card.
    other, _ = graphed(lambda: [torch.neg(x, out=target) for _ in range(BATCH)])
    return min(wall(g.replay, torch.cuda.synchronize) for g in (graph, other)) / BATCH


def measure(dtype, width, tolerance):
    x = torch.randn(NBYTES // dtype.itemsize // width, width, device="cuda", dtype=dtype)
    tensors = [x, *torch.randn(2, width, device="cuda", dtype=dtype)]
    arrays = [lg.asarray(tensor.cpu().numpy(), device="cuda") for tensor in tensors]
    copy = copy_seconds(x)

    for name, (ours, theirs) in cases(width).items():
        work = f"{name}, {arrays[0].dtype} {x.shape[0]}×{width}"  # noqa: RUF001
        program = lg.jit(ours).compile(*arrays)
        if len(program.explain().kernels) != 1:
            raise SystemExit(f"{work} is not one kernel:\n{program.explain()}")
        require_agreement(work, program(*arrays), theirs(*tensors), tolerance)
        seconds = wall(lambda p=program: p(*arrays), lg.synchronize, batch=BATCH)
        yield Row(work, f"copy, {2 * NBYTES / copy / 1e12:.2f} TB/s", seconds, copy, 0.8)


def rows():
    yield from measure(torch.float32, 4096, 1e-6)
    yield from measure(torch.float16, 1024, 2e-3)
