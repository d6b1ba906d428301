"""Quantised weights stay packed, and give what ONNX Runtime or their definition does."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import legato as lg
import legato.onnx
from tests.onnx.support import assert_agrees, ops_of, peer, relative_error
from tests.support import normal

K, N = 72, 40
RANDOM = np.random.default_rng(0)


def model_with(nodes, outputs=("y",), **weights):
    ports = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in outputs]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", K])
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "quantized", [x], ports, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def drawn(shape, dtype):
    if dtype == ml_dtypes.float8_e4m3fn:
        return (RANDOM.standard_normal(shape) * 30).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def dequantize_linear(dtype, scale_shape, has_zero, **attributes):
    """The node, its constants, and its result."""
    weights = {"q": drawn((K, N), dtype), "s": RANDOM.uniform(0.01, 0.02, scale_shape).astype("f")}
    weights |= {"z": drawn(scale_shape, dtype)} if has_zero else {}
    axis, block = attributes.get("axis", 1), attributes.get("block_size")

    def spread(x):
        if block:
            return np.repeat(x.astype("f"), block, axis)[:K, :N]
        return x.astype("f").reshape((-1, 1) if axis == 0 else -1)

    expected = weights["q"].astype("f") - (spread(weights["z"]) if has_zero else 0)
    node = helper.make_node("DequantizeLinear", list(weights), ["w"], **attributes)
    return node, weights, expected * spread(weights["s"])


@pytest.mark.parametrize(
    ("dtype", "scale_shape", "has_zero", "attributes", "is_packed"),
    [
        (np.uint8, (), True, {}, True),
        (np.int8, (N,), False, {}, True),
        (ml_dtypes.int4, (3, N), False, {"axis": 0, "block_size": 32}, True),
        (ml_dtypes.uint4, (5, N), True, {"axis": 0, "block_size": 16}, True),
        (ml_dtypes.float8_e4m3fn, (), False, {}, True),
        (np.int8, (K,), True, {"axis": 0}, False),
        (ml_dtypes.int4, (K, 3), True, {"block_size": 16}, False),
        (np.int16, (N,), True, {}, False),
    ],
)
def test_a_matmuls_weights_stay_packed(
    compiled_device, dtype, scale_shape, has_zero, attributes, is_packed
):
    node, weights, w = dequantize_linear(dtype, scale_shape, has_zero, **attributes)
    matmul = helper.make_node("MatMul", ["x", "w"], ["y"])
    loaded, x = legato.onnx.load(model_with([node, matmul], **weights)), normal(3, K)
    assert relative_error(loaded(x), x @ w) < 1e-5
    assert ("quantized_matmul" in ops_of(loaded)) == is_packed


def test_so_do_a_gemms_through_a_transpose_and_in_half_precision(compiled_device):
    (node, weights, w), x, bias = dequantize_linear(np.uint8, (N,), True), normal(3, K), normal(N)
    nodes = [node, helper.make_node("Transpose", ["w"], ["t"])]
    nodes.append(helper.make_node("Gemm", ["x", "t", "b"], ["y"], transB=1))
    nodes.append(helper.make_node("Gemm", ["x", "w", "b"], ["v"], alpha=2.0))
    model = model_with(nodes, ("y", "v"), b=bias, **weights)
    for dtype, tolerance in ((None, 1e-5), (lg.float16, 2e-3)):
        loaded = legato.onnx.load(model, dtype=dtype)
        for ours, theirs in zip(loaded(x), (x @ w + bias, 2 * x @ w + bias), strict=True):
            assert relative_error(ours, theirs) < tolerance
        assert ops_of(loaded).count("quantized_matmul") == 2


def test_scales_too_small_for_fp16_lose_nothing(cpu):
    (node, weights, w), x = dequantize_linear(np.int8, (N,), False), normal(3, K)
    weights["s"] *= 2e-5
    model = model_with([node, helper.make_node("MatMul", ["x", "w"], ["y"])], **weights)
    assert relative_error(legato.onnx.load(model, dtype=lg.float16)(x), x @ w * 2e-5) < 2e-3


def test_weights_that_something_else_reads_are_converted(cpu):
    node, weights, w = dequantize_linear(np.int8, (N,), True)
    nodes = [node, helper.make_node("MatMul", ["x", "w"], ["y"])]
    _, result = legato.onnx.load(model_with(nodes, ("y", "w"), **weights))(normal(3, K))
    assert relative_error(result, w) < 1e-6


def nbits(bits, block, zero_points, **changes):
    blocks = -(-K // block)
    weights = {"q": drawn((N, blocks, block * bits // 8), np.uint8)}
    weights["s"] = RANDOM.uniform(0.01, 0.02, N * blocks).astype("f")
    if zero_points == "packed":
        weights["z"] = drawn(N * -(-blocks * bits // 8), np.uint8)
    elif zero_points == "float":
        weights["z"] = RANDOM.uniform(6, 9, N * blocks).astype("f")
    weights |= {"bias": normal(N), **changes}
    inputs = ["x", *(name * (name in weights) for name in ("q", "s", "z", "g_idx", "bias"))]
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **sizes)
    return model_with([node], **weights)


@pytest.mark.parametrize(
    ("bits", "block", "zero_points"),
    [
        (4, 32, None),
        (4, 16, "packed"),
        (4, 128, "float"),
        (8, 32, None),
        (8, 32, "packed"),
        (2, 32, "packed"),
    ],
)
def test_matmul_nbits_agrees_with_onnx_runtime(compiled_device, bits, block, zero_points):
    model = nbits(bits, block, zero_points)
    loaded = legato.onnx.load(model)
    assert_agrees(loaded, peer(model), {"x": normal(1, K)}, {"x": normal(20, K)})
    assert "quantized_matmul" in ops_of(loaded)


def test_matmul_nbits_takes_the_channels_in_any_order(cpu):
    groups = np.concatenate([RANDOM.permutation(np.arange(K) // 16), [4] * 8]).astype(np.int32)
    # With `g_idx`, ONNX Runtime 1.32 takes every packed zero point for 8.
    model = nbits(4, 16, "float", g_idx=groups)
    assert_agrees(legato.onnx.load(model), peer(model), {"x": normal(3, K)})


def test_in_half_precision_matmul_nbits_gets_the_tensor_cores(cpu):
    loaded = legato.onnx.load(nbits(4, 32, None), dtype=lg.float16)
    names = [kernel.name for kernel in loaded.compile(target="sm_90").explain().kernels]
    assert "quantized_gemm" in names


def test_matmul_nbits_loses_no_scales_that_are_too_small_for_fp16(cpu):
    model = nbits(
        8, 32, None, s=RANDOM.uniform(2e-7, 4e-7, N * 3).astype("f"), bias=np.zeros(N, "f")
    )
    x = normal(3, K)
    (expected,) = peer(model).run(None, {"x": x})
    assert relative_error(legato.onnx.load(model, dtype=lg.float16)(x), expected) < 2e-3


def test_matmul_nbits_refuses_weights_of_the_wrong_size(cpu):
    with pytest.raises(lg.CompileError, match="not those of a matrix of 72 by 40"):
        legato.onnx.load(nbits(4, 32, None, s=np.ones(7, "f")))(normal(1, K))


def test_matmul_nbits_refuses_zero_points_that_are_not_packed(cpu):
    with pytest.raises(lg.CompileError, match="zero_points has 120 elements, not 80"):
        legato.onnx.load(nbits(4, 32, None, z=drawn((N, 3), np.uint8)))(normal(1, K))


def test_matmul_nbits_takes_only_the_plain_layout(cpu):
    model = nbits(4, 32, None)
    attributes = model.graph.node[0].attribute
    attributes.append(helper.make_attribute("weight_prepacked", 0))
    assert_agrees(legato.onnx.load(model), peer(model), {"x": normal(3, K)})
    attributes[-1].i = 1
    with pytest.raises(lg.CompileError, match="prepacked for ONNX Runtime"):
        legato.onnx.load(model)(normal(1, K))
