"""Attention and its gradients, against FlashAttention 2 and cuDNN.

Short work is repeated in one graph on both sides, each repetition taking the results of the one
before, so that none overlap.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import legato as lg
from benchmarks.timing import Work, noise


class Case(NamedTuple):
    #: [B, H, T, D]
    shape: tuple[int, int, int, int]
    causal: bool = False
    #: Each takes the results of the one before, so that neither side can run two at once.
    repetitions: int = 1

    @property
    def name(self):
        sizes = "×".join(map(str, self.shape))  # noqa: RUF001
        return f"Attention, bfloat16 {sizes}" + ", causal" * self.causal


CASES = [
    Case((1, 12, 128, 64), repetitions=20),
    Case((1, 20, 1500, 64), repetitions=10),
    Case((16, 20, 1500, 64)),
    Case((4, 16, 4096, 128), causal=True),
]
FLASH = "FlashAttention 2 in a graph"
CUDNN = "cuDNN in a graph"
TOLERANCE = 2e-2


def inputs(case):
    """q, k, v and a cotangent. The scale of v makes up for averaging, so a chain stays in range."""
    q, k, v, cotangent = (noise(*case.shape, dtype=torch.bfloat16) for _ in range(4))
    return q, k, v * (case.shape[2] ** 0.5 / 4), cotangent


def forward(attend, repetitions, q, k, v):
    for _ in range(repetitions):
        q = attend(q, k, v)
    return q


def backward(vjp, attend, repetitions, q, k, v, cotangent):
    """Each output and each gradient is used or returned, so that none can be left out."""
    outputs = []
    for _ in range(repetitions):
        output, pull_back = vjp(attend, q, k, v)
        outputs.append(output)
        q, k, cotangent = pull_back(cotangent)
    return *outputs, q, k, cotangent


@torch.enable_grad()
def torch_vjp(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return output.detach(), partial(torch.autograd.grad, output, leaves)


def torch_attention(backend, causal, q, k, v):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def forward_work(case):
    ours = partial(forward, partial(lg.nn.attention, causal=case.causal), case.repetitions)
    return Work(case.name, ours, inputs(case)[:3], case.repetitions)


def backward_work(case):
    ours = partial(backward, lg.vjp, partial(lg.nn.attention, causal=case.causal), case.repetitions)
    # The peer's backward would copy what does not lie in memory as [B, T, H, D].
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(case)]
    return Work(f"{case.name}, forward and backward", ours, tensors, case.repetitions)


def forward_rows(case):
    work = forward_work(case)
    for peer, backend, target in (
        (FLASH, SDPBackend.FLASH_ATTENTION, 1.1),
        (CUDNN, SDPBackend.CUDNN_ATTENTION, 0.8),
    ):
        theirs = partial(forward, partial(torch_attention, backend, case.causal), case.repetitions)
        yield work.against(peer, theirs, target=target, tolerance=TOLERANCE)


def backward_row(case):
    attend = partial(torch_attention, SDPBackend.FLASH_ATTENTION, case.causal)
    theirs = partial(backward, torch_vjp, attend, case.repetitions)
    # Rounding errors add up along a chain of gradients.
    tolerance = TOLERANCE * case.repetitions**0.5
    return backward_work(case).against(FLASH, theirs, target=0.8, tolerance=tolerance)


def rows():
    torch.manual_seed(0)
    for case in CASES:
        yield from forward_rows(case)
    yield from map(backward_row, CASES)
