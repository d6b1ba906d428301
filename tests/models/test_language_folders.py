"""A small saved language model is edited, and then loaded by transformers and by legato."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import legato as lg
from legato.models import LanguageModel
from tests.models.tiny_language import (
    LLAMA3_ROPE,
    edit,
    load_peer,
    make_peer,
    peer_logits,
    peer_tokens,
)
from tests.support import assert_close, normal

TOKENS = np.random.default_rng(0).integers(0, 256, 12).tolist()
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def load(folder):
    return LanguageModel.load(folder, device="reference")


def assert_same_logits(folder):
    assert_close(load(folder).logits(TOKENS)[0], peer_logits(load_peer(folder), TOKENS), 1e-4)


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def without(name):
    return lambda weights: {key: x for key, x in weights.items() if key != name}


WEIGHTS = {
    "a head of its own": lambda w: w,
    "a copy as the head": lambda w: w | {HEAD: w[EMBEDDING]},
    "no head": without(HEAD),
    "only the head": without(EMBEDDING),
    "no prefix": lambda w: {key.removeprefix("model."): x for key, x in w.items()},
    "an unused bias": lambda w: w | {"model.layers.0.self_attn.q_proj.bias": normal(64)},
    "float16": lambda w: {key: x.astype(np.float16) for key, x in w.items()},
}


@pytest.mark.parametrize("change", WEIGHTS.values(), ids=WEIGHTS)
def test_a_tied_model_gives_the_logits_of_transformers_whatever_is_stored(folder, change):
    edit(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, change)
    assert_same_logits(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(HEAD), "lm_head.weight is missing"),
        (lambda w: w | {HEAD: w[HEAD].astype(np.int8)}, "lm_head.weight is I8"),
        (lambda w: w | {HEAD: w[HEAD][:9]}, r"lm_head.weight is \[9, 64\]"),
        (lambda w: w | {"norm.weight": normal(64)}, "norm.weight is stored twice"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(folder, change, message):
    edit_weights(folder, change)
    with pytest.raises(lg.FileError, match=message):
        load(folder)


def test_shards_may_lie_in_a_subfolder_but_not_outside(folder):
    (folder / "shards").mkdir()
    names = load_file((folder / "model.safetensors").rename(folder / "shards/a.safetensors"))
    index = folder / "model.safetensors.index.json"
    edit(index, metadata={}, weight_map=dict.fromkeys(names, "shards/a.safetensors"))
    assert_same_logits(folder)
    edit(index, weight_map=dict.fromkeys(names, "../model/shards/a.safetensors"))
    with pytest.raises(lg.FileError, match="outside the model's folder"):
        load(folder)


def test_an_adapter_in_the_folder_is_refused(folder):
    edit(folder / "adapter_config.json", peft_type="LORA")
    with pytest.raises(lg.FileError, match=r"adapter_config\.json: .* merge it"):
        load(folder)


UNSCALED = {k: x for k, x in LLAMA3_ROPE.items() if k != "original_max_position_embeddings"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": UNSCALED}),
        ("llama", {"original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": {}, "rope_theta": 50, "partial_rotary_factor": 0.5}),
        ("llama", {"rope_theta": 50, "type": "other", "factor": 2, "rms_norm_eps": 0.1}),
        ("llama", {"without": ["rope_parameters", "max_position_embeddings", "head_dim"]}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True, "sliding_window": 2}),
        ("qwen3", {"mlp_bias": True, "without": ["rms_norm_eps", "hidden_act", "layer_types"]}),
        ("qwen3_5_text", {"without": ["linear_conv_kernel_dim", "partial_rotary_factor"]}),
        ("qwen3_5_text", {"rope_parameters": {}, "partial_rotary_factor": 0.5}),
    ],
)
def test_an_edited_config_gives_the_logits_of_transformers(saved, tmp_path, family, changes):
    folder = shutil.copytree(saved(family), tmp_path / "model")
    edit(folder / "config.json", **changes)
    assert_same_logits(folder)


def test_biases_that_the_config_asks_for_are_used(tmp_path):
    make_peer("llama", attention_bias=True, mlp_bias=True).save_pretrained(tmp_path)
    assert_same_logits(tmp_path)


def first_tokens(folder):
    return peer_tokens(load_peer(folder), TOKENS, 16)


GENERATION = {
    "repetition_penalty": lambda t: {"repetition_penalty": 3.0},
    "a penalty below 1": lambda t: {"repetition_penalty": 0.3},
    "suppress_tokens": lambda t: {"suppress_tokens": [t[1], 5000]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": [t[0]]},
    "bad_words_ids": lambda t: {"bad_words_ids": [[t[2]]]},
    "eos_token_id": lambda t: {"eos_token_id": [5000, t[3]]},
    "min_new_tokens": lambda t: {"eos_token_id": t[2], "min_new_tokens": 3},
    "min_length": lambda t: {"eos_token_id": t[2], "min_length": len(TOKENS) + 3},
    "max_new_tokens": lambda t: {"max_new_tokens": 4},
    "max_length": lambda t: {"max_new_tokens": None, "max_length": len(TOKENS) + 5},
}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("settings", GENERATION.values(), ids=GENERATION)
def test_generation_settings_give_the_greedy_tokens_of_transformers(folder, file, settings):
    plain = first_tokens(folder)
    (folder / "generation_config.json").unlink()
    edit(folder / file, **{"max_new_tokens": 16} | settings(plain))
    expected = load_peer(folder).generate(torch.tensor([TOKENS]))[0, len(TOKENS) :].tolist()
    result = load(folder).generate(TOKENS)
    assert result.tokens == (expected[:-1] if result.finish_reason == "stop" else expected) != plain


def test_a_generation_config_hides_the_settings_of_config_json_and_the_tokenizer(folder):
    plain = first_tokens(folder)
    edit(folder / "config.json", eos_token_id=plain[1], repetition_penalty=3.0)
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    edit(folder / "tokenizer_config.json", eos_token=list(vocab)[plain[2]])
    assert load(folder).generate(TOKENS, 16).tokens == first_tokens(folder) == plain


def test_sampling_settings_are_left_to_the_caller(folder):
    plain = first_tokens(folder)
    edit(folder / "generation_config.json", do_sample=True, temperature=5.0, top_k=9, min_p=0.1)
    assert load(folder).generate(TOKENS, 16).tokens == plain


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "hidden_act", "gelu"),
        ("config.json", "sliding_window", 4),
        ("config.json", "is_causal", False),
        ("config.json", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("config.json", "transformers_weights", "other.safetensors"),
        ("config.json", "num_key_value_heads", 3),
        ("config.json", "head_dim", 15),
        ("config.json", "rope_parameters", {"full_attention": {"rope_theta": 5}}),
        ("generation_config.json", "no_repeat_ngram_size", 2),
        ("generation_config.json", "bad_words_ids", [[1, 2]]),
        ("generation_config.json", "sequence_bias", [[[1], 2.0]]),
        ("generation_config.json", "forced_eos_token_id", 0),
        ("generation_config.json", "num_beams", 4),
        ("generation_config.json", "guidance_scale", 0),
        ("tokenizer_config.json", "tokenizer_class", "BertTokenizer"),
        ("tokenizer_config.json", "fix_mistral_regex", True),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(folder, file, name, value):
    edit(folder / file, **{name: value})
    with pytest.raises(lg.FileError, match=f"{file}: .*{name}"):
        load(folder)


@pytest.mark.parametrize(
    ("fast", "dtype"),
    [((lg.float16,), lg.float16), ((lg.bfloat16, lg.float16), lg.bfloat16), ((), lg.float32)],
)
def test_the_default_dtype_is_one_that_the_device_has_kernels_for(saved, monkeypatch, fast, dtype):
    monkeypatch.setattr(lg.extend, "fast_dtypes", lambda device: fast)
    assert {x.dtype for x in load(saved("qwen2"))._model.state_dict().values()} == {dtype}
