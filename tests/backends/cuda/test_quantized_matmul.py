"""The kernels that unpack weights into MMA fragments: a GEMV, a GEMM, and a loop's phase."""

import numpy as np
import pytest

import legato as lg
from legato import nn
from tests.backends.cuda.test_persistent_loops import at_any_cost, hopper, phases, repeat  # noqa: F401
from tests.quantized_weights import FORMATS, assert_near, random_weight
from tests.support import kernel_names, normal

#: Each format in turn, with dtypes and sizes that leave ragged tiles and stages.
CASES = [
    (format, (lg.bfloat16, lg.float16)[(n + turn) % 2], *sizes)
    for n, format in enumerate(FORMATS)
    for turn, sizes in enumerate([(200 + 7 * n, 576 + 96 * n), (24 + n, 9600 - 384 * n)])
]


def block(x, gain, q, k, v, gate, up):
    """Both kinds of family: one whose results part, and one whose results meet in a GLU."""
    h = nn.rms_norm(x, x.shape[-1], gain)
    glu = nn.silu(nn.quantized_matmul(x, gate)) * nn.quantized_matmul(x, up)
    return *(
        nn.rope(nn.quantized_matmul(h, w)[None, None], lg.arange(x.shape[0])) for w in (q, k, v)
    ), glu


def block_weights(k=320, dtype=lg.float16):
    sizes = [("int4/64 symmetric", 256), ("int8/32", 64), ("int8/32", 64), *[("int4/32", 704)] * 2]
    made = [random_weight(format, n, k, dtype, seed) for seed, (format, n) in enumerate(sizes)]
    return normal(k, dtype=dtype), *zip(*made, strict=True)


@pytest.mark.parametrize(
    ("rows", "target", "expected"),
    [
        (1, "sm_90", ["quantized_gemv"] * 2),
        (40, "sm_90", ["quantized_gemm"] * 2),
        (40, "sm_80", ["quantized_gemm"] * 2),
    ],
)
def test_weights_that_share_an_input_share_a_launch(rows, target, expected):
    gain, weights, _ = block_weights()
    names = kernel_names(block, normal(rows, 320, dtype=lg.float16), gain, *weights, target=target)
    assert [name for name in names if "gem" in name] == expected
    assert names.count("row_reduce") == (rows > 1)


@pytest.mark.parametrize(
    ("dtype", "target", "reason"),
    [(lg.float32, "sm_90", "needs fp16 or bf16"), (lg.float16, "sm_75", "and sm_80")],
)
def test_without_a_kernel_a_gemv_still_stores_no_weights(dtype, target, reason):
    weight, _ = random_weight("int4/32", 64, 256, dtype)
    program = lg.jit(nn.quantized_matmul).compile(
        normal(1, 256, dtype=dtype), weight, target=target
    )
    assert [kernel.name for kernel in program.explain().kernels] == ["gemv"]
    assert reason in program.explain().declined[0]


@pytest.mark.parametrize(
    ("rows", "fp8_input", "target", "expected"),
    [
        (2048, True, "sm_90", "fp8_gemm"),
        (2048, False, "sm_90", "quantized_gemm"),
        (2048, True, "sm_80", "quantized_gemm"),
        (64, True, "sm_90", "quantized_gemm"),
    ],
)
def test_x_is_rounded_to_fp8_only_where_that_is_allowed_and_pays(rows, fp8_input, target, expected):
    layer = nn.QuantizedLinear(random_weight("fp8/row", 64, 256, lg.bfloat16)[0], None, fp8_input)
    assert kernel_names(layer, lg.Spec([rows, 256], lg.bfloat16), target=target)[-1] == expected


@pytest.mark.parametrize(("format", "dtype", "columns", "k"), CASES)
def test_every_format_at_any_number_of_rows(any_gpu, format, dtype, columns, k):
    weight, values = random_weight(format, columns, k, dtype)
    for most, counts in ((16, (1, 7, 16)), (None, (1, 33, 130, 3000 if k < 2000 else 300))):
        rows = lg.Dim("rows", 1, most) if most else "rows"
        matmul = lg.jit(nn.quantized_matmul, dynamic={"x": {0: rows}})
        for x in (normal(n, k, dtype=dtype) for n in counts):
            assert_near(matmul(x, weight), x.astype(np.float64) @ values.T)


@pytest.mark.parametrize(
    ("rows", "columns", "k"), [(1, 7000, 1056), (3, 6200, 32), (12, 4100, 1024), (600, 9000, 512)]
)
def test_wide_matrices_with_a_bias_and_a_transposed_result(any_gpu, rows, columns, k):
    weight, values = random_weight("int4/32", columns, k, lg.float16)
    x, bias = normal(rows, k, dtype=lg.float16), normal(columns, dtype=lg.float16)
    result = lg.jit(lambda x: nn.quantized_matmul(x, weight, bias).T)(x)
    assert_near(result, (x.astype(np.float64) @ values.T + bias).T)


@pytest.mark.parametrize("rows", [1, 5, 16, 40, 700])
def test_joined_weights_give_what_each_does_alone(any_gpu, rows):
    (gain, weights, values), x = block_weights(), normal(rows, 320, dtype=lg.float16)
    wide = x.astype(np.float64)
    h = wide / np.sqrt((wide**2).mean(1, keepdims=True) + lg.finfo(lg.float32).eps) * gain
    gate, up = (wide @ w.T for w in values[3:])
    with lg.default_device("reference"):
        expected = [np.asarray(nn.rope((h @ w.T)[None, None], np.arange(rows))) for w in values[:3]]
    expected.append(gate / (1 + np.exp(-gate)) * up)
    for ours, theirs in zip(lg.jit(block)(x, gain, *weights), expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("rows", [2, 40])
def test_views_of_the_input_and_of_the_weights(any_gpu, rows):
    (weight, values), x = (
        random_weight("int8/32", 90, 256, lg.float16),
        normal(rows, 300, dtype=lg.float16),
    )

    def views(x, weight):
        return [
            nn.quantized_matmul(x[:, 3:259], weight[10:]),
            nn.quantized_matmul(x[:, :256][::-1], weight[::-2]),
            nn.quantized_matmul(lg.broadcast_to(x[0, :256], (rows, 256)), weight[lg.arange(9) * 2]),
        ]

    wide = x.astype(np.float64)
    first, second, third = lg.jit(views)(x, weight)
    assert_near(first, wide[:, 3:259] @ values[10:].T)
    assert_near(second, wide[::-1, :256] @ values[::-2].T)
    assert_near(third, wide[[0] * rows, :256] @ values[:18:2].T)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_row_that_is_not_finite_spoils_no_other(any_gpu, rows):
    (weight, values), x = (
        random_weight("int4/32", 70, 96, lg.float16),
        normal(rows, 96, dtype=lg.float16),
    )
    expected = x.astype(np.float64) @ values.T
    x[1, 95] = np.nan
    result = lg.jit(nn.quantized_matmul)(x, weight)
    assert np.isnan(np.asarray(result[1])).all()
    assert_near(result[::2], expected[::2])


@repeat
def swiglu(i, x, gate, up, down):
    h = nn.rms_norm(x, x.shape[-1], eps=1e-6)
    glu = nn.silu(nn.quantized_matmul(h, gate)) * nn.quantized_matmul(h, up)
    return lg.tanh(x + nn.quantized_matmul(glu, down))


def swiglu_weights(formats, width, inner, dtype):
    shapes = (inner, width), (inner, width), (width, inner)
    cases = enumerate(zip(formats, shapes, strict=True))
    return zip(*(random_weight(x, *shape, dtype, n) for n, (x, shape) in cases), strict=True)


def test_a_loop_streams_quantised_weights():
    weights, _ = swiglu_weights(["int4/32", "int8/32", "fp8/row"], 256, 704, lg.float16)
    x = normal(1, 256, dtype=lg.float16)
    report = lg.jit(swiglu).compile(np.int32(3), x, *weights, target="sm_90").explain()
    assert [kernel.name for kernel in phases(report)][:2] == ["quantized_gemv"] * 2
    assert report.declined == ()


@pytest.mark.usefixtures("hopper", "at_any_cost")
@pytest.mark.parametrize(
    ("formats", "dtype", "rows", "width", "inner"),
    [
        (["int4/32", "int8/32", "int4/32"], lg.bfloat16, 1, 576, 1536),
        (["int4/128"] * 3, lg.bfloat16, 1, 1024, 14336),
        (["fp8/row", "fp8/128", "int4/128"], lg.float16, 1, 128, 11008),
        (["int4/16", "int4/48", "int8/16"], lg.float16, 3, 96, 4128),
        (["int4/64 symmetric", "int8/row", "int8/32"], lg.float16, 7, 320, 1056),
        (["int4/16", "int4/48", "int4/16"], lg.float16, 1, 96, 16416),
        (["int4/32"] * 3, lg.bfloat16, 1, 128, 14336),
        (["int4/128"] * 3, lg.float16, 1, 128, 18944),
        (["int8/32", "fp8/row", "int4/32"], lg.bfloat16, 1, 32, 24000),
    ],
)
def test_a_persistent_loop_gives_the_definitions_result(formats, dtype, rows, width, inner):
    weights, (gate, up, down) = swiglu_weights(formats, width, inner, dtype)
    start = normal(rows, width, dtype=dtype)
    program, x = lg.jit(swiglu).compile(np.int32(2), start, *weights), start.astype(np.float64)
    assert phases(program.explain())
    for _ in range(2):
        h = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6)
        x = np.tanh(x + (h @ gate.T / (1 + np.exp(-h @ gate.T)) * (h @ up.T)) @ down.T)
    result = np.asarray(program(np.int32(2), start, *weights)).astype(np.float64)
    np.testing.assert_allclose(result, x, atol=12 * float(lg.finfo(dtype).eps))
