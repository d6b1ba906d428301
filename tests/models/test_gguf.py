"""GGUF files: their tensors and settings, finding them, and refusing those that are damaged."""

import functools
import shutil
import struct
import subprocess

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.models import LanguageModel
from legato.models.gguf import blocks
from tests.models.tiny_gguf import (
    ARCHITECTURES,
    Type,
    metadata_of,
    random_blocks,
    tensors_of,
    vocabulary_of,
    write,
)
from tests.models.tiny_language import make_peer, make_tokenizer, peer_logits, peer_tokens
from tests.support import LANGUAGE, assert_close

TOKENS = np.random.default_rng(0).integers(0, 256, 45).tolist()
_SPARSE = {"use_sliding_window": False, "mlp_only_layers": [], "decoder_sparse_step": 1}
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    "qwen2_moe": _SPARSE,
    "qwen3_moe": _SPARSE,
    "qwen3_5_text": {"linear_value_head_dim": 32},
}


@functools.cache
def peer(family="llama"):
    return make_peer(family, **CHANGES.get(family, {}))


def save(path, family="llama", metadata=(), tensors=(), **options):
    stored = {k: x for k, x in (tensors_of(peer(family)) | dict(tensors)).items() if x is not None}
    return write(path, metadata_of(peer(family)) | dict(metadata), stored, **options)


def load(path, **options):
    return LanguageModel.load(path, **{"dtype": lg.float32, "device": "reference"} | options)


def logits(path, **options):
    return np.asarray(load(path, **options).logits(TOKENS)[0])


def assert_is_the_llama(path):
    assert_close(logits(path), peer_logits(peer(), TOKENS), 1e-4)


@pytest.mark.parametrize("name", blocks.PACKED)
@pytest.mark.sampled(3)
def test_a_quantised_type_is_repacked_exactly(name, device):
    data, size = random_blocks((2, 3, 512), Type[name]), gguf.GGML_QUANT_SIZES[Type[name]][1]
    weight = blocks.repacked(data, name, size, lg.float32)
    restored = lg.jit(lambda x: x.dequantize())(weight)
    np.testing.assert_array_equal(restored, gguf.dequantize(data, Type[name]))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_architecture_gives_the_logits_of_the_model_that_was_converted(family, tmp_path):
    assert_close(logits(save(tmp_path / "a.gguf", family)), peer_logits(peer(family), TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "Q4_0"),
        ("llama", "BF16"),
        ("llama", "F16"),
        ("llama", "MXFP4"),
        ("qwen3_moe", "Q5_1"),
        ("qwen3_5_text", "Q4_1"),
        ("mamba", "Q8_0"),
    ],
)
def test_a_quantised_file_gives_the_logits_of_its_values(family, name, tmp_path):
    kind, tensors = Type[name], tensors_of(peer(family))
    matrices = {k: x for k, x in tensors.items() if x.ndim > 1 and x.shape[-1] % 32 == 0}
    packed = {key: (gguf.quantize(x, kind), kind) for key, x in matrices.items()}
    values = {key: gguf.dequantize(*x) for key, x in packed.items()}
    path = save(tmp_path / "packed.gguf", family, tensors=packed)
    assert_close(logits(path), logits(save(tmp_path / "plain.gguf", family, tensors=values)), 1e-5)
    output = load(path)._model.lm_head.weight
    assert isinstance(output, lg.nn.QuantizedWeight) == (name in blocks.PACKED)


def test_k_types_decode_the_tokens_of_transformers_on_the_same_file(tmp_path, compiled_device):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "rope_parameters": None}
    wide = make_peer("llama", **sizes)
    tensors, kinds = tensors_of(wide), [Type.Q4_K, Type.Q6_K]
    for n, (key, x) in enumerate([*tensors.items()]):
        if x.ndim == 2:
            tensors[key] = random_blocks(x.shape, kinds[n % 2], n), kinds[n % 2]
    write(tmp_path / "a.gguf", metadata_of(wide), tensors)
    model = load(tmp_path / "a.gguf", device=compiled_device)
    expected = peer_tokens(load_peer(tmp_path / "a.gguf"), TOKENS, 4, eos_token_id=None)
    assert model.generate(TOKENS, 4).tokens == expected


def load_peer(path):
    options = {"gguf_file": path.name, "dtype": torch.float32}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(path.parent, **options)
    return loaded.requires_grad_(False)


def test_tensors_may_be_merged_and_experts_apart(tmp_path):
    tensors = tensors_of(peer("mixtral"))
    qkv = [tensors.pop(f"blk.0.attn_{x}.weight") for x in "qkv"]
    gate_up = [tensors.pop(f"blk.0.ffn_{x}_exps.weight") for x in ("gate", "up")]
    tensors["blk.0.attn_qkv.weight"] = np.concatenate(qkv)
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(gate_up, 1)
    for n, matrix in enumerate(tensors.pop("blk.0.ffn_down_exps.weight")):
        tensors[f"blk.0.ffn_down.{n}.weight"] = matrix
    path = write(tmp_path / "a.gguf", metadata_of(peer("mixtral")), tensors)
    assert_close(logits(path), peer_logits(peer("mixtral"), TOKENS), 1e-4)


def test_quantize_takes_only_the_matrices_that_are_floats(tmp_path):
    data = random_blocks((257, 64), Type.Q4_0)
    path = save(tmp_path / "a.gguf", tensors={"output.weight": (data, Type.Q4_0)})
    model = load(path, quantize="int8")._model
    assert model.embed_tokens.weight.bits == 8
    restored = lg.jit(lambda x: x.dequantize())(model.lm_head.weight)
    assert_close(restored, gguf.dequantize(data, Type.Q4_0), 0)


def test_a_folder_stands_for_its_only_model(tmp_path):
    save(tmp_path / "a.gguf")
    (tmp_path / "mmproj-a.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    assert_is_the_llama(tmp_path)
    save(tmp_path / "b.gguf")
    with pytest.raises(lg.FileError, match=r"it has a\.gguf, b\.gguf; name one"):
        load(tmp_path)
    with pytest.raises(lg.MissingFileError, match="no such file"):
        load(tmp_path / "c.gguf")


def test_a_split_model_is_found_from_any_part_and_needs_all(tmp_path):
    save(tmp_path / "a.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert_is_the_llama(tmp_path)
    assert_is_the_llama(parts[1])
    shutil.copy(parts[1], parts[2])
    with pytest.raises(lg.FileError, match="it is not part 3"):
        load(parts[0])
    parts[2].unlink()
    with pytest.raises(lg.MissingFileError, match=f"it has no {parts[2].name}"):
        load(parts[0])


def test_a_file_on_the_hub_is_named_by_its_path_or_its_type(tmp_path, monkeypatch):
    repo, cache, commit = tmp_path / "repo", tmp_path / "cache", "0" * 40
    (repo / "big").mkdir(parents=True)
    save(repo / "big/m-Q6_K.gguf", split_max_tensors=12)
    (repo / "m-Q6_K_L.gguf").touch()

    def download(name, file, revision):
        assert revision == (None if "00001-of" in file else commit)
        root = cache / "models--a--m-GGUF"
        for folder in (root / "snapshots" / commit / "big", root / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(commit)
        return shutil.copy(repo / file, root / "snapshots" / commit / file)

    files = [str(x.relative_to(repo)) for x in repo.rglob("*.gguf")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: files)
    with pytest.raises(lg.FileError, match=r"name one, as in a/m-GGUF/big/m-Q6_K-00001-of-00002"):
        load("a/m-GGUF")
    with pytest.raises(lg.MissingFileError, match="no file's name ends in Q2_K"):
        load("a/m-GGUF:Q2_K")
    assert_is_the_llama("a/m-GGUF:q6_k")
    # It is cached now.
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert_is_the_llama("a/m-GGUF:Q6_K")
    assert_is_the_llama("a/m-GGUF/big/m-Q6_K-00001-of-00002.gguf")


def test_the_commands_take_a_file_with_its_template(tmp_path, command, monkeypatch):
    tokenizer = make_tokenizer()
    path = save(tmp_path / "a.gguf", metadata=vocabulary_of(tokenizer))
    tokens = peer_tokens(peer(), tokenizer.encode("[user]Hi<end>[assistant]"), 5)
    output = command("generate", "Hi", "--model=a.gguf", "--max-tokens=5", "--device=reference")[1]
    assert output == tokenizer.decode(tokens) + "\n"

    pytest.importorskip("fastapi")
    from legato.serving.catalog import Catalog
    from legato.serving.settings import Settings

    monkeypatch.setattr(LanguageModel, "warmup", lambda self: None)
    catalog = Catalog(Settings(models={str(path): str(path)}, device="reference"))
    catalog.load()
    model = catalog.language_model("a.gguf")[1]
    assert model.generate([{"role": "user", "content": "Hi"}], 5).tokens == tokens


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path = save(tmp_path / "a.gguf", metadata=vocabulary_of(make_tokenizer()))
    size, header = path.stat().st_size, gguf.GGUFReader(path).data_offset
    cuts = {*range(200), *range(0, header, 7), *range(header, size, 9973), size - 1}
    with path.open("r+b") as file:
        for cut in sorted(cuts, reverse=True):
            file.truncate(cut)
            with pytest.raises(lg.FileError, match=r"a\.gguf: it is cut short"):
                load(path)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"", 0, "4s", b"GGML", "it is not a GGUF file"),
        (b"GGUF", 0, "<I", 4, "version 4 is not supported"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**63, "asks for 9223372036854775808 tensors"),
        (b"GGUF", 12, "<Q", 2**40, "asks for 1099511627776 keys"),
        (b"GGUF", 20, "<Q", 2**64 - 1, "its header needs"),
        (b"general.architecture", 0, "<I", 77, "values of type 77"),
        (b"general.architecture", 4, "<Q", 2**40, "'general.architecture' needs"),
        (b"ggml.tokens", 4, "<I", 9, "values of type 9"),
        (b"ggml.tokens", 8, "<Q", 2**33, "asks for 8589934592 items"),
        (b"ggml.tokens", 8, "<Q", 2**20, "'tokenizer.ggml.tokens' needs"),
        (b"ggml.token_type", 8, "<Q", 2**61, "over the limit"),
        (b"block_count", 4, "<I", 2**31, "block_count must be a positive integer of at most"),
        (b"block_count", 4, "<I", 1000, r"layers\.1\..* is missing"),
        (b"embedding_length", 4, "<I", 2**20, r"but its metadata implies \[257, 1048576\]"),
        (b"token_embd.weight", 0, "<I", 2**30, "has 1073741824 dimensions"),
        (b"token_embd.weight", 4, "<Q", 2**62, "'token_embd.weight' needs"),
        (b"token_embd.weight", 4, "<Q", 0, r"cannot be \[257, 0\]"),
        (b"token_embd.weight", 20, "<I", 999, "is of type 999"),
        (b"token_embd.weight", 20, "<I", Type.Q4_K, r"cannot be \[257, 64\] in Q4_K"),
        (b"token_embd.weight", 20, "<I", Type.I32, "is I32, which the gguf package cannot"),
        (b"token_embd.weight", 24, "<Q", 2**64 - 32, "'token_embd.weight' needs"),
        (b"token_embd.weight", 24, "<Q", 4, "is not aligned"),
        (b"token_embd.weight", 24, "<Q", 32, "overlaps"),
    ],
)
def test_a_header_that_is_damaged_is_refused(tmp_path, after, skip, code, value, message):
    path = save(tmp_path / "a.gguf", metadata=vocabulary_of(make_tokenizer()))
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    with pytest.raises(lg.FileError, match=message):
        load(path)


def test_a_header_with_a_byte_changed_loads_or_is_refused(tmp_path):
    path = save(tmp_path / "a.gguf", metadata=vocabulary_of(make_tokenizer()))
    data, random = path.read_bytes(), np.random.default_rng(0)
    refused = 0
    for at in random.integers(0, gguf.GGUFReader(path).data_offset, 150):
        path.write_bytes(data[:at] + random.bytes(1) + data[at + 1 :])
        try:
            load(path)
        except lg.FileError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture 'gemma3' is not supported"),
        ({"general.type": "adapter"}, {}, "general.type 'adapter' is not supported"),
        ({"general.alignment": 0}, {}, "alignment must be a power of two"),
        ({"llama.attention.head_count": None}, {}, "llama.attention.head_count is missing"),
        ({"llama.attention.head_count_kv": [2]}, {}, "head_count_kv must be a positive integer"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count is not supported as 8"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, "f4")}, "no place for 'blk.0.attn_q.scale'"),
        ({}, {"blk.1.attn_norm.weight": np.ones(64, "f4")}, "no place for 'blk.1.attn_norm"),
        ({}, {"blk.0.ffn_up.weight": None}, "up_proj.weight is missing"),
        ({}, {"rope_freqs.weight": np.zeros(8, "f4")}, "must be a list of positive numbers"),
    ],
)
def test_a_model_that_would_not_run_as_in_llama_cpp_is_refused(
    tmp_path, metadata, tensors, message
):
    with pytest.raises(lg.FileError, match=message):
        load(save(tmp_path / "a.gguf", "llama", metadata, tensors))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on PATH")
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K_M"])
def test_smollm2_from_llama_quantize_gives_the_logits_of_transformers(
    name, tmp_path, compiled_device
):
    original = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE)
    metadata = metadata_of(original) | vocabulary_of(tokenizer, "smollm")
    source, path = write(tmp_path / "a.gguf", metadata, tensors_of(original)), tmp_path / "b.gguf"
    subprocess.run(["llama-quantize", source, path, name], check=True, capture_output=True)

    chat = [{"role": "user", "content": "Name three rivers."}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model, expected = load(path, device=compiled_device), load_peer(path)
    assert_close(model.logits(ids)[0], peer_logits(expected, ids), 1e-4)
    assert model.generate(chat, 12).tokens == peer_tokens(expected, ids, 12)
