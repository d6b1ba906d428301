"""The GEMM template. Operands are small integers, so that the right results are exact."""

import itertools

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.kernels.gemm import gemm, gemm_tiling
from legato.backends.cuda.kernels.gemm.gemm_tiling import Problem, Tiling
from legato.backends.cuda.target import Target
from legato.runtime.devices import get_device
from tests.backends.cuda.test_cublas import exact, integers
from tests.backends.cuda.test_other_gpus import plan_of
from tests.support import TOLERANCES, assert_close, kernel_names, normal

linear = lg.nn.linear


@pytest.fixture
def always(monkeypatch):
    """Takes the GEMMs that cuBLASLt does as well, too."""
    monkeypatch.setattr(gemm, "library_yields", lambda node, target: "always")


def glu(x, w, b):
    both, half = linear(x, w, b), w.shape[0] // 2
    return both[..., :half] * lg.nn.sigmoid(both[..., half:])


def by_heads(x):
    return x.reshape(*x.shape[:2], -1, 64).transpose(0, 2, 1, 3)


def attend(x, q, k, v, bias):
    return lg.nn.attention(*map(by_heads, (linear(x, q, bias), linear(x, k), linear(x, v))))


#: A function, its operands' shapes, and its kernels.
EPILOGUES = {
    "gelu": (lambda *a: lg.nn.gelu(linear(*a)), [(300, 136), (264, 136), (264,)], ["gemm"]),
    "scaled residual": (
        lambda x, w, b, r: r + 0.5 * linear(x, w, b),
        [(3, 111, 72), (200, 72), (200,), (3, 111, 200)],
        ["gemm"],
    ),
    "swiglu": (
        lambda x, gate, up: lg.nn.silu(linear(x, gate)) * linear(x, up),
        [(2, 150, 72), (192, 72), (192, 72)],
        ["gemm"],
    ),
    "glu": (glu, [(2, 150, 72), (272, 72), (272,)], ["gemm"]),
    "glu, transposed": (lambda *a: glu(*a).mT, [(2, 152, 72), (256, 72), (256,)], ["gemm"]),
    "kept for a gradient": (
        lambda *a: (y := linear(*a), lg.nn.gelu(y), y.sum(0)),
        [(300, 72), (264, 72), (264,)],
        ["gemm", "column_reduce"],
    ),
    "odd width": (linear, [(177, 72), (1003, 72), (1003,)], ["gemm"]),
    "odd width and residual": (
        lambda x, w, r: lg.tanh(linear(x, w)) + r,
        [(177, 72), (131, 72), (177, 131)],
        ["gemm"],
    ),
    "float32 result": (
        lambda x, w: linear(x, w).astype(lg.float32),
        [(177, 72), (131, 72)],
        ["gemm"],
    ),
    "relative positions": (
        lambda q, p: by_heads(q) @ by_heads(p).mT,
        [(3, 75, 128), (1, 149, 128)],
        ["gemm"],
    ),
    "heads": (lambda x, w: by_heads(-linear(x, w)), [(2, 90, 72), (128, 72)], ["gemm"]),
    "qkv": (
        lambda x, *rest: attend(x * 2, *rest),
        [(2, 90, 72), (256, 72), (64, 72), (64, 72), (256,)],
        ["map", "gemm", "attention"],
    ),
    "reversed and offset": (lambda x, w: -(x[::-1, 1:] @ w), [(99, 65), (64, 72)], ["map", "gemm"]),
    "odd broadcast": (lambda w, x: -(w @ x), [(70, 33), (3, 33, 80)], ["map", "gemm"]),
    "outer product": (lambda x, w: -(x @ w), [(300, 1), (1, 77)], ["gemm"]),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_what_follows_a_matmul_is_its_epilogue(name, always):
    function, shapes, kernels = EPILOGUES[name]
    specs = [lg.Spec(shape, lg.float16) for shape in shapes]
    for arch in (86, 90):
        plan = plan_of(function, *specs, backend=CudaBackend(Target.of(arch)))
        assert [step.call.name_at({}) for step in plan.steps] == kernels


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_agree_with_the_reference(any_gpu, name, always):
    function, shapes, _ = EPILOGUES[name]
    arrays = [normal(*shape, dtype=lg.float16, seed=n) / 3 for n, shape in enumerate(shapes)]
    wanted = lg.jit(function, device="reference")(*arrays)
    assert_close(lg.jit(function)(*arrays), wanted, TOLERANCES[lg.float16])


TILINGS = [
    Tiling(128, 256, persistent=True, multicast=2),
    Tiling(128, 192, persistent=True),
    Tiling(256, 128, persistent=True),
    Tiling(128, 128, blocks_per_sm=2),
    Tiling(64, 64, k_splits=8),
]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("layout", ["NNN", "NTN", "TNT", "TTN"])
def test_every_tiling_is_exact_in_every_layout_at_any_size(
    gpu, monkeypatch, always, tiling, layout
):
    if not Target.of(get_device(gpu).arch).has_wgmma:
        pytest.skip("needs sm_90")
    monkeypatch.setattr(gemm_tiling, "choose", lambda problem, target: (tiling,))
    dtype, rng = lg.bfloat16 if layout[0] == "T" else lg.float16, np.random.default_rng(0)

    def laid(*arrays):
        return [x.mT if how == "T" else x for x, how in zip(arrays, layout, strict=False)]

    def function(a, b, bias):
        result = lg.matmul(*laid(a, b)) + bias
        return result.mT if layout[2] == "T" else result

    shapes = [["b", *"mk"[:: -1 if layout[0] == "T" else 1]]]
    shapes += [["b", *"kn"[:: -1 if layout[1] == "T" else 1]], ["n"]]
    program = lg.jit(function).compile(*(lg.Spec(shape, dtype) for shape in shapes))
    assert program.explain().kernels[-1].name == "gemm"
    # Many tiles for each block, one, a K with fewer steps than splits, and nothing to do.
    sizes = [(3, 1501, 2307, 77), (2, 256, 512, 512), (1, 3, 5, 900), (70, 130, 9, 1)]
    for batch, m, n, k in [*sizes, (2, 9, 17, 0), (2, 0, 8, 8), (0, 8, 8, 8)]:
        a, b, bias = (integers(rng, dtype, *s) for s in ((batch, m, k), (batch, k, n), (n,)))
        wanted = (exact(a, b) + bias.astype(np.float32)).astype(dtype)
        found = np.asarray(program(*laid(a, b), bias))
        assert np.array_equal(found.mT if layout[2] == "T" else found, wanted), (batch, m, n, k)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_what_lies_beside_an_operand_is_never_read(any_gpu, always, layout):
    rng, (m, n, k) = np.random.default_rng(1), (131, 77, 69)
    a, b = integers(rng, lg.float16, m, k), integers(rng, lg.float16, k, n)
    parts = [x.T if how == "T" else x for x, how in zip((a, b), layout, strict=True)]
    wholes = [np.full((160, 160), np.nan, np.float16) for _ in parts]
    for whole, part in zip(wholes, parts, strict=True):
        whole[8 : 8 + len(part), 8 : 8 + part.shape[1]] = part

    def function(*arrays):
        views = (x[8:, 8:][: len(p), : p.shape[1]] for x, p in zip(arrays, parts, strict=True))
        return lg.matmul(*(x.T if how == "T" else x for x, how in zip(views, layout, strict=True)))

    assert kernel_names(function, *wholes) == ["gemm"]
    np.testing.assert_array_equal(lg.jit(function)(*wholes), exact(a, b))


def test_the_bias_is_added_before_the_sum_is_rounded(any_gpu, always):
    x, w = np.full((80, 128), 32, np.float16), np.full((72, 128), 17, np.float16)
    found = lg.jit(linear)(x, w, np.full(72, -60_000, np.float16))
    np.testing.assert_array_equal(found, np.full((80, 72), 128 * 32 * 17 - 60_000, np.float16))


def test_operands_that_move_between_calls_of_a_graph_are_followed(gpu):
    def function(x, w):
        return lg.fori_loop(0, 2, lambda _, y: lg.sign(linear(y, w)), lg.sign(linear(x, w)))

    compiled, rng = lg.jit(function), np.random.default_rng(2)
    calls = [[integers(rng, lg.float16, rows, 128) for rows in (200, 128)] for _ in range(4)]
    held = [list(map(lg.asarray, arrays)) for arrays in calls]
    for found, (x, w) in zip([compiled(*arrays) for arrays in held], calls, strict=True):
        for _ in range(3):
            x = np.sign(exact(x, w.T))
        np.testing.assert_array_equal(found, x)


@pytest.mark.parametrize("target", [Target.of(80), Target.of(86), Target.of(90, 16, 1)], ids=str)
def test_a_tiling_fits_any_problem(target):
    for m, n, k, dtype, *flags in itertools.product(
        (2, 50_000), (8, 50_000), (1, 50_000), (lg.float16, lg.float32), *[(False, True)] * 2
    ):
        problem = Problem(1, m, n, k, dtype, *flags, grain=64)
        (tiling,) = gemm_tiling.choose(problem, target)
        target.check_launch(
            "gemm", tiling.threads, tiling.shared_bytes(problem, target), tiling.cluster
        )


@pytest.mark.parametrize(("rows", "kernel"), [(1, "gemv"), (8, "gemm")])
def test_several_rows_of_an_odd_k_are_padded_for_tensor_cores(rows, kernel):
    x, w = (lg.Spec((n, 513), lg.float16) for n in (rows, 3584))
    assert kernel_names(lg.nn.linear, x, w)[-1] == kernel
