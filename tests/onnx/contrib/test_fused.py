"""Skip norms, GELUs, and fused matmuls and convolutions, against ONNX Runtime."""

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.onnx.contrib.support import BATCH, TOKENS, agrees, agrees_in_fp16, model_for
from tests.onnx.support import Constant, assert_same, compare_node, ops_of, peer
from tests.support import normal

X, SKIP = (normal(BATCH, TOKENS, 16, seed=n) for n in range(2))
GAMMA, BETA, BIAS = (Constant(normal(16, seed=n)) for n in range(3))
IDS = np.arange(10, dtype=np.int32).reshape(BATCH, TOKENS)
WORDS, PLACES, SEGMENTS = (Constant(normal(n, 16)) for n in (90, 20, 3))
MASK = (np.arange(TOKENS) < [[TOKENS], [3]]).astype(np.int32)
EMBED = "EmbedLayerNormalization"

CASES = [
    ("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, BIAS], {"epsilon": 0.1}, "layer_norm"),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BIAS], {"epsilon": 0.1}, "rms_norm"),
    (
        EMBED,
        [IDS, IDS % 3, WORDS, PLACES, SEGMENTS, GAMMA, BETA, MASK],
        {"outputs": 3},
        "layer_norm",
    ),
    ("SimplifiedLayerNormalization", [X, GAMMA], {"epsilon": 0.1}, "rms_norm"),
    ("BiasGelu", [X, BIAS], {}, "gelu"),
    ("FastGelu", [X, BIAS], {}, "gelu"),
    ("QuickGelu", [X], {}, None),
    ("FusedMatMul", [X, Constant(normal(80, 16))], {"transB": 1, "alpha": 0.5}, None),
]
RARER = [
    ("SkipLayerNormalization", [X, SKIP[0], GAMMA], {}, "layer_norm"),
    ("SkipLayerNormalization", [X[0], SKIP[0], GAMMA, BETA], {}, "layer_norm"),
    ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA], {}, "rms_norm"),
    (EMBED, [IDS, None, WORDS, PLACES, None, GAMMA, BETA], {"outputs": 2}, "layer_norm"),
    (EMBED, [IDS, None, WORDS, PLACES, None, GAMMA, BETA, MASK, IDS[1:]], {"outputs": 2}, None),
    (
        "SimplifiedLayerNormalization",
        [X, normal(TOKENS, 16)],
        {"axis": 1, "outputs": 2},
        "rms_norm",
    ),
    ("Gelu", [X], {}, "gelu"),
    ("FastGelu", [X], {}, "gelu"),
    ("QuickGelu", [X], {"alpha": 1.0}, None),
    ("FusedMatMul", [X, SKIP], {"transA": 1}, None),
    ("FusedMatMul", [normal(16), normal(16, 3)], {"transA": 1}, None),
    (
        "FusedMatMul",
        [normal(3, 4, 6, 8), normal(8, 4, 6, 9)],
        {"transBatchA": 1, "transBatchB": 1},
        None,
    ),
    (
        "FusedMatMul",
        [normal(8, 4, 3), normal(9, 4, 8)],
        dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), 1),
        None,
    ),
    ("TransposeMatMul", [X, SKIP], {"transB": 1}, None),
]


@pytest.mark.parametrize(("op", "operands", "options", "tuned"), CASES + RARER)
def test_it_agrees_and_becomes_our_own_op(op, operands, options, tuned):
    loaded = agrees(op, *operands, **options)
    assert tuned is None or ops_of(loaded).count(tuned) == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("op", "operands", "options", "tuned"), CASES)
def test_it_agrees_in_fp16(op, operands, options, tuned, compiled_device):
    agrees_in_fp16(op, *operands, **options)


@pytest.mark.parametrize(("op", "operands", "options", "tuned"), CASES[:2])
def test_a_skip_norm_gives_its_statistics_and_its_sum(op, operands, options, tuned):
    model, feed = model_for(op, *operands, outputs=4, **options)
    assert_same(legato.onnx.load(model, "reference"), peer(model), feed)


def test_layer_norm_is_known_before_onnx_had_it():
    compare_node("LayerNormalization", X, GAMMA, BETA, opset=11)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 0.3, "gamma": 1.4}),
    ],
)
def test_a_gemm_applies_its_activation(activation, parameters):
    options = {f"activation_{name}": x for name, x in parameters.items()}
    operands = X[0], Constant(normal(16, 16) / 4), BIAS
    agrees("FusedGemm", *operands, activation=activation, transB=1, alpha=0.5, **options)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, None) for name in ("Relu", "Sigmoid", "Tanh")),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_convolution_adds_its_residual_before_its_activation(activation, parameters):
    weight, residual = Constant(normal(16, 3, 3, 3) / 4), normal(BATCH, 16, TOKENS, 6)
    options = {"activation": activation, "activation_params": parameters, "pads": [1] * 4}
    agrees("FusedConv", normal(BATCH, 3, TOKENS, 6), weight, BIAS, residual, **options)


def test_an_unknown_activation_is_refused():
    model, _ = model_for("FusedGemm", X[0], normal(16, 3), activation="Wobble")
    with pytest.raises(lg.CompileError, match="its activation 'Wobble'"):
        legato.onnx.load(model, "reference")


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_norm_takes_a_sum_that_is_beyond_fp16(op, compiled_device):
    x = np.linspace(-6e4, 6e4, 16).astype(np.float16).reshape(1, 1, 16)
    agrees(op, x, x, np.ones(16, np.float16), device=compiled_device, tolerance=2e-3)
