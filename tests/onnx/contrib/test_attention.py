"""The contrib ops for attention and rotary positions, against ONNX Runtime."""

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.onnx.contrib.support import (
    BATCH,
    PAST,
    TOKENS,
    TOTAL,
    agrees,
    agrees_in_fp16,
    int32,
    model_for,
)
from tests.onnx.support import Constant, assert_same, ops_of, peer
from tests.support import normal

HEADS, SIZE, WIDTH = 4, 16, 64
X, K, V = (normal(BATCH, TOKENS, WIDTH, seed=n) for n in range(3))
WEIGHTS, BIAS = Constant(normal(WIDTH, 3 * WIDTH) / 8), Constant(normal(3 * WIDTH))
CACHE = normal(2, BATCH, HEADS, PAST, SIZE)


def masks(keys):
    live = (np.arange(keys) < [[keys], [3]]).astype(np.int32)
    by_query = (normal(BATCH, TOKENS, keys) > 0) | (np.arange(keys) == 0)
    return {
        "none": None,
        "ends": int32(keys, 3),
        "ends and starts": int32(keys, 3, 0, 0) + int32(0, 0, *[keys > TOKENS] * 2),
        "ends and offsets": int32(keys, 3, 0, TOKENS, 2 * TOKENS, 0, keys, 2 * keys),
        "keys": live,
        "queries and keys": by_query.astype(np.int32),
    }


def tables(pairs):
    angles = np.arange(40)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    return [Constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]


@pytest.mark.parametrize("mask", masks(TOKENS))
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_takes_every_form_of_mask(mask, causal):
    operands = X, WEIGHTS, BIAS, masks(TOKENS)[mask]
    loaded = agrees("Attention", *operands, num_heads=HEADS, unidirectional=causal)
    assert "attention" in ops_of(loaded)


@pytest.mark.parametrize("mask", ["none", "ends", "ends and starts", "keys"])
def test_attention_appends_to_its_past(mask):
    options = {"num_heads": HEADS, "unidirectional": 1, "dynamic": {TOKENS: "t", PAST: "p"}}
    agrees("Attention", X, WEIGHTS, BIAS, masks(TOTAL)[mask], CACHE, outputs=2, **options)


def test_attention_takes_a_bias_a_scale_a_fill_and_narrower_values():
    weights, bias = Constant(normal(WIDTH, 160) / 8), Constant(normal(160))
    operands = X, weights, bias, masks(TOKENS)["keys"], None, normal(1, HEADS, TOKENS, TOKENS)
    options = {"qkv_hidden_sizes": [64, 64, 32], "scale": 0.3, "mask_filter_value": -2.0}
    agrees("Attention", *operands, num_heads=HEADS, **options)


@pytest.mark.parametrize("mask", [int32(0, 3), np.zeros((BATCH, TOKENS), np.int32)])
def test_a_row_with_every_key_masked_attends_to_them_all(mask):
    # A score keeps three decimals beside the fill.
    agrees("Attention", X, WEIGHTS, BIAS, mask, num_heads=HEADS, tolerance=3e-3)


@pytest.mark.parametrize("form", ["mask", "bias"])
def test_left_padding_by_the_lowest_float_agrees_under_a_causal_mask(form, device):
    lowest, live = np.finfo(np.float32).min, np.arange(TOKENS) >= np.array([[0], [2]])
    bias = np.where(live, 0, lowest)[:, None, None].repeat(TOKENS, 2)
    padding = [live.astype(np.int32)] if form == "mask" else [None, bias]
    options = {"num_heads": HEADS, "unidirectional": 1, "mask_filter_value": float(lowest)}
    agrees("MultiHeadAttention", X, K, V, None, *padding, device=None, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ([X, *CACHE[:, :, :1]], "must have 4 heads"),
        ([X, K, V, None, None, None, *CACHE[..., :1]], "its past has the shape"),
    ],
)
def test_a_cache_of_other_heads_is_an_error(operands, message):
    model, _ = model_for("MultiHeadAttention", *operands, num_heads=HEADS)
    with pytest.raises(lg.CompileError, match=message):
        legato.onnx.load(model, "reference")


@pytest.mark.parametrize("mask", [x for x in masks(TOTAL) if x != "ends and starts"])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_appends_to_its_past(mask, causal):
    operands = X, K, V, BIAS, masks(TOTAL)[mask], normal(BATCH, 1, TOKENS, TOTAL), *CACHE
    agrees("MultiHeadAttention", *operands, outputs=3, num_heads=HEADS, unidirectional=causal)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("queries", [1, TOKENS])
def test_cross_attention_takes_keys_of_another_length(queries, causal):
    k, v = normal(BATCH, PAST, WIDTH), normal(BATCH, PAST, 32)
    operands = X[:, :queries], k, v, Constant(normal(160))
    agrees("MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=causal)


def test_cross_attention_adds_no_bias_to_cached_heads():
    agrees("MultiHeadAttention", X, *CACHE, BIAS, num_heads=HEADS)


@pytest.mark.parametrize("packed", ["qkv", "kv"])
def test_packed_operands_give_what_separate_ones_do(packed):
    """ONNX Runtime has no kernel for them on the CPU."""
    model, feed = model_for("MultiHeadAttention", X, K, V, num_heads=HEADS)
    stacked = np.stack([x.reshape(BATCH, TOKENS, HEADS, SIZE) for x in (X, K, V)], axis=3)
    operands = [stacked] if packed == "qkv" else [X, stacked[:, :, :, 1:]]
    ours, given = model_for("MultiHeadAttention", *operands, num_heads=HEADS, dynamic={TOKENS: "t"})
    result = legato.onnx.load(ours, "reference")(**given)
    np.testing.assert_allclose(result, peer(model).run(None, feed)[0], 1e-5, 1e-5)


def grouped(lengths, tokens, stored, *more, packed=False):
    """The operands of a step that leaves its rows with these `lengths`."""
    q, k, v = (normal(len(lengths), tokens, n * SIZE, seed=s) for s, n in enumerate((6, 3, 3)))
    past = [None] * 2 if stored is None else normal(2, len(lengths), 3, stored, SIZE)
    new = [np.concatenate([q, k, v], axis=2), None, None] if packed else [q, k, v]
    return [*new, *past, int32(*lengths) - 1, np.int32(max(lengths)), *more]


GROUPS = {"num_heads": 6, "kv_num_heads": 3, "outputs": 3}
STEPS = {
    "prompt": ((TOKENS, TOKENS), TOKENS, None),
    "padded prompt": ((TOKENS, 3), TOKENS, 0),
    "prompt into a buffer": ((TOKENS, 3), TOKENS, 20),
    "token": ((PAST + 1, 4), 1, PAST),
    "token into a buffer": ((PAST + 1, 4), 1, 20),
    "chunk": ((TOTAL,), TOKENS, PAST),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.4, "local_window_size": 3},
        {"softcap": 1.5},
        {"softcap": -1.0},
        {"softcap": 1.5, "local_window_size": 3, "smooth_softmax": 1},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_grouped_attention_agrees_at_every_kind_of_step(step, options):
    rotary = tables(SIZE // 2) if "do_rotary" in options else []
    operands = grouped(*STEPS[step], *rotary, packed="rotary_interleaved" in options)
    model, feed = model_for("GroupQueryAttention", *operands, **GROUPS, **options)
    ours = list(map(np.array, legato.onnx.load(model, "reference")(**feed)))
    theirs = peer(model).run(None, feed)
    if "local_window_size" in options:
        # ONNX Runtime's own kernels differ on where the window of a padding token lies.
        is_padding = np.arange(STEPS[step][1]) >= np.array(STEPS[step][0])[:, None]
        ours[0][is_padding] = theirs[0][is_padding] = 0
    for result, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("softcap", [0.0, 1.5])
def test_grouped_attention_takes_positions_a_bias_and_sinks(step, softcap):
    lengths, tokens, _ = STEPS[step]
    positions = np.arange(len(lengths) * tokens).reshape(-1, tokens) * 2 + 3
    bias, sinks = normal(1, 6, tokens, max(lengths)), Constant(normal(6))
    operands = grouped(*STEPS[step], *tables(SIZE // 2), positions, bias, sinks)
    agrees("GroupQueryAttention", *operands, **GROUPS, do_rotary=1, softcap=softcap)


@pytest.mark.parametrize("step", STEPS)
def test_grouped_attention_reads_a_shared_cache_when_it_has_no_new_keys(step, device):
    lengths, tokens, stored = STEPS[step]
    q, k, v, *rest = grouped(lengths, tokens, max(stored or 0, *lengths), *tables(SIZE // 2))
    options = {**GROUPS, "do_rotary": 1, "device": None, "tolerance": 1e-4}
    agrees("GroupQueryAttention", q, k[:, :0], v[:, :0], *rest, **options)


def test_grouped_attention_normalises_its_heads_before_it_rotates_them():
    """ONNX Runtime does so only on a GPU, so here it is given heads that are normalised."""
    operands = grouped(*STEPS["chunk"], *tables(SIZE // 2))
    weights = [normal(SIZE, seed=n) for n in range(2)]
    heads = [x.reshape(1, TOKENS, -1, SIZE) for x in operands[:2]]
    normed = [
        (x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w).reshape(1, TOKENS, -1)
        for x, w, eps in zip(heads, weights, (0.5, 0.25), strict=True)
    ]
    theirs, feed = model_for("GroupQueryAttention", *normed, *operands[2:], **GROUPS, do_rotary=1)
    options = {"do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    ours, given = model_for(
        "GroupQueryAttention", *operands, *[None] * 5, *weights, **GROUPS, **options
    )
    results = legato.onnx.load(ours, "reference")(**given)
    for result, wanted in zip(results, peer(theirs).run(None, feed), strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5)


def test_a_total_length_that_is_an_input_is_soon_read_from_the_device():
    steps = [grouped((n, n - 1), 1, n - 1, *tables(8)) for n in range(7, 13)]
    steps += [grouped((TOKENS, 3), TOKENS, 20, *tables(8)), grouped((9, 3), 1, 20, *tables(8))]
    model, _ = model_for("GroupQueryAttention", *steps[0], **GROUPS, do_rotary=1)
    for port in model.graph.input[:5]:
        axes = port.type.tensor_type.shape.dim
        axes[-2].dim_param = "tokens" if len(axes) == 3 else "past"
    for port in model.graph.input[3:5]:
        port.type.tensor_type.shape.dim[3].dim_param = "head_size"
    loaded, session = legato.onnx.load(model, "reference"), peer(model)
    for step in steps:
        assert_same(loaded, session, {f"x{n}": np.asarray(x) for n, x in enumerate(step[:7])})
    assert "measure" in ops_of(loaded)


@pytest.mark.parametrize("lengths", [(PAST + 2, 4), (0, 4)])
def test_lengths_that_do_not_fit_the_cache_are_an_error(lengths):
    model, feed = model_for("GroupQueryAttention", *grouped(lengths, 1, PAST), **GROUPS)
    with pytest.raises(lg.OutOfRangeError, match="seqlens_k does not fit"):
        legato.onnx.load(model, "reference")(**feed)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([4]), np.arange(10).reshape(BATCH, TOKENS) * 3])
@pytest.mark.parametrize(
    ("x", "pairs", "options"),
    [
        (X, 8, {}),
        (X, 4, {"num_heads": HEADS, "rotary_embedding_dim": 8}),
        (normal(BATCH, HEADS, TOKENS, SIZE), 8, {}),
        (normal(BATCH, HEADS, TOKENS, SIZE), 3, {"num_heads": HEADS, "rotary_embedding_dim": 6}),
    ],
)
def test_rotary_embedding_agrees(x, pairs, options, positions, interleaved):
    agrees("RotaryEmbedding", x, positions, *tables(pairs), interleaved=interleaved, **options)


@pytest.mark.parametrize("position", [-1, 40])
def test_a_position_beyond_the_tables_is_an_error(position):
    model, feed = model_for("RotaryEmbedding", X, np.full((BATCH, TOKENS), position), *tables(8))
    with pytest.raises(lg.OutOfRangeError):
        legato.onnx.load(model, "reference")(**feed)


@pytest.mark.parametrize(("q_heads", "k_heads"), [(4, 4), (2, 4), (2, 2), (1, 2)])
@pytest.mark.parametrize("rule", ["delta", "gated_delta"])
def test_linear_attention_agrees(q_heads, k_heads, rule):
    q, k = X[..., : q_heads * SIZE], K[..., : k_heads * SIZE] / 4
    gates = abs(normal(2, BATCH, TOKENS, HEADS)) / 3
    decay = -gates[0] if rule == "gated_delta" else None
    options = {"q_num_heads": q_heads, "kv_num_heads": HEADS, "update_rule": rule, "outputs": 2}
    state = normal(BATCH, HEADS, SIZE, SIZE)
    agrees("LinearAttention", q, k, V, state, decay, gates[1], tolerance=1e-4, **options)


@pytest.mark.parametrize("state", [None, normal(BATCH, 8, 3)])
@pytest.mark.parametrize("activation", ["none", "silu"])
def test_a_causal_convolution_agrees(state, activation):
    operands = normal(BATCH, 8, TOKENS), Constant(normal(8, 1, 4)), Constant(normal(8)), state
    agrees("CausalConvWithState", *operands, outputs=2, activation=activation)


USUAL = {
    "Attention": ([X, WEIGHTS, BIAS, int32(TOKENS, 3)], {"num_heads": HEADS}),
    "MultiHeadAttention": (
        [X, K, V, BIAS, masks(TOTAL)["keys"], None, *CACHE],
        {"num_heads": HEADS, "unidirectional": 1, "outputs": 3},
    ),
    "GroupQueryAttention": (
        grouped(*STEPS["token"], *tables(8), None, None, Constant(normal(6))),
        {**GROUPS, "do_rotary": 1, "local_window_size": 3},
    ),
    "RotaryEmbedding": ([X, np.array([4]), *tables(8)], {}),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("op", USUAL)
def test_it_agrees_when_compiled_and_in_fp16(op, compiled_device):
    operands, options = USUAL[op]
    agrees(op, *operands, device=None, tolerance=1e-4, **options)
    agrees_in_fp16(op, *operands, **options)


@pytest.mark.parametrize("op", [op for op in USUAL if "Attention" in op])
def test_it_reaches_the_attention_kernels_of_a_gpu(op):
    operands, options = USUAL[op]
    model, feed = model_for(op, *operands, **options)
    report = legato.onnx.load(model, "cpu", lg.float16).compile(**feed, target="sm_90").explain()
    assert any("attention" in kernel.name for kernel in report.kernels)
    assert not report.host_syncs


@pytest.mark.parametrize(
    ("op", "more", "options", "message"),
    [
        ("Attention", [], {"do_rotary": 1}, "support its do_rotary"),
        ("Attention", [], {"past_present_share_buffer": 1}, "its past_present_share_buffer"),
        ("Attention", [], {"unheard_of": 1}, "unheard_of"),
        ("MultiHeadAttention", [int32(3)], {}, "its past_sequence_length"),
        ("MultiHeadAttention", [], {"outputs": 4}, "its output qk"),
        ("GroupQueryAttention", [], {"qk_output": 1}, "its qk_output"),
        ("GroupQueryAttention", [], {"k_quant_type": "PER_TENSOR"}, "its k_quant_type"),
        ("GroupQueryAttention", [], {"sliding_window_cache": 1}, "its sliding_window_cache"),
        ("GroupQueryAttention", [*[None] * 4, int32(1, 1)], {}, "its query_seqlens"),
        ("RotaryEmbedding", [], {"scale": 2.0}, "its scale"),
        ("RotaryEmbedding", [], {"num_heads": 2}, "rotate 16 channels, not 32"),
    ],
)
def test_what_is_not_served_is_refused_by_name(op, more, options, message):
    operands, usual = USUAL[op]
    model, feed = model_for(op, *operands, *more, **usual | options)
    with pytest.raises(lg.CompileError, match=f"{op}.*{message}"):
        legato.onnx.load(model, "reference")(**feed)
