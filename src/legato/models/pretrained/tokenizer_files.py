"""From a checkpoint's tokenizer files to the one description that the package tokenizers loads.

A `tokenizer_class` of a family takes only the vocabulary, the merges and the post-processor from
tokenizer.json, and brings its own way to split and join text. Any other takes the whole file.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from legato.models.checkpoint import Checkpoint
from legato.models.pretrained.added_tokens import AddedTokens, Json, read_added_tokens
from legato.models.settings import MAX_VOCAB_SIZE, Settings, is_integer

#: From the settings to the parts of a tokenizer.json, and the options of its BPE model.
Pipeline: TypeAlias = Callable[[Settings], Json]

_FILE = "tokenizer.json"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}


def _gpt2(settings: Settings) -> Json:
    spaced = {"add_prefix_space": settings.flag("add_prefix_space")}
    return {"pre_tokenizer": _BYTE_LEVEL | spaced | {"use_regex": True}, "decoder": _BYTE_LEVEL}


def _qwen(letters: str) -> Pipeline:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}|"
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}

    def pipeline(settings: Settings) -> Json:
        parts = _gpt2(settings)
        steps = [split | {"invert": False}, parts["pre_tokenizer"] | {"use_regex": False}]
        splitter = {"type": "Sequence", "pretokenizers": steps}
        return parts | {"normalizer": {"type": "NFC"}, "pre_tokenizer": splitter}

    return pipeline


def _llama(settings: Settings) -> Json:
    spaced = settings.flag("add_prefix_space", True)
    scheme = "never" if not spaced else "always" if settings.flag("legacy") else "first"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced,
    ]
    return {
        "model": {"fuse_unk": True, "byte_fallback": True},
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": steps},
    }


def _code_llama(settings: Settings) -> Json:
    parts = _llama(Settings({**settings.values, "legacy": False}, settings.invalid))
    return parts | {"decoder": _llama(Settings({}, settings.invalid))["decoder"]}


def _gpt_neox(settings: Settings) -> Json:
    return _gpt2(settings) | {"normalizer": {"type": "NFC"}, "post_processor": None}


class _Class(NamedTuple):
    #: None for a class that takes tokenizer.json as it is.
    pipeline: Pipeline | None
    #: The special tokens that it has unless the files say otherwise.
    specials: Mapping[str, str]


def _end_of_text(*names: str) -> dict[str, str]:
    return {f"{name}_token": "<|endoftext|>" for name in names}


_GENERIC = "TokenizersBackend"
_LLAMA_SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_SPECIALS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_CLASSES = {
    _GENERIC: _Class(None, {}),
    "PreTrainedTokenizer": _Class(None, {}),
    "BloomTokenizer": _Class(None, {}),
    "ParakeetTokenizer": _Class(None, {}),
    "GPT2Tokenizer": _Class(_gpt2, _end_of_text("bos", "eos", "unk")),
    "GPTNeoXTokenizer": _Class(
        _gpt_neox, _end_of_text("bos", "eos", "unk") | {"pad_token": "<|padding|>"}
    ),
    "WhisperTokenizer": _Class(_gpt2, _end_of_text("bos", "eos", "unk")),
    "Qwen2Tokenizer": _Class(_qwen(r"\p{L}"), _end_of_text("eos", "unk", "pad")),
    "Qwen3_5Tokenizer": _Class(_qwen(r"\p{L}\p{M}"), _end_of_text("eos", "unk", "pad")),
    "LlamaTokenizer": _Class(_llama, _LLAMA_SPECIALS),
    "CodeLlamaTokenizer": _Class(_code_llama, _LLAMA_SPECIALS | _INFILLING_SPECIALS),
}
_QWEN3_5_MOE = ("qwen3_5_moe", "qwen3_5_moe_text")
_CLASS_OF_MODEL = {
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", *_QWEN3_5_MOE), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), "GPTNeoXTokenizer"),
    "whisper": "WhisperTokenizer",
}
# Published models of these types name wrong classes, so transformers takes no notice of the name.
_ALWAYS_THEIR_OWN = ("qwen2", "qwen3_5", *_QWEN3_5_MOE, "mistral", "ministral", "mixtral")
_UNSUPPORTED = dict.fromkeys(
    ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "sanitize_control_tokens")
)


@dataclass(frozen=True)
class TokenizerFiles:
    #: The file that has the vocabulary.
    source: str
    #: In the form of a tokenizer.json.
    description: Json
    #: Each token's id, the added ones' too.
    vocab: Mapping[str, int]
    #: The text of each special token, by a name such as eos_token.
    specials: Mapping[str, str]


def read_tokenizer(checkpoint: Checkpoint, settings: Settings) -> TokenizerFiles | None:
    """`settings` are those of tokenizer_config.json. None if no file has a vocabulary."""
    source = next(filter(checkpoint.find, (_FILE, "vocab.json")), None)
    if source is None:
        return None
    settings.require(_UNSUPPORTED)
    stored = checkpoint.settings(source)
    name = _class_name(checkpoint.config, settings, stored)
    pipeline, specials = _CLASSES[name]
    if source != _FILE:
        if pipeline in (None, _llama, _code_llama):
            return None
        model = {"vocab": stored.values, "merges": _merges(checkpoint)}
        stored = Settings({"model": model}, stored.invalid)

    vocab = _vocab(stored)
    added = read_added_tokens(checkpoint, settings, stored, specials)
    # A file keeps these two from the last call before it was saved.
    description: Json = {**stored.values, "truncation": None, "padding": None}
    if pipeline:
        parts: Json = {"version": "1.0", "normalizer": None} | pipeline(settings)
        bpe = {"type": "BPE", "vocab": vocab, "merges": description["model"].get("merges", [])}
        description |= parts | {"model": bpe | parts.get("model", {})}
    description["added_tokens"] = added.numbered(
        vocab, keep_stored=pipeline is None, reset_specials=name == "Qwen2Tokenizer"
    )
    vocab = vocab | {token["content"]: token["id"] for token in description["added_tokens"]}
    if source != _FILE:
        description["post_processor"] = _post_processor(settings, added, vocab)
    return TokenizerFiles(source, description, vocab, added.specials)


def _class_name(config: Settings, settings: Settings, stored: Settings) -> str:
    model_type = config.text("model_type") or ""
    naming = settings if "tokenizer_class" in settings else config
    named = naming.text("tokenizer_class")
    if not named or (model_type in _ALWAYS_THEIR_OWN and "auto_map" not in settings):
        return _CLASS_OF_MODEL.get(model_type, _GENERIC)
    name = named.removesuffix("Fast")
    if name not in _CLASSES:
        naming.choice("tokenizer_class", None, _CLASSES)
    steps = [stored.values.get(x) for x in ("pre_tokenizer", "post_processor", "decoder")]
    # Models with Llama 3's vocabulary are published under the class of Llama 2's.
    return _GENERIC if name == "LlamaTokenizer" and "'ByteLevel'" in repr(steps) else name


def _vocab(stored: Settings) -> dict[str, int]:
    vocab: Any = stored.section("model").values.get("vocab")
    if isinstance(vocab, list) and all(x and isinstance(x, list) for x in vocab):
        return {str(entry[0]): n for n, entry in enumerate(vocab)}  # Unigram's, with scores.
    if not isinstance(vocab, dict):
        raise stored.invalid("its model has no vocab")
    for token, n in vocab.items():
        if not is_integer(n, 0, MAX_VOCAB_SIZE):
            wanted = f"an integer from 0 to {MAX_VOCAB_SIZE}"
            raise stored.invalid(f"the id of {token!r:.40} must be {wanted}, not {reprlib.repr(n)}")
    return vocab


def _merges(checkpoint: Checkpoint) -> list[list[str]]:
    merges = []
    # No token of a byte-level vocabulary has white space in it.
    for number, line in enumerate(checkpoint.text("merges.txt").split("\n"), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise checkpoint.invalid("merges.txt", f"line {number} is not a pair of tokens")
            merges.append(pair)
    return merges


def _post_processor(settings: Settings, added: AddedTokens, vocab: Mapping[str, int]) -> Json:
    """What add_bos_token and add_eos_token ask for. They count only without a tokenizer.json."""
    bos, eos = (
        [added.specials[name]] if settings.flag(f"add_{name}") and name in added.specials else []
        for name in ("bos_token", "eos_token")
    )
    return post_processor(bos, eos, vocab)


def post_processor(bos: list[str], eos: list[str], vocab: Mapping[str, int]) -> Json:
    """One that puts these tokens before and after a text."""
    before, after = ([{"SpecialToken": {"id": x, "type_id": 0}} for x in y] for y in (bos, eos))
    first, second = ({"Sequence": {"id": x, "type_id": 0}} for x in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, first, *after],
        "pair": [first, second],
        "special_tokens": {x: {"id": x, "ids": [vocab[x]], "tokens": [x]} for x in bos + eos},
    }
