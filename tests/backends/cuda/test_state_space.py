"""`selective_scan` and `ssd`, against their token-by-token form in PyTorch."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import normal

LIMITS = {lg.bfloat16: 1e-2, lg.float16: 1.5e-3, lg.float32: 1e-5, lg.float64: 1e-12}


def recurrence(x, dt, a, b, c, d=None, state=None, cu_seqlens=None):
    op = lg.nn.ssd if x.ndim == 4 else lg.nn.selective_scan
    return op(x, dt, a, b, c, d, initial_state=state, cu_seqlens=cu_seqlens)


def token_by_token(x, dt, a, b, c, d, state, cu_seqlens=None):
    if cu_seqlens is not None:
        parts = [
            token_by_token(x[:, i:j], dt[:, i:j], a, b[:, i:j], c[:, i:j], d, state[n, None])
            for n, (i, j) in enumerate(itertools.pairwise(cu_seqlens))
        ]
        return torch.cat([y for y, _ in parts], 1), torch.cat([last for _, last in parts])
    if x.ndim == 4:
        b, c = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (b, c))
        dt, a, d = dt[..., None], a[:, None, None], d[:, None]
    outputs = [x[:, :0]]
    for x_t, dt_t, b_t, c_t in zip(*(y.unbind(1) for y in (x, dt, b, c)), strict=True):
        state = (dt_t[..., None] * a).exp() * state + (dt_t * x_t)[..., None] * b_t[..., None, :]
        outputs.append(((state * c_t[..., None, :]).sum(-1) + d * x_t)[:, None])
    return torch.cat(outputs, 1), state


def in_float64(arrays):
    return [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]


def expected(arrays, cotangents, bounds=None):
    """The results and the seven gradients."""
    tensors = in_float64(arrays)
    results = token_by_token(*tensors, bounds)
    gradients = torch.autograd.grad(results, tensors, in_float64(cotangents))
    return [x.detach().numpy() for x in (*results, *gradients)]


def errors(found, wanted):
    """Relative, in the L2 norm."""
    assert [x.shape for x in found] == [y.shape for y in wanted]
    pairs = zip(found, wanted, strict=True)
    return [np.linalg.norm(np.asarray(x).astype("f8") - y) / np.linalg.norm(y) for x, y in pairs]


@dataclass(frozen=True)
class Case:
    length: int
    #: Those of `selective_scan`, or the heads and their channels for `ssd`.
    channels: tuple[int, ...]
    size: int
    dtype: np.dtype = lg.bfloat16
    groups: int = 1
    batch: int = 2
    bounds: tuple[int, ...] | None = None
    dynamic: bool = False
    decay: float = 1

    def inputs(self):
        """The seven operands, and the cotangents of both results."""
        wide, is_ssd = lg.result_type(self.dtype, lg.float32), len(self.channels) == 2
        tokens, heads = (1 if self.bounds else self.batch, self.length), self.channels[0]
        x, of_y = normal(2, *tokens, *self.channels).astype(self.dtype)
        b, c = normal(2, *tokens, *[self.groups] * is_ssd, self.size).astype(self.dtype)
        dt = np.exp(normal(*tokens, heads) - 3).astype(wide)
        a = (-np.exp(normal(heads, *[self.size] * (not is_ssd))) * self.decay).astype(wide)
        count = len(self.bounds) - 1 if self.bounds else self.batch
        state, of_state = normal(2, count, *self.channels, self.size).astype(wide)
        return [x, dt, a, b, c, normal(heads).astype(wide), state], [of_y, of_state]

    def jitted(self):
        """The results and gradients as a function, and its arguments."""

        def f(tokens, states, a, d):
            x, dt, b, c, of_y = tokens
            results, pull_back = lg.vjp(
                lambda *xs: recurrence(*xs, self.bounds), x, dt, a, b, c, d, states[0]
            )
            return [*results, *pull_back((of_y, states[1]))]

        (x, dt, a, b, c, d, state), (of_y, of_state) = self.inputs()
        axes = {"tokens": {1: "t"} | ({} if self.bounds else {0: "b"}), "states": {0: "b"}}
        arguments = [x, dt, b, c, of_y], [state, of_state], a, d
        return lg.jit(f, dynamic=axes if self.dynamic else None), arguments

    def errors(self):
        f, arguments = self.jitted()
        (x, dt, b, c, of_y), (state, of_state), a, d = arguments
        found, arrays = f(*arguments), [x, dt, a, b, c, d, state]
        assert [y.dtype for y in found] == [y.dtype for y in (x, state, *arrays)]
        return errors(found, expected(arrays, [of_y, of_state], self.bounds))

    def check(self):
        found = self.errors()
        assert all(error <= LIMITS[self.dtype] for error in found), found


FEW_CASES = [
    Case(70, (4, 3), 5, lg.float64, groups=2, dynamic=True),
    Case(140, (5,), 3, lg.float32, bounds=(0, 0, 64, 64, 65, 140, 140), dynamic=True),
    Case(1, (2, 8), 16),
]


@pytest.mark.parametrize("case", FEW_CASES, ids=str)
def test_the_definition_and_its_gradients(case, cpu):
    case.check()
