"""Language models against transformers: small ones with random weights, and SmolLM2."""

import functools
import os

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.models import LanguageModel
from tests.models.tiny_language import (
    END,
    LLAMA3_ROPE,
    edit,
    make_peer,
    make_tokenizer,
    peer_logits,
    peer_tokens,
)
from tests.support import LANGUAGE, assert_close

HYBRID = "qwen3_5_text"
TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()
PROMPT = TOKENS[:9]
CHAT = [{"role": "user", "content": "Name three rivers."}]

peer = functools.cache(make_peer)


@functools.cache
def load(folder, device="cpu", **options):
    return LanguageModel.load(folder, **{"dtype": lg.float32} | options, device=device)


@pytest.fixture
def llama(saved, compiled_device):
    return load(saved("llama"), compiled_device)


def assert_logits(folder, family):
    logits, _ = load(folder, "reference").logits(TOKENS[:40])
    assert_close(logits, peer_logits(peer(family), TOKENS[:40]), 1e-4)


def test_smollm2_gives_the_greedy_tokens_of_transformers(compiled_device):
    if huggingface_hub.constants.HF_HUB_OFFLINE and not os.path.isdir(LANGUAGE):
        cached = huggingface_hub.try_to_load_from_cache(LANGUAGE, "model.safetensors")
        if not isinstance(cached, str):
            pytest.skip(f"HF_HUB_OFFLINE is set and {LANGUAGE} is not cached")
    ours = LanguageModel.load(LANGUAGE, lg.float32)
    result = ours.generate(CHAT, 10)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert result.tokens == peer_tokens(model, prompt, 10)
    assert result.text == tokenizer.decode(result.tokens)

    # A batch that joins a running stream, and shares the first prompt's pages.
    pieces = ours.stream("Once upon a time", 40)
    next(pieces)
    prompts = [prompt + result.tokens[:3], prompt[:-2], tokenizer.encode("The capital of Peru")]
    found = [x.tokens for x in ours.generate(prompts, 6)]
    assert found == [peer_tokens(model, x, 6) for x in prompts]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_each_family_gives_the_logits_and_tokens_of_transformers(saved, family):
    assert_logits(saved(family), family)
    result = load(saved(family), "reference").generate(PROMPT, 5)
    assert (result.tokens, result.finish_reason) == (peer_tokens(peer(family), PROMPT, 5), "length")


def test_qwen3_5_gives_the_logits_of_transformers_whole_or_in_pieces(saved, compiled_device):
    model, expected = load(saved(HYBRID), compiled_device), peer_logits(peer(HYBRID), TOKENS[:90])
    assert_close(model.logits(TOKENS[:90])[0], expected, 1e-4)
    state = None
    for start, end in [(0, 2), (2, 3), (3, 80), (80, 90)]:
        model.logits([7], state)  # Going elsewhere from a state leaves it as it was.
        logits, state = model.logits(TOKENS[start:end], state)
        assert_close(logits, expected[start:end], 1e-4)


def test_qwen3_5_gives_each_row_of_a_batch_the_tokens_of_transformers(saved, compiled_device):
    model, prompts = load(saved(HYBRID), compiled_device), [PROMPT, [5], TOKENS[20:90]]
    expected = [peer_tokens(peer(HYBRID), prompt, 12) for prompt in prompts]
    assert [result.tokens for result in model.generate(prompts, 12)] == expected
    assert model.generate(PROMPT, 12).tokens == expected[0]


def test_bfloat16_follows_float32_over_a_long_prompt(gpu, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    exact = make_peer(HYBRID, hidden_size=256, **sizes)
    exact.save_pretrained(tmp_path)
    model = LanguageModel.load(tmp_path, lg.bfloat16)
    logits, expected = np.asarray(model.logits(TOKENS)[0]), peer_logits(exact, TOKENS)
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    tokens = model.generate(TOKENS, 16).tokens
    scores = peer_logits(exact, TOKENS + tokens)[-17:-1]
    assert (scores.max(axis=1) - scores[range(16), tokens]).max() < 0.2


def test_the_logits_of_a_batch_are_those_of_its_rows(saved):
    rows = [TOKENS[:6], TOKENS[6:12]]
    logits, _ = load(saved("llama"), "reference").logits(rows)
    assert_close(logits, np.stack([peer_logits(peer("llama"), row) for row in rows]), 1e-4)


def test_a_prompt_is_prefilled_in_chunks(llama, monkeypatch):
    monkeypatch.setattr("legato.generation.engine._PREFILL_CHUNK", 3)
    assert llama.generate(PROMPT, 5).tokens == peer_tokens(peer("llama"), PROMPT, 5)


def test_new_lengths_trace_nothing(llama, monkeypatch):
    llama.generate(PROMPT, 3)
    monkeypatch.delattr("legato.models.language.model.CausalLM.__call__")
    assert len(llama.generate(TOKENS[:150], 7, stop=[0, 1]).tokens) == 7


def test_shards_load(tmp_path):
    peer("qwen2").save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_logits(tmp_path, "qwen2")


def test_the_older_layout_of_rope_settings_loads(folder):
    scaling = {name: x for name, x in LLAMA3_ROPE.items() if name != "rope_theta"}
    edit(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    assert_logits(folder, "llama")


def test_the_text_part_of_a_multimodal_checkpoint_loads(saved, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=peer(HYBRID).config.to_dict(), vision_config=vision | {"out_hidden_size": 64}
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = peer(HYBRID).model, peer(HYBRID).lm_head
    whole.save_pretrained(tmp_path)
    assert_logits(tmp_path, HYBRID)


def test_text_and_chats_are_encoded_as_transformers_does(llama):
    tokenizer = make_tokenizer()
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    results = llama.generate([CHAT, "naïve"], 6)
    for result, prompt in zip(results, [chat, tokenizer.encode("naïve")], strict=True):
        assert result.tokens == peer_tokens(peer("llama"), prompt, 6)
        assert result.text == tokenizer.decode(result.tokens)


def test_sampling_is_seeded_and_a_row_draws_what_it_would_alone(saved):
    generate = functools.partial(load(saved("llama"), "reference").generate, temperature=1.0)
    alone = generate(PROMPT, 8, seed=1)
    assert generate([TOKENS[:30], PROMPT], 8, seed=1)[1] == alone != generate(PROMPT, 8, seed=2)


@pytest.mark.parametrize("options", [{"top_k": 4}, {"top_k": 4, "top_p": 0.6}])
def test_draws_follow_the_distribution_of_transformers(llama, options):
    scores = torch.tensor(peer_logits(peer("llama"), [5])) / 0.5
    scores = transformers.TopKLogitsWarper(options["top_k"])(None, scores)
    expected = transformers.TopPLogitsWarper(options.get("top_p", 1))(None, scores).softmax(-1)[0]
    draws = [llama.generate([5], 1, 0.5, seed=n, **options).tokens[0] for n in range(300)]
    assert set(draws) == set(expected.nonzero()[:, 0].tolist())
    assert np.abs(np.bincount(draws, minlength=257) / 300 - expected.numpy()).max() < 0.08


@pytest.mark.parametrize("options", [{"temperature": 1e-60}, {"temperature": 2, "top_p": 1e-6}])
def test_the_narrowest_sampling_is_greedy(saved, options):
    result = load(saved("llama"), "reference").generate(PROMPT, 4, **options)
    assert result.tokens == peer_tokens(peer("llama"), PROMPT, 4)


def test_a_stop_token_ends_only_its_own_row(llama):
    first, second = (peer_tokens(peer("llama"), prompt, 10) for prompt in (PROMPT, [5]))
    stop = next(token for token in first[2:] if token not in second)
    results = llama.generate([PROMPT, [5]], 10, stop=[stop])
    assert [x.tokens for x in results] == [first[: first.index(stop)], second]
    assert [x.finish_reason for x in results] == ["stop", "length"]


def test_the_models_own_end_tokens_stop_it(folder):
    tokens = peer_tokens(peer("llama"), PROMPT, 3)
    edit(folder / "generation_config.json", eos_token_id=[END, tokens[2]])
    assert load(folder, "reference").generate(PROMPT).tokens == tokens[: tokens.index(tokens[2])]


def test_generation_ends_with_the_context(llama):
    assert len(llama.generate((TOKENS * 2)[:254], 10**9).tokens) == 3
    assert llama.generate(PROMPT, 0).tokens == []


def test_a_stream_is_the_text_in_pieces_up_to_a_stop_string(llama):
    text = llama.generate(PROMPT, 30).text
    pieces = list(llama.stream(PROMPT, 30))
    assert len(pieces) > 2
    assert "".join(pieces) == text
    stop = next(text[n : n + 2] for n in range(6, 30) if text[n : n + 2].isascii())
    assert llama.generate(PROMPT, 30, stop=stop).text == text[: text.index(stop)]
    assert "".join(llama.stream(PROMPT, 30, stop=[stop])) == text[: text.index(stop)]
    assert "".join(row for row, _ in llama.stream([PROMPT, "a"], 30)) == text


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.02), ("fp8", 0.15), ("int4", 0.3)])
def test_a_quantised_model_stays_close_and_decodes_its_own_logits(
    saved, kind, error, compiled_device
):
    model = load(saved("qwen3"), compiled_device, quantize=kind)
    tokens = model.generate(PROMPT, 6).tokens
    logits = np.asarray(model.logits(PROMPT + tokens)[0])
    expected = peer_logits(peer("qwen3"), PROMPT + tokens)
    assert 1e-3 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < error
    assert logits[-7:-1].argmax(axis=1).tolist() == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3"}, "model_type 'gemma3' is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window is not supported"),
        ({"layer_types": ["sliding_attention"]}, "'sliding_attention' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config: quant_method is missing"),
        ({"layer_types": ["full_attention"] * 2}, "names 2 layers, not 1"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive integer"),
        ({"num_hidden_layers": 2}, "layers.1.self_attn.q_proj.weight is missing"),
        ({"vocab_size": 300}, r"is \[257, 64\], but config.json implies \[300, 64\]"),
    ],
)
def test_a_configuration_that_cannot_be_run_is_refused(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(lg.FileError, match=message):
        LanguageModel.load(folder, device="reference")


def test_a_saved_truncation_does_not_cut_the_prompt(folder):
    wanted = LanguageModel.load(folder, device="reference").generate("hello there", 3)
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=truncation)
    assert LanguageModel.load(folder, device="reference").generate("hello there", 3) == wanted


def test_a_malformed_token_or_index_is_refused(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(lg.FileError, match="weight_map must name"):
        LanguageModel.load(folder, device="reference")
    edit(folder / "tokenizer_config.json", eos_token={})
    with pytest.raises(lg.FileError, match="malformed"):
        LanguageModel.load(folder, device="reference")


def test_weights_that_are_cut_off_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(lg.FileError, match=r"model\.safetensors"):
        LanguageModel.load(folder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate(TOKENS * 2), "400 tokens are more than the context of 256"),
        (lambda m: m.logits(TOKENS, m.logits(TOKENS)[1]), "more than the context"),
        (lambda m: m.generate(""), "the prompt is empty"),
        (lambda m: m.generate([]), "the prompt is empty"),
        (lambda m: m.generate("\udcff"), "not valid Unicode"),
        (lambda m: m.generate(np.zeros((0, 3), int)), "no prompts"),
        (lambda m: m.generate(None), "a prompt is text"),
        (lambda m: m.generate([1.5]), "must be integers"),
        (lambda m: m.generate([-1]), "outside the vocabulary"),
        (lambda m: m.generate([{"role": "user"}]), "a chat message needs"),
        (lambda m: m.generate([{"role": "villain", "content": ""}]), "no villains"),
        (lambda m: m.stream("a", max_tokens=-1), "max_tokens must be"),
        (lambda m: m.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda m: m.generate("a", top_p=0), "top_p must be"),
        (lambda m: m.generate("a", top_k=0), "top_k must be"),
        (lambda m: m.generate("a", stop=[""]), "cannot be empty"),
        (lambda m: m.logits([1], "state"), "state must come from"),
        (lambda m: m.logits([[1], [2]], m.logits([1])[1]), "the state has 1 rows"),
        (lambda m: m.load("anything", quantize="int2"), "quantize must be"),
        (lambda m: m.load("anything", lg.int8), "runs in float32"),
    ],
)
def test_a_bad_argument_is_refused(saved, call, message):
    with pytest.raises(lg.Error, match=message):
        call(load(saved("llama"), "reference"))


def test_text_needs_a_tokenizer_and_a_chat_a_template(saved):
    model = load(saved("qwen2"), "reference")
    with pytest.raises(lg.ArgumentError, match="no tokenizer"):
        model.generate("text")
    with pytest.raises(lg.ArgumentError, match="no chat template"):
        model.generate(CHAT)
