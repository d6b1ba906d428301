"""Sliding windows, YaRN, mixtures of experts and Mamba, against transformers on random weights."""

import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import legato as lg
from legato.models import LanguageModel
from tests.models.test_language import TOKENS, load, peer
from tests.models.tiny_language import (
    LLAMA3_ROPE,
    YARN,
    edit,
    load_peer,
    make_peer,
    peer_logits,
    peer_tokens,
)
from tests.support import assert_close

MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text"]
MAMBAS = ["mamba", "falcon_mamba", "mamba2"]
EVERY_FAMILY = pytest.mark.parametrize("family", ["mistral", "ministral", *MIXTURES, *MAMBAS])
TEXT = TOKENS[:90]


def assert_logits(folder, exact):
    logits, _ = LanguageModel.load(folder, device="reference").logits(TEXT[:50])
    assert_close(logits, peer_logits(exact, TEXT[:50]), 1e-4)


def edited(saved, tmp_path, family, changes):
    folder = shutil.copytree(saved(family), tmp_path / "model")
    edit(folder / "config.json", **changes)
    return folder


def relative_error(found, expected):
    """The median over tokens, as rounding may send a few to other experts."""
    errors = np.linalg.norm(np.asarray(found) - expected, axis=1)
    return np.median(errors / np.linalg.norm(expected, axis=1))


@EVERY_FAMILY
@pytest.mark.sampled(5)
def test_logits_are_those_of_transformers_whole_and_token_by_token(saved, family, device):
    model, expected = load(saved(family), device), peer_logits(peer(family), TEXT)
    assert_close(model.logits(TEXT)[0], expected, 1e-4)
    state = None
    for start, end in [(0, 1), (1, 2), (2, 62), *((n, n + 1) for n in range(62, 72)), (72, 90)]:
        logits, state = model.logits(TEXT[start:end], state)
        assert_close(logits, expected[start:end], 1e-4)


@EVERY_FAMILY
@pytest.mark.sampled(9)
def test_greedy_tokens_are_those_of_transformers(saved, family, device):
    model, prompts = load(saved(family), device), [TEXT, [5], TOKENS[100:130]]
    expected = [peer_tokens(peer(family), prompt, 10) for prompt in prompts]
    assert [x.tokens for x in model.generate(prompts, 10)] == expected
    # Random weights may repeat one token, so the decode loop's own logits are checked too.
    result = model.generate(TEXT, 10, logprobs=0)
    scores = torch.tensor(peer_logits(peer(family), TEXT + expected[0])[-11:-1]).log_softmax(-1)
    assert result.tokens == expected[0]
    assert_close(np.float32([x.logprob for x in result.logprobs]), scores.amax(-1).numpy(), 1e-4)


@EVERY_FAMILY
def test_bfloat16_follows_float32(gpu, tmp_path, family):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    exact = make_peer(family, **sizes | ({"state_size": 128} if family == "mamba2" else {}))
    exact.save_pretrained(tmp_path)
    model = LanguageModel.load(tmp_path, lg.bfloat16)
    assert relative_error(model.logits(TOKENS)[0], peer_logits(exact, TOKENS)) < 0.04
    for prompts in ([TOKENS], [TOKENS[:70], TOKENS[70:75], TOKENS[75:]]):
        for prompt, result in zip(prompts, model.generate(prompts, 16, logprobs=0), strict=True):
            scores = torch.tensor(peer_logits(exact, prompt + result.tokens)[-17:-1])
            wanted = scores.log_softmax(-1).numpy()[range(16), result.tokens]
            assert np.median(np.abs([x.logprob for x in result.logprobs] - wanted)) < 0.06
    # With no log-probabilities, Hopper runs the whole loop as one kernel.
    tokens = model.generate(TOKENS, 16).tokens
    scores = peer_logits(exact, TOKENS + tokens)[-17:-1]
    assert np.sort(scores.max(axis=1) - scores[range(16), tokens])[-2] < 0.1


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "mamba", "mamba2"])
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.03), ("int4", 0.4)])
@pytest.mark.sampled(8)
def test_a_quantised_model_stays_close(saved, family, kind, error, compiled_device):
    model = load(saved(family), compiled_device, quantize=kind)
    tokens = model.generate(TEXT, 6).tokens
    logits = np.asarray(model.logits(TEXT + tokens)[0])
    assert 1e-3 < relative_error(logits, peer_logits(peer(family), TEXT + tokens)) < error
    assert logits[-7:-1].argmax(axis=1).tolist() == tokens


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("as_published", [True, False])
def test_experts_load_one_by_one_or_stacked(tmp_path, family, as_published):
    peer(family).save_pretrained(tmp_path, save_original_format=as_published)
    names = load_file(tmp_path / "model.safetensors")
    assert any(".experts.0." in name for name in names) == as_published
    assert_logits(tmp_path, peer(family))


def test_the_text_part_of_a_multimodal_mixture_loads(tmp_path):
    text = peer("qwen3_5_moe_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config.to_dict(), vision_config=vision | {"out_hidden_size": 64}
    )
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert_logits(tmp_path, text)


def yarn(**changes):
    return {"rope_parameters": YARN | {"rope_theta": 100.0} | changes}


SLIDES = {"use_sliding_window": True, "sliding_window": 7, "without": ["layer_types"]}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", yarn(attention_factor=0.7, beta_fast=4, beta_slow=2)),
        ("llama", yarn(mscale=2.0, mscale_all_dim=0.5, truncate=False)),
        ("llama", yarn(mscale=2.0, mscale_all_dim=0, factor=None)),
        ("llama", yarn(factor=0.5, beta_fast=3, beta_slow=3, truncate=False)),
        ("qwen3", {"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen2", SLIDES | {"max_window_layers": 0}),
        ("qwen2", SLIDES),
        ("qwen3", SLIDES | {"layer_types": ["sliding_attention"], "without": []}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("ministral", {"model_type": "mistral"}),
        ("mixtral", {"without": ["rope_parameters", "rms_norm_eps", "sliding_window"]}),
        ("qwen2_moe", SLIDES | {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": False}),
        ("qwen3_moe", {"num_experts": 6, "without": ["num_local_experts"]}),
        ("qwen3_moe", {"decoder_sparse_step": 1, "mlp_only_layers": [0], "num_experts_per_tok": 6}),
        ("mamba", {"time_step_rank": "auto", "without": ["tie_word_embeddings"]}),
        ("mamba", {"use_conv_bias": False, "layer_norm_epsilon": 0.1}),
        ("falcon_mamba", {"mixer_rms_eps": 0.1, "expand": 16}),
        ("mamba2", {"time_step_limit": [0.02, 0.05]}),
        ("mamba2", {"time_step_limit": [0.0, math.inf], "residual_in_fp32": False}),
    ],
)
def test_an_edited_config_gives_the_logits_of_transformers(saved, tmp_path, family, changes):
    folder = edited(saved, tmp_path, family, changes)
    assert_logits(folder, load_peer(folder))


def test_a_divisor_for_each_frequency_can_stand_for_llama_3s_scaling(saved, tmp_path):
    theta = LLAMA3_ROPE["rope_theta"]
    factors = theta ** -(np.arange(8) / 8) / peer("llama").model.rotary_emb.inv_freq.numpy()
    rope = {"rope_type": "factors", "rope_theta": theta, "factors": factors.tolist()}
    assert_logits(edited(saved, tmp_path, "llama", {"rope_parameters": rope}), peer("llama"))


def test_yarn_lengthens_the_context(saved, tmp_path):
    folder = edited(saved, tmp_path, "llama", yarn() | {"max_position_embeddings": 64})
    model = LanguageModel.load(folder, device="reference")
    assert_close(model.logits(TOKENS)[0], peer_logits(load_peer(folder), TOKENS), 1e-4)
    with pytest.raises(lg.ArgumentError, match="more than the context of 256"):
        model.logits(TOKENS * 2)


def test_mamba_has_no_kv_cache_and_no_context_but_a_text_ends(saved, monkeypatch):
    monkeypatch.setattr("legato.models.language.sampling_params._DEFAULT_MAX_TOKENS", 3)
    model, prompt = load(saved("mamba2"), "reference"), TOKENS * 3
    result = model.generate(prompt)
    assert (result.tokens, result.cut_by) == (peer_tokens(peer("mamba2"), prompt, 3), "max_tokens")
    assert len(model.generate([1], 5).tokens) == 5
    assert model._runner.kv.block_bytes == 0


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be a positive integer"),
        ("ministral", {"sliding_window": None}, "no sliding_window is in use"),
        ("mixtral", {"layer_types": ["full_attention"]}, "holds for every layer"),
        ("qwen2", SLIDES | {"max_window_layers": -1}, "max_window_layers must be"),
        ("llama", yarn(factor=-1), "factor must be a finite number"),
        ("llama", yarn(beta_fast=1, beta_slow=2), "must be at least beta_slow"),
        ("llama", yarn(mscale=1e30, mscale_all_dim=1), "attention_factor comes to"),
        ("llama", yarn(truncate="no"), "truncate must be true or false"),
        ("llama", yarn(rope_type="factors", factors=[1, 2]), "2 numbers, for 8 frequencies"),
        ("llama", yarn(rope_type="factors", factors=[0] * 8), "a list of positive numbers"),
        ("mixtral", {"num_experts_per_tok": 5}, "5, is more than num_local_experts, 4"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts must be"),
        ("mixtral", {"num_local_experts": 5}, "config.json implies|is missing"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ("qwen3_moe", {"mlp_only_layers": "all"}, "mlp_only_layers must be"),
        ("mamba", {"time_step_rank": "high"}, "time_step_rank must be"),
        ("mamba", {"conv_kernel": 10**6}, "conv_kernel must be"),
        ("mamba", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("mamba2", {"n_groups": 3}, "must be a multiple of n_groups"),
        ("mamba2", {"head_dim": 8}, r"must equal num_heads \* head_dim, 64"),
        ("mamba2", {"time_step_limit": [1, 0]}, "time_step_limit must be"),
        ("mamba2", {"time_step_limit": [0, math.nan]}, "time_step_limit must be"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(saved, tmp_path, family, changes, message):
    with pytest.raises(lg.FileError, match=message):
        LanguageModel.load(edited(saved, tmp_path, family, changes), device="reference")
