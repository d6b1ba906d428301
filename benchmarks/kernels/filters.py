"""IIR filters, against torchaudio's, which must be installed.

The peer filters in float32, and legato in float64. The peer has no state, so it starts each chunk
of a stream from silence, and it takes sections one by one. It is not captured in a graph.
"""

import functools

import scipy.signal
import torch

import legato as lg
from benchmarks.timing import DEVICE, Row, Work, noise, require_agreement, wall
from legato.signal import lfilter, sosfilt

CLIPS, SAMPLES = 64, 30 * 16000
CHUNKS = (1, 160), (8, 1600)


def on_device(design):
    return torch.tensor(design, dtype=torch.float32, device=DEVICE)


def their_filter(b, a, x):
    from torchaudio.functional import lfilter

    return lfilter(x, a, b, clamp=False)


def their_sections(sos, x):
    return functools.reduce(lambda y, section: their_filter(section[:3], section[3:], y), sos, x)


@torch.enable_grad()
def their_gradients(*operands):
    operands = [x.detach().requires_grad_() for x in operands]
    return torch.autograd.grad(their_filter(*operands).square().sum(), operands)


def row(name, ours, theirs, tensors, *, target=None, tolerance=1e-5, output=lambda found: found):
    work, peer = Work(name, ours, tensors), functools.partial(theirs, *tensors)
    require_agreement(name, output(work.run()), peer(), tolerance)
    seconds = wall(peer, torch.cuda.synchronize, repeats=5, warmups=1)
    return Row(name, "torchaudio", work.seconds, seconds, target)


def rows():
    torch.manual_seed(0)
    b, a = map(on_device, scipy.signal.butter(4, 0.2))
    sos = on_device(scipy.signal.butter(8, 0.2, output="sos"))
    x, size = noise(CLIPS, SAMPLES), f"{CLIPS} rows of {SAMPLES}"
    yield row(f"lfilter, order 4, {size}", lfilter, their_filter, [b, a, x], target=10)
    gradients = lg.grad(lambda b, a, x: (lfilter(b, a, x) ** 2).sum(), (0, 1, 2))
    name = f"lfilter and its three gradients, order 4, {size}"
    yield row(name, gradients, their_gradients, [b, a, x], tolerance=1e-3)
    yield row(f"sosfilt, 4 sections, {size}", sosfilt, their_sections, [sos, x])
    for streams, samples in CHUNKS:
        yield row(
            f"lfilter with its state, order 4, {streams} streams, chunks of {samples}",
            lambda b, a, x, zi: lfilter(b, a, x, zi=zi),
            lambda b, a, x, zi: their_filter(b, a, x),
            [b, a, noise(streams, samples), torch.zeros(streams, 4, device=DEVICE)],
            output=lambda found: found[0],
        )
