"""im2col against PyTorch's unfold, and convolutions against cuDNN.

For im2col each side writes its own layout. Convolutions are chained 20 times in one graph on both
sides, so that none overlap.
"""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.timing import Work, noise

#: The batch, the channels in and out, and the side of the image.
SHAPES = [(64, 64, 56), (64, 256, 14), (1, 256, 14)]
#: Each takes the result of the one before, so that neither side can run two at once.
REPETITIONS = 20


def im2col_work(n=64, c=64, h=56):
    name = f"im2col, float32 {n}×{c}×{h}×{h}, 3×3"  # noqa: RUF001
    return Work(name, lambda x: lg.nn.im2col(x, 3, padding=1), [noise(n, c, h, h)])


def im2col_row():
    return im2col_work().against(
        "unfold in a graph",
        lambda x: F.unfold(x, 3, padding=1),
        target=3,
        tolerance=0,
        arrange=lambda columns: columns.mT.flatten(0, 1),
    )


def random_weight(c):
    """Scaled so that a result is about as large as its input."""
    return noise(c, c, 3, 3, dtype=torch.float16) / (9 * c) ** 0.5


def convolution_work(n, c, h, weight=None):
    captured = lg.asarray(random_weight(c) if weight is None else weight)

    def ours(x):
        for _ in range(REPETITIONS):
            x = lg.nn.conv2d(x.transpose(0, 3, 1, 2), captured, padding=1).transpose(0, 2, 3, 1)
        return x

    name = f"3×3 convolution, float16 {n}×{c}×{h}×{h}"  # noqa: RUF001
    return Work(name, ours, [noise(n, h, h, c, dtype=torch.float16)], REPETITIONS)


def convolution_row(n, c, h):
    weight = random_weight(c)
    channels_last = weight.to(memory_format=torch.channels_last)

    def theirs(x):
        for _ in range(REPETITIONS):
            x = F.conv2d(x.permute(0, 3, 1, 2), channels_last, padding=1).permute(0, 2, 3, 1)
        return x

    work = convolution_work(n, c, h, weight)
    return work.against("cuDNN in a graph", theirs, target=0.7, tolerance=1e-2)


def rows():
    torch.manual_seed(0)
    yield im2col_row()
    for shape in SHAPES:
        yield convolution_row(*shape)
