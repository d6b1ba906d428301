"""The FP8 GEMM: what fuses around it, each tiling, and the precision of its sums."""

from dataclasses import replace

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.kernels.gemm import gemm_tiling
from legato.backends.cuda.kernels.gemm.gemm_tiling import Tiling
from legato.backends.cuda.target import Target
from legato.ops.linalg.fp8_matmul import fp8_matmul
from legato.runtime.devices import get_device
from tests.backends.cuda.stand_ins import stand_in
from tests.ops.test_fp8_matmul import E4M3, dequantized, rounded, weight
from tests.support import assert_close, kernel_names, normal


@pytest.fixture(params=["own", 89])
def fp8_gpu(request, gpu):
    with lg.default_device(gpu if request.param == "own" else stand_in(request.param)):
        yield


def projection(n, k, groups, seed, bias=False):
    operands = *weight(n, k, groups, seed), *[normal(n, dtype=lg.float16)] * bias
    return lambda x: fp8_matmul(x, *map(lg.asarray, operands))


def swiglu(groups):
    gate, up, down = (projection(256, 256, groups, seed) for seed in (0, 2, 4))
    return lambda x: x + down(lg.nn.silu(gate(y := lg.nn.rms_norm(x, 256))) * up(y))


def qkv(groups):
    q, k, v = (projection(n, 256, groups, n + s, s == 0) for s, n in enumerate((128, 64, 64)))

    def heads(x):
        return x.reshape(*x.shape[:2], -1, 64).transpose(0, 2, 1, 3)

    return lambda x: lg.nn.attention(*(heads(p(lg.nn.rms_norm(x, 256))) for p in (q, k, v)))


def glu(groups):
    return lambda x: lg.nn.glu(projection(2 * 72, 256, groups, 0, bias=True)(x))


def transposed(groups):
    return lambda x: projection(131, 256, groups, 0)(x[0]).T


def offset(groups):
    qweight, scales = weight(41, 272, 1)
    return lambda x: fp8_matmul(
        x[..., :100], lg.asarray(qweight)[1:, 3:103], lg.asarray(scales)[1:]
    )


X = normal(2, 150, 256, dtype=lg.float16)
GEMM = ["row_reduce", "fp8_gemm"]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("block", "kernels"), [(swiglu, 2 * GEMM), (qkv, [*GEMM, "attention"])])
def test_an_input_is_quantised_once_in_its_norm_and_its_gemms_are_one(block, kernels, groups):
    assert kernel_names(block(groups), X, target="sm_90" if groups == 1 else "sm_89") == kernels


@pytest.mark.parametrize("target", ["sm_86", "sm_100"])
def test_other_gpus_say_why_they_have_no_kernel(target):
    report = lg.jit(fp8_matmul).compile(X, *weight(8, 256, 1), target=target).explain()
    assert "fp8_gemm needs sm_89, sm_90 or sm_120" in report.declined[0]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("block", [swiglu, qkv, glu, transposed, offset])
def test_epilogues_agree_with_the_reference(fp8_gpu, block, groups):
    # A last bit of a result that is quantised again may move it to the next e4m3.
    function, tolerance = block(groups), 2e-2 if block in (swiglu, qkv) else None
    assert_close(lg.jit(function)(X), lg.jit(function, device="reference")(X), tolerance)


TILINGS = [
    Tiling(128, 256, persistent=True, multicast=2, epilogue_warps=3),
    Tiling(256, 128, persistent=True, epilogue_warps=3),
    Tiling(128, 176, persistent=True, epilogue_warps=3),
    Tiling(128, 128, persistent=True, multicast=2),
    Tiling(64, 96, blocks_per_sm=2),
    Tiling(64, 64, k_splits=8),
]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize(("k", "groups"), [(48, 1), (1424, 1), (1280, 10), (768, 3)])
def test_every_tiling_is_exact_at_any_size(gpu, monkeypatch, tiling, k, groups):
    if not Target.of(get_device(gpu).arch).has_wgmma:
        pytest.skip("needs sm_90")
    monkeypatch.setattr(gemm_tiling, "choose", lambda *_: (replace(tiling, has_scales=True),))
    specs = (["m", k], lg.bfloat16), (["n", k], E4M3), (["n", groups, 1],), (["n"], lg.bfloat16)
    program = lg.jit(fp8_matmul).compile(*(lg.Spec(*spec) for spec in specs))
    rng = np.random.default_rng(0)
    for m, n in [(2501, 2307), (256, 512), (3, 5), (130, 9), (0, 8)]:
        # Small integers times powers of two, with a 7 in each row, which becomes 448.
        x, qweight = rng.integers(-3, 4, (m, k)), rng.integers(-2, 3, (n, k)).astype(E4M3)
        x[:, 0] = 7
        x, scales = (
            x * 2.0 ** rng.integers(-2, 3, (m, 1)),
            2.0 ** rng.integers(3, size=(n, groups, 1)),
        )
        scales[: n // 2] = scales[np.arange(n // 2) // 128]
        bias = rng.integers(-9, 9, n)
        found = program(
            x.astype(lg.bfloat16), qweight, scales.astype("f"), bias.astype(lg.bfloat16)
        )
        wanted = x @ dequantized(qweight, scales).T + bias
        assert np.array_equal(found, wanted.astype("f").astype(lg.bfloat16)), (m, n)


@pytest.mark.parametrize("groups", [1, 128])
def test_a_long_sum_of_one_sign_loses_no_more_than_a_short_one(fp8_gpu, groups):
    rng, k = np.random.default_rng(0), 16384
    x, qweight = rng.random((1024, k), "f"), (rng.random((1024, k), "f") * 448).astype(E4M3)
    scales = np.ones((1024, groups, 1), "f")
    found = np.asarray(lg.jit(fp8_matmul)(x, qweight, scales))[:8]
    np.testing.assert_allclose(found, rounded(x[:8]) @ qweight.astype("f").T, rtol=1e-3)
