"""AWQ, GPTQ, FP8 and compressed-tensors folders, against transformers on the weights they mean."""

import functools
import json
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import legato as lg
from legato.models import LanguageModel
from tests.models.tiny_language import edit, load_peer, make_peer, peer_logits
from tests.support import assert_close

TOKENS = np.random.default_rng(0).integers(0, 256, 12).tolist()
FP8 = ml_dtypes.float8_e4m3fn
Q_PROJ = "model.layers.0.self_attn.q_proj"


def words(values, bits, order=None):
    """Packed along the last axis."""
    count = 32 // bits
    grouped = values.astype(np.uint32).reshape(len(values), -1, count)[..., order or range(count)]
    shifts = np.arange(count, dtype=np.uint32) * bits
    return np.bitwise_or.reduce(grouped << shifts, axis=-1).view(np.int32)


def integers(random, shape, bits, size, sym=False, shuffled=False):
    """Values, scales, zero points, each column's group, and the matrix that those mean."""
    groups = np.arange(shape[1], dtype=np.int32) // (size if size > 0 else shape[1])
    table = shape[0], groups[-1] + 1
    groups = random.permutation(groups) if shuffled else groups
    values = random.integers(0, 2**bits, shape)
    scales = (random.uniform(0.2, 0.4, table) / 2**bits).astype(np.float16)
    zeros = np.full(table, 2 ** (bits - 1)) if sym else random.integers(0, 2**bits, table)
    return values, scales, zeros, groups, (values - zeros[:, groups]) * scales[:, groups]


def awq(random, shape, config):
    values, scales, zeros, _, matrix = integers(random, shape, 4, 32)
    qweight, qzeros = (words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (values, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, matrix


def gptq(random, shape, config):
    bits, options = config["bits"], (config.get("sym"), config.get("desc_act"))
    # Some matrices keep their order, as an expert does that calibration never chose.
    options = options[0], options[1] and random.random() < 0.8
    values, scales, zeros, groups, matrix = integers(
        random, shape, bits, config["group_size"], *options
    )
    qzeros = words(zeros.T, bits)
    if config.get("checkpoint_format") != "gptq_v2":
        qzeros = qzeros - words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words(values, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups}, matrix


def pack_quantized(random, shape, config):
    weights = config["config_groups"]["group_0"]["weights"]
    bits, sym, shuffled = weights["num_bits"], weights["symmetric"], "actorder" in weights
    values, scales, zeros, groups, matrix = integers(
        random, shape, bits, weights.get("group_size", -1), sym, shuffled
    )
    tensors = {"packed": words(values, bits), "scale": scales, "shape": np.array(shape)}
    tensors |= {} if sym else {"zero_point": words(zeros.T, bits).T}
    tensors |= {"g_idx": groups} if shuffled else {}
    return {f"weight_{name}": x for name, x in tensors.items()}, matrix


def in_bytes(name, block, dtype=FP8):
    """A `block` of None has one scale for the matrix, and -1 stands for a whole row."""

    def make(random, shape, config):
        values = np.clip(random.normal(0, 40, shape), -127, 127).astype(dtype)
        rows, columns = (x if x > 0 else shape[1] for x in block or shape)
        table = -(-shape[0] // rows), -(-shape[1] // columns)
        scales = random.uniform(0.002, 0.004, table).astype(np.float32)
        spread = np.kron(scales, np.ones((rows, columns)))[: shape[0], : shape[1]]
        tensors = {"weight": values, name: scales if block else scales.reshape(())}
        return tensors | {"input_scale": np.ones((), "f4")}, values.astype(np.float32) * spread

    return make


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
PACKED = functools.partial(compressed, "pack-quantized", type="int")
SCHEMES = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": (gptq, GPTQ),
    "gptq v2": (gptq, GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}),
    "gptq act-order": (gptq, GPTQ | {"desc_act": True, "sym": True, "group_size": 16}),
    "gptq 8 bits": (gptq, GPTQ | {"bits": 8, "group_size": 48}),
    "gptq 8 bits sym": (gptq, GPTQ | {"bits": 8, "sym": True}),
    "gptq 2 bits": (gptq, GPTQ | {"bits": 2}),
    "fp8 blocks": (
        in_bytes("weight_scale_inv", (48, 32)),
        {"quant_method": "fp8", "weight_block_size": [48, 32]},
    ),
    "fp8 tensors": (in_bytes("weight_scale", None), {"quant_method": "fp8"}),
    "fbgemm": (in_bytes("weight_scale", (1, -1)), {"quant_method": "fbgemm_fp8"}),
    "float-quantized": (
        in_bytes("weight_scale", (16, 48)),
        compressed("float-quantized", type="float", strategy="block", block_structure=[16, 48]),
    ),
    "int-quantized": (
        in_bytes("weight_scale", (1, -1), np.int8),
        compressed("int-quantized", strategy="channel"),
    ),
    "pack-quantized": (pack_quantized, PACKED(num_bits=4, symmetric=False, group_size=32)),
    "pack-quantized 8 bits": (pack_quantized, PACKED(symmetric=True, strategy="channel")),
    "pack-quantized act-order": (
        pack_quantized,
        PACKED(num_bits=4, symmetric=True, group_size=32, actorder="group"),
    ),
}


def save_tensors(folder, tensors):
    def converted(x):
        if x.dtype == FP8:
            return torch.tensor(x.view(np.uint8)).view(torch.float8_e4m3fn)
        return torch.tensor(x).contiguous()

    converted = {key: converted(x) for key, x in tensors.items()}
    safetensors.torch.save_file(converted, folder / "model.safetensors", {"format": "pt"})


def save(folder, family, scheme, modules=r"(?<!o_)proj|\.w\d", **sizes):
    """Gives transformers' logits, and the tensors. Some matrices are left unconverted."""
    make_peer(family, **sizes).save_pretrained(folder)
    (make, config), random = SCHEMES[scheme], np.random.default_rng(0)
    plain = safetensors.torch.load_file(folder / "model.safetensors")
    plain, stored = {key: x.numpy().copy() for key, x in plain.items()}, {}
    for key, x in plain.items():
        if x.ndim == 2 and re.search(modules, key):
            parts, matrix = make(random, x.shape, config)
            stored |= {key.replace("weight", name): part for name, part in parts.items()}
            plain[key] = matrix.astype(np.float32)
        else:
            stored[key] = x
    save_tensors(folder, plain)
    expected = peer_logits(load_peer(folder), TOKENS).copy()
    (folder / "model.safetensors").unlink()
    save_tensors(folder, stored)
    edit(folder / "config.json", quantization_config=config)
    return expected, stored


def load(folder, device="reference"):
    return LanguageModel.load(folder, lg.float32, device)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_stays_packed_and_gives_the_logits_of_its_weights(family, scheme, tmp_path):
    expected, _ = save(tmp_path, family, scheme)
    model = load(tmp_path)
    assert_close(model.logits(TOKENS)[0], expected, 1e-4)
    assert sum(x.ndim > 1 and x.dtype != lg.float32 for x in lg.tree.leaves(model._model)) >= 6


@pytest.mark.parametrize("scheme", ["awq", "gptq act-order", "fp8 blocks"])
@pytest.mark.sampled(3)
def test_a_checkpoint_decodes_on_each_device(scheme, tmp_path, compiled_device):
    expected, _ = save(tmp_path, "qwen3_moe", scheme)
    tokens = load(tmp_path, compiled_device).generate([TOKENS[:5], TOKENS], 1)
    assert [x.tokens[0] for x in tokens] == expected[[4, -1]].argmax(axis=1).tolist()


@pytest.mark.parametrize("scheme", ["awq", "gptq act-order", "gptq 8 bits sym", "fp8 tensors"])
def test_a_checkpoint_runs_in_float16_on_a_gpu(scheme, tmp_path, gpu):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 2}
    expected, _ = save(tmp_path, "mixtral", scheme, **sizes)
    logits = LanguageModel.load(tmp_path, lg.float16, gpu).logits(TOKENS)[0]
    assert_close(logits, expected, 1e-2)


def test_an_embedding_and_a_router_may_be_quantised_too(tmp_path):
    expected, _ = save(tmp_path, "qwen3_moe", "pack-quantized act-order", r"embed|gate\.|lm_head")
    assert_close(load(tmp_path).logits(TOKENS)[0], expected, 1e-4)


def test_fp8_experts_may_be_stacked_already(tmp_path):
    expected, stored = save(tmp_path, "mixtral", "fbgemm")
    experts = "model.layers.0.block_sparse_moe.experts"
    for name, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        for old, new in (("weight", ""), ("weight_scale", "_scale_inv")):
            each = [[stored.pop(f"{experts}.{n}.{x}.{old}") for x in parts] for n in range(4)]
            stacked = np.stack([np.concatenate(x) for x in each])
            stored[f"model.layers.0.mlp.experts.{name}{new}"] = stacked
    save_tensors(tmp_path, stored)
    assert_close(load(tmp_path).logits(TOKENS)[0], expected, 1e-4)


def test_the_settings_may_be_in_autogptqs_own_file(tmp_path):
    expected, _ = save(tmp_path, "llama", "gptq")
    edit(tmp_path / "config.json", without=["quantization_config"])
    with pytest.raises(lg.FileError, match="it has no quantization_config to say how"):
        load(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_close(load(tmp_path).logits(TOKENS)[0], expected, 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        (SCHEMES["awq"][1] | {"version": "gemv"}, "version 'gemv' is not supported"),
        (GPTQ | {"bits": 3}, "bits must be 2 or 4 or 8, not 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "must be two sizes"),
        (compressed("nvfp4-pack-quantized"), "'nvfp4-pack-quantized' is not supported"),
        (PACKED() | {"transform_config": {"a": 1}}, "transform_config is not supported"),
        (PACKED() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "bitmask' is not"),
    ],
)
def test_a_scheme_that_is_not_supported_is_refused(folder, config, message):
    edit(folder / "config.json", quantization_config=config)
    with pytest.raises(lg.FileError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("scheme", "name", "value", "message"),
    [
        ("awq", "qzeros", None, "q_proj.qzeros is missing"),
        ("awq", "qweight", np.zeros((64, 8), "f4"), "qweight is F32, not I32"),
        ("awq", "qweight", np.zeros((32, 8), "i4"), r"is \[64, 32\], but config.json implies"),
        ("gptq", "scales", np.zeros((2, 60), "f2"), r"is \[2, 60\], not \[any, 64\]"),
        ("gptq", "g_idx", np.full(64, 9, "i4"), "does not put 32 columns in each group"),
        ("fp8 blocks", "weight_scale_inv", None, "weight_scale is missing"),
        ("fp8 blocks", "weight_scale_inv", np.ones((2, 3), "f4"), "has 3 scales for 64 weights"),
        ("pack-quantized", "weight_shape", np.array([64, 2**40]), "has 8 words for"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, scheme, name, value, message):
    stored = save(tmp_path, "llama", scheme)[1] | {f"{Q_PROJ}.{name}": value}
    save_tensors(tmp_path, {key: x for key, x in stored.items() if x is not None})
    with pytest.raises(lg.FileError, match=message):
        load(tmp_path)
