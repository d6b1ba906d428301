"""A GGUF file's tokenizer, against the one that it came from, and against llama.cpp's."""

import ast
import json
import random
import re
import shutil
import subprocess

import pytest
import tokenizers
import transformers

import legato as lg
from legato.models.gguf.checkpoint import open_checkpoint
from legato.models.pretrained.generation_config import generation_settings
from legato.models.pretrained.tokenizer import Tokenizer
from tests.models.tiny_gguf import metadata_of, tensors_of, vocabulary_of, write
from tests.models.tiny_language import make_peer, make_tokenizer

PIECES = [
    *[
        "Hello",
        "world",
        "CamelCase",
        "'s",
        "'LL",
        "1234567",
        "8",
        "٣٤",
        "½",
        "naïve",
        "你好",
        "한국어",
        "🦙",
        "...",
        "?!",
        "f(x):",
        "$5",
        "a/b",
    ],
    *("नमस्ते", "Привет", "<|im_end|>", "<think>", " ", " ", "    ", "\n", "\r\n", "\t", "\xa0"),
]
TEXT = "".join(random.Random(0).choices(PIECES, k=1500))
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-tokenize"), reason="needs llama.cpp on PATH"
)


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    peer = make_peer("llama")
    metadata, tensors = metadata_of(peer), tensors_of(peer)
    return lambda keys: write(tmp_path_factory.mktemp("gguf") / "a.gguf", metadata | keys, tensors)


def load(path):
    return Tokenizer.load(open_checkpoint(path), chat=True)


@pytest.fixture(scope="module")
def merges():
    """Learnt across any boundary, so that it matters where a text is split."""
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    codec.train_from_iterator([TEXT.replace("<think>", "")], trainer)
    model = json.loads(codec.to_str())["model"]
    return model["vocab"], [tuple(x) for x in model["merges"]]


def byte_level(kind, merges):
    tokenizer = getattr(transformers, kind)(*merges)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.mark.parametrize(
    ("pre", "kind"),
    [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")],
)
def test_a_byte_level_vocabulary_gives_the_ids_and_text_of_its_original(pre, kind, merges, save):
    original = byte_level(kind, merges)
    ours, text = load(save(vocabulary_of(original, pre))), TEXT + "e\u0301"
    assert (ids := ours.encode(text)) == original.encode(text)
    assert ours.decode(ids) == original.decode(ids, skip_special_tokens=True)


def sentencepiece():
    """Scores that do not follow the ids."""
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"vocab_size": 200, "limit_alphabet": 40, "max_token_length": 6}
    trainer = tokenizers.trainers.BpeTrainer(**options, show_progress=False)
    codec.train_from_iterator(TEXT.replace(" ", "▁").replace("<", "").split(), trainer)
    ranks = codec.get_vocab()
    pieces = sorted(ranks)
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces],
        "scores": [0.0] * 259 + [-float(ranks[x]) for x in pieces],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
    }
    return {f"tokenizer.ggml.{key}": x for key, x in keys.items()}


def test_sentencepiece_joins_the_pair_of_the_highest_score_and_falls_back_to_bytes(save):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁a", "ba", "<0xC3>", "<0xA9>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 6, 6, 6]}
    keys["scores"] = [0.0] * 6 + [-3.0, -2.0, -1.0, 0.0, 0.0]
    ours = load(save({f"tokenizer.ggml.{key}": x for key, x in keys.items()}))
    expected = ["<s>", "▁", "▁a", "ba", "b", "<0xC3>", "<0xA9>", "</s>", "▁", "b", "<unk>"]
    assert [tokens[n] for n in ours.encode(" ababé</s>bz")] == expected
    assert ours.decode(ours.encode(" ababé")) == " ababé"


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "pre",
    [
        "llama-bpe",
        "smaug-bpe",
        "qwen2",
        "qwen35",
        "tekken",
        "gpt-2",
        "olmo",
        "smollm",
        "falcon",
        "default",
        "deepseek-coder",
        "sentencepiece",
    ],
)
def test_a_vocabulary_gives_the_ids_of_llama_tokenize(pre, merges, save, tmp_path):
    if pre == "sentencepiece":
        path = save(sentencepiece())
    else:
        keys = vocabulary_of(byte_level("GPT2Tokenizer", merges), pre)
        path = save(keys | {"tokenizer.ggml.bos_token_id": keys["tokenizer.ggml.eos_token_id"]})
    # llama.cpp's form of Tekken's pattern knows the case of ASCII letters only, and no marks.
    text = re.sub("नमस्ते|Привет", "", TEXT) if pre == "tekken" else TEXT
    (tmp_path / "text").write_bytes(text.encode())
    command = ["llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert load(path).encode(text) == ast.literal_eval(output)


def test_a_text_stops_at_the_tokens_that_are_named_or_known(merges, save):
    original = byte_level("Qwen2Tokenizer", merges)
    path = save(vocabulary_of(original) | {"tokenizer.ggml.eot_token_id": 7})
    expected = {7, *original.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])}
    assert set(generation_settings(open_checkpoint(path)).token_ids("eos_token_id")) == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "kimi-k2", "tokenizer.ggml.pre 'kimi-k2' is not supported"),
        ("pre", None, "tokenizer.ggml.pre is missing"),
        ("model", "t5", "tokenizer.ggml.model 't5' is not supported"),
        ("tokens", [1], "tokens must be a list of strings"),
        ("token_type", [1], "token_type has 1 items, for 257 tokens"),
        ("eos_token_id", 257, "eos_token_id is 257, and there are 257 tokens"),
        ("merges", ["no such"], "its metadata: Token `no` out of vocabulary"),
    ],
)
def test_a_vocabulary_that_is_unknown_or_damaged_is_refused(save, key, value, message):
    with pytest.raises(lg.FileError, match=message):
        load(save(vocabulary_of(make_tokenizer()) | {f"tokenizer.ggml.{key}": value}))
