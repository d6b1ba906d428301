"""Where a language model's text ends, what it draws, and how its tokens become text."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.models import LanguageModel
from legato.models.checkpoint import Checkpoint
from legato.models.language.reply import Reply
from legato.models.language.sampling_params import Limit
from legato.models.pretrained.detokenizer import decode_groups
from legato.models.pretrained.tokenizer import Tokenizer
from tests.models.test_language import CHAT, HYBRID, PROMPT, TOKENS, load, peer
from tests.models.tiny_language import (
    edit,
    load_peer,
    make_sentencepiece_tokenizer,
    make_tokenizer,
    make_unigram_tokenizer,
    peer_logits,
    peer_tokens,
)

MAKERS = [make_tokenizer, make_sentencepiece_tokenizer, make_unigram_tokenizer]


def test_without_a_seed_each_call_and_row_draws_afresh(saved, device):
    model = load(saved("llama"), device)
    results = [x for _ in range(2) for x in model.generate([PROMPT] * 3, 24, temperature=1)]
    assert len({tuple(x.tokens) for x in results}) == 6
    first, second, third = model.generate([PROMPT] * 3, 24, temperature=1, seed=0)
    assert first == second == third


def test_the_checkpoints_settings_apply_to_each_row_and_to_streams(folder, compiled_device):
    prompts, plain = [PROMPT, [5]], peer_tokens(peer("llama"), PROMPT, 3)
    settings = {"suppress_tokens": plain[1:2], "begin_suppress_tokens": plain[:1]}
    edit(folder / "generation_config.json", repetition_penalty=2.0, **settings)
    model, theirs = load(folder, compiled_device), load_peer(folder)
    expected = [peer_tokens(theirs, prompt, 30) for prompt in prompts]
    assert [x.tokens for x in model.generate(prompts, 30)] == expected
    texts = ["".join(row) for row in zip(*model.stream(prompts, 30), strict=True)]
    assert texts == make_tokenizer().decode(expected, skip_special_tokens=True)
    expected = [peer_tokens(theirs, prompt, 30, repetition_penalty=0.8) for prompt in prompts]
    assert [x.tokens for x in model.generate(prompts, 30, repetition_penalty=0.8)] == expected


def test_penalised_draws_follow_the_distribution_of_transformers(saved, compiled_device):
    scores = torch.tensor(peer_logits(peer("llama"), TOKENS[:60])[-1:])
    scores = transformers.RepetitionPenaltyLogitsProcessor(0.5)(torch.tensor([TOKENS[:60]]), scores)
    expected = transformers.TopKLogitsWarper(4)(None, scores).softmax(-1)[0].numpy()
    model, options = load(saved("llama"), compiled_device), {"top_k": 4, "repetition_penalty": 0.5}
    draws = [model.generate(TOKENS[:60], 1, 1.0, seed=n, **options).tokens[0] for n in range(150)]
    assert np.abs(np.bincount(draws, minlength=257) / 150 - expected).max() < 0.12


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_with_no_limit_the_text_goes_on_and_the_cache_grows(
    saved, family, compiled_device, monkeypatch
):
    monkeypatch.setattr("legato.generation.runner._MIN_PAGES", 1)
    prompts, model = [TOKENS[:20], TOKENS[60:90]], LanguageModel.load(saved(family), lg.float32)
    results = model.generate(prompts)
    assert [x.tokens for x in results] == [
        peer_tokens(peer(family), x, 257 - len(x)) for x in prompts
    ]
    assert [(x.finish_reason, x.cut_by) for x in results] == [("length", "context")] * 2


def test_a_stream_takes_no_memory_for_the_whole_context(folder, cpu):
    edit(folder / "config.json", max_position_embeddings=2**27)
    model = LanguageModel.load(folder)
    before, pieces = lg.memory_stats()["array_bytes"], model.stream(PROMPT)
    assert next(pieces)
    assert lg.memory_stats()["array_bytes"] - before < 1 << 20


def test_the_tokenizers_end_token_closes_a_chats_turn(folder):
    tokenizer = make_tokenizer()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tokens = peer_tokens(peer("llama"), tokenizer.encode(CHAT[0]["content"]), 8)
    end = next(x for x in tokens[1:] if x not in tokenizer.encode(CHAT[0]["content"]))
    edit(folder / "tokenizer_config.json", eos_token=tokenizer.convert_ids_to_tokens(end))
    chat, text = load(folder, "reference").generate([CHAT, CHAT[0]["content"]], 8)
    assert (chat.tokens, text.tokens) == (tokens[: tokens.index(end)], tokens)


def test_the_checkpoints_stop_strings_end_the_text(folder):
    text = make_tokenizer().decode(peer_tokens(peer("llama"), PROMPT, 30))
    stop = next(letter for letter in text[3:] if letter.isascii() and letter not in text[:3])
    edit(folder / "generation_config.json", stop_strings=stop)
    assert load(folder, "reference").generate(PROMPT, 30).text == text[: text.index(stop)]


@pytest.fixture(params=MAKERS)
def tokenizers(request, folder):
    """Ours, and transformers' with its way to decode."""
    theirs = request.param()
    theirs.save_pretrained(folder)
    decode = functools.partial(theirs.decode, skip_special_tokens=True)
    return Tokenizer.load(Checkpoint(folder)), theirs, decode


def random_tokens(theirs, seed):
    """Whole and broken characters, special tokens, and ids that the tokenizer lacks."""
    choose, tokens = random.Random(seed), []
    for _ in range(12):
        text = choose.choice(["a", " a", "é", "😀", "你\n", " ", " . ", " n ' t", "b", "\ufffd"])
        ids = theirs.encode(text, add_special_tokens=False)
        others = [[choose.randrange(len(theirs))], theirs.all_special_ids, [len(theirs)]]
        tokens += choose.choice([ids, ids, ids, ids[1:], ids[:-1], *others])
    return tokens


@pytest.mark.parametrize("stops", [(), ("\n", "a é"), ("😀a", "t .")], ids=repr)
def test_the_pieces_of_a_stream_are_what_all_its_tokens_decode_to(tokenizers, stops):
    ours, theirs, decode = tokenizers
    for seed in range(120):
        tokens = random_tokens(theirs, seed)
        reply, pieces = Reply(ours, Limit(len(tokens), ""), (), stops, streams=True), []
        for count, token in enumerate(tokens, 1):
            if not reply.result:
                reply.add(token)
            if count % (1, 1, 3, 8)[seed % 4] == 0 or reply.result:
                pieces.append(reply.take())
        ends = (n for n in range(len(tokens)) if any(x in decode(tokens[:n]) for x in stops))
        kept = tokens[: next(ends, None)]
        text = decode(kept)
        text = text[: min((text.index(x) for x in stops if x in text), default=None)]
        assert ("".join(pieces), reply.result.text, reply.result.tokens) == (text, text, kept)


def test_groups_of_tokens_share_the_text_of_all(tokenizers):
    ours, theirs, decode = tokenizers
    for seed in range(30):
        tokens = random_tokens(theirs, seed)
        texts = decode_groups(ours, [tokens[:5], [], tokens[5:9], tokens[9:]])
        assert "".join(texts) == decode(tokens)
        assert texts[0] == decode(tokens[:5]) or not decode(tokens).startswith(decode(tokens[:5]))


@pytest.mark.parametrize(("text", "first"), [("a b é", 0), ("😀", 0), ("😀", -1)])
def test_a_token_costs_the_same_in_a_long_stream_as_in_a_short(
    tokenizers, text, first, monkeypatch
):
    ours, theirs, _ = tokenizers
    decoded, decode = [], Tokenizer.decode_raw
    monkeypatch.setattr(
        Tokenizer, "decode_raw", lambda t, x: decoded.append(len(x)) or decode(t, x)
    )
    tokens, costs = theirs.encode(text, add_special_tokens=False)[first:], []
    for count in (1000, 10000):
        decoded.clear()
        reply = Reply(ours, Limit(count, ""), (), ["never"], streams=True)
        for n in range(count):
            reply.add(tokens[n % len(tokens)])
            reply.take()
        costs.append(sum(decoded) / count)
    assert 0 < costs[1] < 1.1 * costs[0]
