import numpy as np
import pytest

import legato as lg
from legato.extend import Kernel, custom_op
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal

SOURCE = """
extern "C" __global__ void snake(const float* x, float* y, float* wave, long long count) {
  const long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i < count) wave[i] = sinf(RATE * x[i]), y[i] = x[i] + wave[i] * wave[i];
}
"""


def make(source=SOURCE, name="snake", sizes=1):
    def kernel(x, *, rate):
        if x.dtype != lg.float32:
            return None
        return Kernel(
            source.replace("RATE", f"{rate}f"), name, (x.size + 255) // 256, 256, [x.size] * sizes
        )

    @custom_op(kernel=kernel)
    def snake(x, *, rate):
        wave = lg.sin(rate * x)
        return x + wave * wave, wave

    return snake


def layer(x):
    return make()(x * 2, rate=1.5)[0] + 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_computes_its_definition_under_every_transformation(device, dtype):
    x = normal(300, 1000, dtype=dtype)
    wanted = 2 * x + np.sin(3 * x) ** 2 + 1
    for found in at_once_and_jitted(layer, x):
        assert_close(found, wanted)
    assert_close(lg.jit(layer, dynamic={"x": {0: "n"}})(x), wanted)
    assert_close(lg.jit(lg.vmap(layer))(x), wanted)
    assert_close(lg.jit(lg.grad(lambda x: layer(x).sum()))(x), 2 + 3 * np.sin(6 * x))


def test_the_kernel_runs_on_a_gpu_unless_it_declines():
    assert kernel_names(layer, lg.Spec(["n"])) == ["map", "snake", "map"]
    assert "snake" in kernel_names(lg.value_and_grad(lambda x: layer(x).sum()), lg.Spec([9]))
    assert kernel_names(layer, lg.Spec(["n"], lg.float64)) == ["map"]


def test_a_faulty_kernel_is_a_clear_error():
    with pytest.raises(lg.CompileError, match="undefined"):
        kernel_names(lambda x: make(SOURCE.replace("sinf", "sine"))(x, rate=1.0), lg.Spec([9]))
    with pytest.raises(TypeError, match="hashable"):
        make()(lg.ones(2), rate=[1.0])
    with pytest.raises(ValueError, match="at most 1024 threads"):
        Kernel(SOURCE, "snake", 1, 2048)


def test_a_kernel_that_does_not_match_its_launch_is_refused(gpu):
    with pytest.raises(lg.CompileError, match="has 4 parameters, but is given 3"):
        make(sizes=0)(lg.ones(9), rate=1.0)
    with pytest.raises(lg.CompileError, match="no kernel adder"):
        make(name="adder")(lg.ones(9), rate=1.0)


def test_options_that_are_equal_but_of_different_types_stay_apart(cpu):
    scale = custom_op(kernel=lambda x, by: None)(lambda x, by: x * by)
    assert [scale(np.int8(100), by=by).item() for by in (2, 2.0)] == [-56, 200]


@pytest.mark.parametrize(
    ("head_dim", "dtype", "target", "expected"),
    [
        (64, lg.float16, "sm_80", True),
        (64, lg.float32, "sm_80", True),
        (64, lg.float32, "sm_75", False),
        (768, lg.float16, "sm_80", False),
        (768, lg.float16, "sm_90", True),
    ],
    ids=str,
)
def test_has_kernel_says_what_a_compiled_program_would_get(head_dim, dtype, target, expected):
    qkv = [lg.Spec([1, 1, 12, head_dim], dtype)] * 3
    assert lg.extend.has_kernel(lg.nn.attention, *qkv, target=target) == expected
    names = kernel_names(lambda q, k, v: lg.nn.attention(q, k, v), *qkv, target=target)
    assert any("attention" in name for name in names) == expected


def test_has_kernel_asks_the_device(device):
    qkv = [lg.Spec([1, 2, 1, 64], lg.float16)] * 3
    found = lg.extend.has_kernel(lg.nn.attention, *qkv)
    assert found == (lg.zeros(1).device.startswith("cuda"))


def test_a_batch_that_is_bounded_by_a_bucket_gets_the_gemv():
    def kernels(most):
        x, w = lg.Spec([lg.Dim("batch", max=most), 256], lg.float16), lg.Spec([64, 256], lg.float16)
        return kernel_names(lambda x, w: lg.nn.linear(x, w), x, w)

    buckets = lg.extend.batch_buckets()
    assert [kernels(n) for n in (*buckets, buckets[-1] + 1)] == [["gemv"], ["gemv"], ["gemm"]]
