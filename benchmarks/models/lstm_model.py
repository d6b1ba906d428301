"""A speech model made of `nn.LSTM`, unchanged, under `backend="legato"` and in eager with cuDNN.

All of the Python on both sides counts, and neither uses TF32. The host bounds eager cuDNN, which
launches kernels at every step, so it is also timed in a graph.
"""

import copy
from functools import partial

import torch

from benchmarks.models.unchanged import SLACK, TOLERANCE
from benchmarks.timing import DEVICE, Row, graphed, in_turns

PEER = "eager PyTorch, cuDNN"
TARGET = 1.3
FEATURES, CLASSES, LAYERS = 80, 1024, 4


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = torch.nn.LSTM(FEATURES, width, LAYERS, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * width, CLASSES, bias=False)
        # With PyTorch's own weights the input dies out, and the biases alone would agree.
        for name, weight in self.lstm.named_parameters():
            if name.startswith("weight_ih"):
                torch.nn.init.normal_(weight, std=3 * weight.shape[1] ** -0.5)

    def forward(self, features):
        return self.head(self.lstm(features)[0])


@torch.no_grad()
def _rows(dtype, device, batch, frames, width):
    torch.manual_seed(0)
    model = Model(width).eval().to(device, dtype)
    features = torch.randn(batch, frames, FEATURES).to(device, dtype)
    name = f"{LAYERS} bidirectional LSTM layers of {width}, {batch}×{frames} frames"  # noqa: RUF001
    name += ", " + str(dtype).removeprefix("torch.")
    sides = torch.compile(model, backend="legato", fullgraph=True, dynamic=False), model

    exact = copy.deepcopy(model).double()(features.double())
    error, usual = ((side(features) - exact).norm() / exact.norm() for side in sides)
    if not error <= SLACK * usual + TOLERANCE:
        raise SystemExit(f"{name}: outputs are off by {error:.2g}, and eager's {usual:.2g}")

    steps = [partial(side, features) for side in sides]
    steps.append(graphed(steps[1])[0].replay)
    ours, eager, replayed = in_turns(
        [(x, torch.cuda.synchronize) for x in steps], batch=5, repeats=1
    )
    return [
        Row(name, PEER, ours, eager, TARGET),
        Row(name, "cuDNN in a graph", ours, replayed, None),
    ]


def rows(device=DEVICE, batch=16, frames=500, width=512):
    for dtype in (torch.float16, torch.float32):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = _rows(dtype, device, batch, frames, width)
        yield from found
