"""One op at one shape, written for both sides. It holds no tensor until it is measured."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    #: Takes the shape and the device. Floats are then cast to `dtype`.
    fill: Callable
    #: None for that of the problem.
    dtype: torch.dtype | None = None
    #: A model would hold it, so a forward program captures it as a constant.
    is_weight: bool = False
    has_gradient: bool = True

    def make(self, dtype, device):
        return self.fill(self.shape, device).to(self.dtype or dtype)


def normal(*shape, scale=1.0, mean=0.0, **options):
    def fill(shape, device):
        return torch.empty(shape, device=device).normal_(mean, scale)

    return Operand(shape, fill, **options)


def weight(*shape, scale=1.0, mean=0.0):
    return normal(*shape, scale=scale, mean=mean, is_weight=True)


def integers(*shape, below):
    def fill(shape, device):
        return torch.randint(below, shape, device=device)

    return Operand(shape, fill, torch.int64, has_gradient=False)


def distinct(*shape, below, dtype=torch.int64):
    """Integers that do not repeat along the last axis."""

    def fill(shape, device):
        return torch.rand(*shape[:-1], below, device=device).argsort()[..., : shape[-1]].clone()

    return Operand(shape, fill, dtype, has_gradient=False)


@dataclass(frozen=True)
class Peer:
    """One way to do it in PyTorch."""

    name: str
    function: Callable
    #: Lays the operands out in memory as it likes them, which is not timed.
    arrange: Callable = lambda *tensors: tensors
    #: It is a backend that does not take every shape.
    may_decline: bool = False
    is_compiled: bool = False


def eager(function):
    return [Peer("eager", function)]


def eager_and_compiled(function):
    return [*eager(function), Peer("compiled", function, is_compiled=True)]


@dataclass(frozen=True)
class Problem:
    work: str
    dtype: torch.dtype
    operands: Sequence[Operand]
    ours: Callable
    peers: Sequence[Peer]
    #: The result's gradients for all operands that have one are computed too.
    backward: bool = False
    #: What gives the expected result from wider operands, if not the first peer.
    reference: Callable | None = None
    #: For random results: from legato's forward function and the operands, makes the `reference`.
    reveal: Callable | None = None
    flops: int = 0
    #: The elements of its largest array that is not an operand, the reference's included.
    elements: int = 0

    @property
    def name(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.work}, {dtype}" + ", with backward" * self.backward

    @property
    def largest(self):
        return max(self.elements, *(math.prod(x.shape) for x in self.operands))


def by(*sizes):
    return "×".join(map(str, sizes))  # noqa: RUF001
