"""Hopper's persistent FlashAttention, on so few SMs that each block takes several tiles."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato.runtime import devices
from tests.backends.cuda.stand_ins import stand_in
from tests.backends.cuda.test_attention import Case, with_gradients
from tests.backends.cuda.test_attention_options import arrays, kept_on_the_cpu, like, pytorchs
from tests.support import assert_close, normal


@pytest.fixture
def few_sms(gpu):
    if devices.device_info().gpus[0].arch != 90:
        pytest.skip("needs Hopper")
    with lg.default_device(stand_in(90, sm_count=2)):
        yield


CASES = [
    Case(570, 333, heads=(3, 3), scale=-0.1),
    Case(500, 700, 128, dtype=lg.bfloat16, heads=(6, 2), causal=True),
    Case(700, 300, 80, 72, heads=(5, 1), causal=True),
    Case(510, 510, 104, window=150, dynamic=True),
    Case(380, 301, 128, mask="float"),
    pytest.param(Case(380, 401, 88, mask="keys"), marks=pytest.mark.slow),
    Case(500, 70, 40, 24),
    Case(260, 280, 256, 192, mask="bool", causal=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_and_their_gradients_are_pytorchs(case, few_sms):
    assert_close(case.found(), case.expected())


def test_dropout_drops_what_the_definition_does(few_sms):
    of_q, of_k = (1, 3, 380, 96), (1, 3, 270, 96)
    given = arrays(of_q, of_k, of_k, of_q, dtype=np.float16)
    kept = torch.tensor(kept_on_the_cpu(1, 3, 380, 270, 0.2))
    wanted = pytorchs(lambda q, k, v: (q @ k.mT * 96**-0.5).softmax(-1) * kept @ v, *given)
    f = lg.jit(lambda key, *x: with_gradients(*x, dropout=0.2, key=key))
    assert_close(f(lg.random.key(5), *given), like(wanted, np.float16))


def test_a_masked_value_that_is_not_finite_reaches_no_query(few_sms):
    q, k, v = arrays(*[(1, 4, 380, 128)] * 3, dtype=np.float16)
    wanted = pytorchs(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v, q)[0]
    for head, key, channel, value in ((0, 5, 3, np.nan), (3, 300, 77, np.inf)):
        v[0, head, key, channel] = wanted[0, head, key:, channel] = value
    found = lg.jit(lambda *x: lg.nn.attention(*x, causal=True))(q, k, v)
    assert_close(found, wanted.astype(np.float16))


@pytest.mark.parametrize("level", [-300, 0, 3000])
def test_a_max_that_keeps_rising_is_followed(few_sms, level):
    q, k, v = arrays(*[(1, 4, 760, 64)] * 3, dtype=np.float16)
    q[..., 0], k[..., 0] = 8, level + np.arange(760) // 8
    wanted = pytorchs(F.scaled_dot_product_attention, q, k, v, q)[0]
    assert_close(lg.jit(lg.nn.attention)(q, k, v), wanted.astype(np.float16))


def test_views_and_what_is_fused_in_give_the_same(few_sms):
    packed, shift = normal(2, 380, 3, 4, 64, dtype=np.float16), normal(64, dtype=np.float16)

    def f(packed, shift):
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        shared = lg.broadcast_to(k[:1], k.shape)
        found = lg.nn.attention(q + shift, shared, v).transpose(0, 2, 1, 3) * shift
        return found, lg.nn.attention(q, k[:, :, ::-1], v)

    wanted = lg.jit(f, device="reference")(packed, shift)
    assert_close(lg.jit(f)(packed, shift), wanted)
