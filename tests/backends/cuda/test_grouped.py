"""The kernels of a mixture of experts."""

import numpy as np
import pytest

import legato as lg
from legato import nn
from tests.backends.cuda.stand_ins import stand_in
from tests.conftest import on_device
from tests.experts import (
    block,
    block_case,
    choices,
    gradients,
    products,
    stacked,
    wide,
    with_gradients,
)
from tests.support import assert_close, kernel_names, normal

BF16, F16, F32 = lg.bfloat16, lg.float16, lg.float32
#: Tokens, top-k, experts, the two sizes, the dtype and the format.
BLOCKS = [
    (1, 8, 16, 2048, 768, BF16, None),
    (3, 2, 5, 1064, 200, F16, None),
    (2, 3, 4, 70, 37, BF16, None),
    (2, 2, 4, 260, 72, F32, None),
    (1, 8, 16, 1024, 768, BF16, "int4"),
    (4, 1, 4, 176, 80, F16, "int4-16"),
    (2, 2, 4, 192, 128, BF16, "int8"),
    (2, 2, 4, 160, 96, F16, "e4m3"),
    (2, 2, 4, 96, 64, F32, "int4"),
    (16, 4, 300, 264, 136, BF16, None),
    (70, 4, 600, 64, 24, F16, None),
    (700, 8, 16, 328, 200, BF16, None),
    (200, 2, 4, 70, 37, F16, None),
    (200, 2, 4, 132, 72, F32, None),
    (30, 4, 8, 288, 160, BF16, "int4"),
    (300, 2, 4, 192, 128, F16, "int8"),
    (30, 2, 4, 160, 96, BF16, "e4m3"),
    (30, 2, 4, 96, 64, BF16, "e5m2"),
    (30, 2, 4, 96, 48, F32, "int4-16"),
]
#: Tokens, top-k, the weights' shape and the dtype.
GRADIENTS = [
    (500, 3, (6, 200, 328), BF16),
    (20, 2, (9, 136, 72), F16),
    (150, 2, (3, 37, 70), BF16),
    (150, 2, (3, 132, 100), F32),
]


@pytest.fixture(params=["own", 86, 75])
def each_gpu(request, gpu):
    yield from on_device(gpu if request.param == "own" else stand_in(request.param))


def gradient_case(tokens, top_k, shape, dtype):
    x, cotangent = normal(tokens, 1, shape[2], dtype=dtype), normal(tokens, top_k, shape[1])
    groups = choices(tokens, top_k, experts=shape[0])
    return x, stacked(shape, dtype)[0], groups, cotangent.astype(dtype)


def route(logits, count):
    shares, chosen = lg.top_k(nn.softmax(logits), count)
    return shares / shares.sum(-1, keepdims=True), chosen


@pytest.mark.parametrize("case", BLOCKS, ids=str)
def test_a_block_of_experts_agrees_with_numpy(case, each_gpu):
    operands, expected = block_case(*case)
    assert_close(lg.jit(block)(*operands), expected)


@pytest.mark.parametrize("case", GRADIENTS, ids=str)
def test_gradients_agree_with_numpy_and_repeat_their_bits(case, each_gpu):
    operands, compiled = gradient_case(*case), lg.jit(with_gradients)
    expected = [products(*operands[:3]), *gradients(*operands)]
    first = compiled(*operands)
    assert_close(first, [x.astype(case[-1]) for x in expected])
    assert_close(compiled(*operands), first, tolerance=0)


@pytest.mark.parametrize("tokens", [2, 90])
def test_gate_and_up_may_be_halves_of_one_weight_or_both_be_wanted(tokens, gpu):
    def both(x, joined, gate, up, groups):
        halves = nn.grouped_matmul(x, joined, groups)
        first, second = (nn.grouped_matmul(x, w, groups) for w in (gate, up))
        return [halves[..., :72] * halves[..., 72:], first * second, first + 1]

    x, groups = normal(tokens, 1, 64, dtype=F16), choices(tokens, 2, experts=4)
    joined = stacked((4, 144, 64), F16)[0]
    gate, up = joined[:, :72], joined[:, 72:]
    first, second = (products(x, w, groups) for w in (gate, up))
    expected = [y.astype(F16) for y in (first * second, first * second, first + 1)]
    assert_close(lg.jit(both)(x, joined, gate, up, groups), expected)


@pytest.mark.parametrize(("length", "count", "dtype"), [(128, 8, F32), (5, 5, F32), (300, 32, F16)])
def test_a_router_takes_the_likeliest_and_of_equals_the_earliest(length, count, dtype, each_gpu):
    logits = np.round(normal(9, length) * 2).astype(dtype) / 2
    logits[0, 1], logits[1, 2] = -np.inf, np.nan
    weights = np.exp(wide(logits))
    chosen = np.argsort(-weights, stable=True)[:, :count]
    top = np.take_along_axis(weights, chosen, -1)
    top[1], chosen[1] = np.nan, np.arange(count)
    expected = (top / top.sum(-1, keepdims=True)).astype(dtype), chosen
    assert_close(lg.jit(lambda x: route(x, count))(logits), expected)


def test_weights_that_were_fetched_for_earlier_groups_are_not_used(gpu):
    (x, gain, *weights, _, _), _ = block_case(1, 4, 32, 256, 128, F32)

    def layers(x, logits):
        for each in logits:
            x = block(x, gain, *weights, *route(each + 0 * x[:, :1], 4)[::-1])
        return x

    compiled, on_host = lg.jit(layers), lg.jit(layers, device="reference")
    for seed in range(4):
        logits = list(normal(3, 1, 32, seed=seed))
        assert_close(compiled(x, logits), on_host(x, logits))


def test_a_decode_step_has_one_launch_for_the_choice_and_two_for_the_experts():
    (x, gain, *weights, _, _), _ = block_case(1, 4, 8, 64, 32, BF16)

    def layer(x, router):
        shares, chosen = route(nn.linear(nn.rms_norm(x, 64, gain, 1e-6), router).astype(F32), 4)
        return block(x, gain, *weights, chosen, shares)

    names = kernel_names(layer, x, lg.Spec([8, 64], BF16))
    assert names == ["gemv", "softmax_top_k", "grouped_gemv", "grouped_gemv"]


def test_many_rows_are_sorted_once_for_two_gemms():
    names = kernel_names(block, *block_case(40, 2, 4, 64, 32, BF16)[0])
    assert [x for x in names if "sort" in x or "group" in x] == [
        "bitonic_sort",
        "group_offsets",
        "grouped_gemm",
        "grouped_gemm",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_120"])
def test_the_kernels_compile_for_other_gpus(target):
    for case in (BLOCKS[4], BLOCKS[7], BLOCKS[11], BLOCKS[14]):
        assert "grouped_gem" in str(kernel_names(block, *block_case(*case)[0], target=target))
    operands = gradient_case(*GRADIENTS[0])
    assert "grouped_wgrad" in kernel_names(with_gradients, *operands, target=target)
