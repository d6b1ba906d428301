"""GEMMs of small integers, whose right results are exact, and cuBLASLt's known bugs."""

import itertools

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.cublas_bugs import Algorithm, Gemm, known_bug

DTYPES = pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16, lg.float32], ids=str)
LAYOUTS = pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
# Just past a multiple of many stage sizes, where split-K leaves a remainder.
DEPTHS = [769, 1027, 1537, 2049, 3073, 4099, 6145, 8193, 12289, 24579, 49153]


def integers(rng, dtype, *shape):
    return rng.integers(-1, 2, shape, np.int8).astype(np.float32).astype(dtype)


def exact(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def sizes(rng):
    """(m, n, k): each in turn odd and up to 50,000, beside others that are aligned or odd."""
    for k in DEPTHS:
        yield *rng.choice([64, 80, 128, 256], 2), k
    for axis, step in itertools.product(range(3), (1, 8, 1, 8)):
        drawn = rng.integers(1, 200 // step, 3) * step
        drawn[axis] = int(50_000 ** rng.uniform(0.5, 1)) | 1
        yield tuple(drawn)
    yield from itertools.permutations((1, 33, 49_999))


@LAYOUTS
@DTYPES
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
@pytest.mark.parametrize("step", [1, 8], ids=["dense", "padded"])
def test_gemms_of_integers_are_exact(gpu, layout, dtype, batch, step):
    """Rows that are padded to 16 bytes let an odd size reach the TMA kernels in any layout."""
    rng = np.random.default_rng([*layout.encode(), dtype.itemsize, len(batch), step])

    def turned(arrays):
        return [x.mT if how == "T" else x for x, how in zip(arrays, layout, strict=True)]

    def viewed(flat, shape, margin):
        return flat.reshape(*batch, shape[0], shape[1] + margin)[..., : shape[1]]

    def gemm(flats, lengths):
        m, n, k, *margins = (x.shape[0] for x in lengths)
        shapes = [(k, m) if layout[0] == "T" else (m, k), (n, k) if layout[1] == "T" else (k, n)]
        return lg.matmul(*turned(map(viewed, flats, shapes, margins)))

    lengths = [*(lg.Dim(name, min=1) for name in "mnk"), "a_margin", "b_margin"]
    program = lg.jit(gemm).compile(
        [lg.Spec([x], dtype) for x in "ab"], [lg.Spec([x]) for x in lengths]
    )
    assert [kernel.name for kernel in program.explain().kernels] == ["cublaslt"]
    for m, n, k in sizes(rng):
        a, b = integers(rng, dtype, *batch, m, k), integers(rng, dtype, *batch, k, n)
        margins = [-x.shape[-1] % step for x in turned([a, b])]
        flats = [
            np.concatenate([x, np.full((*x.shape[:-1], margin), 7, dtype)], -1).ravel()
            for x, margin in zip(turned([a, b]), margins, strict=True)
        ]
        found = program(flats, [np.zeros(size, "f4") for size in (m, n, k, *margins)])
        assert np.array_equal(found, exact(a, b).astype(dtype)), (m, n, k)


@DTYPES
@pytest.mark.parametrize("arch", [None, 100])
def test_weight_gradients_with_an_epilogue_are_exact(gpu, dtype, arch):
    """sm_100 has other bugs than this GPU, and so takes other algorithms."""
    from tests.backends.cuda.stand_ins import stand_in

    rng = np.random.default_rng(0)
    f = lg.jit(
        lambda x, y, bias, residual: x.mT @ y + bias + residual,
        dynamic={"x": {0: "k"}, "y": {0: "k"}},
        device=stand_in(arch) if arch else gpu,
    )
    for k in DEPTHS[:6]:
        x, y, residual = (integers(rng, dtype, rows, 128) for rows in (k, k, 128))
        wanted = exact(x.mT, y) + y[0].astype(np.float32) + residual.astype(np.float32)
        np.testing.assert_array_equal(f(x, y, y[0], residual), wanted.astype(dtype))


def test_split_k_is_kept_where_it_is_right(gpu):
    from legato.backends.cuda.driver.cublas import _describe
    from legato.compiler.fusion.tasks import GemmCall, Matrix
    from legato.runtime.devices import get_device

    context = get_device(gpu).context
    context.enter()
    for (m, n), k in itertools.product([(64, 64), (1024, 512)], (49152, 49153)):
        operands = Matrix(0, 0, m, transposed=True), Matrix(0, 0, n, transposed=False)
        call = GemmCall(1, m, n, k, *operands, bias=False, residual=False, tf32=False)
        with context.lock:
            matmul = context.cublas.matmul(call, lg.float16, lg.float16)
        assert _describe(matmul._choice).split_k > 1


def gemm(m=64, n=64, k=64, leading_bytes=128, accumulates=False):
    return Gemm(m, n, k, leading_bytes, accumulates)


TMA, SPLIT_TMA, OTHER = Algorithm(66, 1, 64), Algorithm(66, 8, 64), Algorithm(21, 8, 64)
LONG_GEMV = gemm(m=1, n=3_145_681, accumulates=True)


@pytest.mark.parametrize(
    ("version", "arch", "call", "algorithm", "number"),
    [
        (130100, 90, gemm(k=3073), SPLIT_TMA, "6580689"),
        (130700, 110, gemm(k=3079), SPLIT_TMA, "6580689"),
        (130100, 90, gemm(k=3081), Algorithm(66, 8, 1), "6580689"),
        (130100, 90, gemm(k=3072), SPLIT_TMA, None),
        (130100, 90, gemm(k=3081), SPLIT_TMA, None),
        (130100, 90, gemm(k=3073), TMA, None),
        (130100, 90, gemm(k=3073), OTHER, None),
        (130100, 89, gemm(k=3073), SPLIT_TMA, None),
        (130100, 120, gemm(k=3073), SPLIT_TMA, None),
        (130800, 90, gemm(k=3073), SPLIT_TMA, None),
        (130201, 90, gemm(leading_bytes=2**31), TMA, "CUB-9572"),
        (130201, 90, gemm(leading_bytes=2**31 - 16), TMA, None),
        (130300, 90, gemm(leading_bytes=2**31), TMA, None),
        (130100, 103, gemm(), TMA, "5807900"),
        (130100, 103, gemm(), OTHER, None),
        (130300, 103, gemm(), TMA, None),
        (130600, 121, LONG_GEMV, OTHER, "CUB-10445"),
        (130501, 121, LONG_GEMV, OTHER, None),
        (130600, 121, LONG_GEMV._replace(accumulates=False), OTHER, None),
    ],
)
def test_a_bug_is_known_just_where_the_release_notes_put_it(version, arch, call, algorithm, number):
    bug = known_bug(version, arch, call, algorithm)
    assert (bug and bug.number) == number
