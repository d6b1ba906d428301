"""What ONNX Runtime's quantisers write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import legato.onnx
from tests.onnx.contrib.support import BATCH, TOKENS, agrees, agrees_in_fp16, int32, model_for
from tests.onnx.support import Constant, peer
from tests.support import normal


def whole(*shape, dtype=np.uint8, seed=0):
    """Signed ones are small, as ONNX Runtime's products saturate on some CPUs."""
    low, high = (-60, 60) if dtype == np.int8 else (0, ml_dtypes.iinfo(dtype).max + 1)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return Constant(np.float32(abs(normal(*shape)) / 300 + 0.002))


def quantizer(scale, zero):
    return Constant(np.float32(scale)), Constant(np.uint8(zero))


X, A, B = normal(BATCH, TOKENS, 16), whole(BATCH, TOKENS, 16), whole(BATCH, TOKENS, 16, seed=1)
W, BIAS = Constant(whole(16, 48, dtype=np.int8)), Constant(normal(48))
W_ZERO, NO_ZERO = Constant(whole(48, dtype=np.int8) // 8), Constant(np.int8(0))
IN, OTHER, OUT = quantizer(0.021, 120), quantizer(0.01337, 99), quantizer(0.033, 111)
IMAGE, IDS = whole(BATCH, 4, 6, 8), np.arange(10, dtype=np.int32).reshape(BATCH, TOKENS)
TABLES = [Constant(whole(*shape, seed=n)) for n, shape in enumerate([(30, 16)] * 3 + [(16,)] * 2)]
LIVE = (IDS < 8).astype(np.int32)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("DynamicQuantizeMatMul", [X, W, scales()], {}),
        ("DynamicQuantizeMatMul", [X, W, scales(48), W_ZERO, BIAS], {}),
        ("MatMulIntegerToFloat", [A, W, IN[0], scales(48), IN[1], W_ZERO, BIAS], {}),
        ("MatMulIntegerToFloat", [A, W, scales(48), IN[0]], {}),
        (
            "QGemm",
            [A[0], *IN, W, scales(48), W_ZERO, Constant(whole(48).astype(np.int32))],
            {"alpha": 0.5},
        ),
        (
            "QAttention",
            [A, W, BIAS, IN[0], scales(), int32(TOKENS, 3), IN[1], NO_ZERO],
            {"num_heads": 4},
        ),
        (
            "QEmbedLayerNormalization",
            [
                IDS,
                IDS % 3,
                *TABLES,
                LIVE,
                *(x[n] for n in (0, 1) for x in (IN, OTHER, OUT, IN, OUT)),
            ],
            {"outputs": 2},
        ),
        ("DequantizeLinear", [A, *IN], {}),
        ("QuantizeLinear", [X, IN[0], Constant(np.uint16(300))], {}),
        ("NhwcMaxPool", [IMAGE], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
    ],
)
def test_it_agrees(op, operands, options):
    agrees(op, *operands, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        (
            "QGemm",
            [A[0].T, *IN, Constant(W.value.T), scales(), NO_ZERO, None, *OUT],
            {"transA": 1, "transB": 1},
        ),
        ("QLinearAdd", [A, *IN, B[0], *OTHER, *OUT], {}),
        ("QLinearMul", [A, *IN, B, *OTHER, *OUT], {}),
        ("QLinearSigmoid", [A, *IN, *quantizer(1 / 256, 0)], {}),
        ("QLinearLeakyRelu", [A, *IN, *OUT], {"alpha": 0.2}),
        ("QLinearSoftmax", [A, *IN, *quantizer(1 / 256, 0)], {"axis": 1, "opset_": 13}),
        ("QLinearSoftmax", [A, *IN, *quantizer(1 / 256, 0)], {"axis": 1, "opset_": 11}),
        ("QLinearConcat", [*OUT, A, *IN, B, *OTHER], {"axis": -1}),
        ("QLinearWhere", [X > 0, A, *IN, B, *OTHER, *OUT], {}),
        ("QLinearGlobalAveragePool", [IMAGE, *IN, *OTHER], {"channels_last": 0}),
        ("QLinearGlobalAveragePool", [IMAGE, *IN, *OTHER], {"channels_last": 1}),
        ("QLinearAveragePool", [IMAGE, *IN, *OTHER], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearAveragePool", [IMAGE, *IN, *OTHER], {"kernel_shape": [2, 3], "channels_last": 1}),
        (
            "QLinearConv",
            [IMAGE, *IN, Constant(whole(3, 8, 3, 3, dtype=np.int8)), scales(3), NO_ZERO, *OUT],
            {"channels_last": 1},
        ),
    ],
)
def test_a_quantised_result_agrees_but_for_a_rare_tie(op, operands, options):
    model, feed = model_for(op, *operands, **options)
    for attribute in model.graph.node[0].attribute:
        attribute.name = attribute.name.removesuffix("_")
    ours, (theirs,) = (
        np.asarray(legato.onnx.load(model, "reference")(**feed)),
        peer(model).run(None, feed),
    )
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    gaps = abs(ours.astype(int) - theirs)
    assert gaps.max() <= 1 and gaps.mean() < 0.02


def lstm(ways, lengths=None, by_channel=False):
    w, r = (Constant(whole(ways, n, 32, dtype=np.int8)) for n in (6, 8))
    shape = (ways, 32) if by_channel else (ways,)
    scale, zero = scales(*shape), Constant(np.zeros(shape, np.int8))
    h, c = (normal(ways, 3, 8, seed=n) for n in range(2))
    peepholes = Constant(normal(ways, 24)) if by_channel else None
    bias = Constant(normal(ways, 64))
    return [normal(TOKENS, 3, 6), w, r, bias, lengths, h, c, peepholes, scale, zero, scale, zero]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, int32(TOKENS, 2, 4), int32(3, 0, 4)])
@pytest.mark.parametrize("by_channel", [False, True])
def test_a_quantised_lstm_agrees(direction, lengths, by_channel):
    operands = lstm(1 + (direction == "bidirectional"), lengths, by_channel)
    options = {"direction": direction, "hidden_size": 8, "dynamic": {TOKENS: "steps"}}
    agrees("DynamicQuantizeLSTM", *operands, outputs=3, tolerance=1e-4, **options)


def test_a_quantised_lstm_agrees_when_compiled(compiled_device):
    options = {"hidden_size": 8, "outputs": 3, "tolerance": 1e-4, "device": None}
    agrees("DynamicQuantizeLSTM", *lstm(1, int32(TOKENS, 2, 4)), **options)


INDICES = np.array([[0, 39, -1, 17, 40], [3, 3, -41, 8, -40]])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_an_embedding_of_packed_bytes_agrees(bits, has_zeros):
    zeros = Constant(whole(40, -(-3 * bits // 8))) if has_zeros else None
    operands = Constant(whole(40, 6 * bits)), INDICES, scales(40, 3), zeros
    agrees("GatherBlockQuantized", *operands, bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gathered", "blocked"), [(0, 1), (0, 0), (1, 0)])
def test_an_embedding_of_4_bit_integers_agrees(dtype, gathered, blocked):
    shape = (40, 3) if blocked else (3, 40)
    data, zeros = (Constant(whole(*x).astype(dtype)) for x in ((40, 40), shape))
    options = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
    agrees("GatherBlockQuantized", data, INDICES, scales(*shape), zeros, **options)


def test_an_embedding_agrees_in_fp16(compiled_device):
    operands = Constant(whole(40, 32)), INDICES % 40, scales(40, 4)
    agrees_in_fp16("GatherBlockQuantized", *operands, block_size=16)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_a_matmul_by_4_bit_floats_agrees(quant_type):
    options = {"K": 16, "N": 9, "block_size": 32, "quant_type": quant_type}
    agrees("MatMulBnb4", X, Constant(whole(72)), Constant(normal(5)), **options)
