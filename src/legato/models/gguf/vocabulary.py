"""A GGUF file's vocabulary as the `tokenizer.json` and `tokenizer_config.json` it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from legato.models.pretrained.added_tokens import Json
from legato.models.pretrained.tokenizer_files import post_processor
from legato.models.settings import Settings, is_integer, is_text, list_of

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPECIALS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# The metadata may name only one of a model's stop tokens, so llama.cpp also knows these by sight.
_ENDS = (
    "</s>",
    "<end_of_turn>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
)
# Finding a piece's merges takes time with the square of its length.
_MAX_PIECE_LENGTH = 1024


class _Splitting(NamedTuple):
    """What a byte-level tokenizer does that the file gives only a name for."""

    #: Each splits the pieces that the one before leaves.
    patterns: tuple[str, ...]
    has_nfc: bool = False
    #: A piece that is a token is taken whole.
    ignores_merges: bool = False
    adds_bos: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _gpt4(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[{letters}]+"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": _Splitting(_gpt4("{1,3}"), ignores_merges=True, adds_bos=True),
        "smaug-bpe dbrx": _Splitting(_gpt4("{1,3}")),
        "qwen2 deepseek-r1-qwen": _Splitting(_gpt4(""), has_nfc=True),
        "qwen35": _Splitting(_gpt4("", r"\p{L}\p{M}"), has_nfc=True),
        "tekken": _Splitting((_TEKKEN,), ignores_merges=True, adds_bos=True),
        "gpt-2": _Splitting((_GPT2,)),
        "olmo mpt": _Splitting((_GPT2,), has_nfc=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "falcon": _Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "deepseek-coder": _Splitting(
            (
                r"[\r\n]",
                r"\s?\p{L}+",
                r"\s?\p{P}+",
                "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
                r"\p{N}",
            )
        ),
    }.items()
    for name in names.split()
}


def tokenizer_files(keys: Settings, templates: Json) -> dict[str, Json]:
    """By name. `keys` are those under `tokenizer.ggml.`"""
    kind = keys.choice("model", "none", ("gpt2", "llama", "none", "no_vocab"))
    if kind in ("none", "no_vocab"):
        ends = [n for name in ("eos", "eot", "eom") for n in keys.token_ids(f"{name}_token_id")]
        return {"generation_config.json": {"eos_token_id": ends}}
    tokens = keys.get("tokens", [], list_of(is_text), "a list of strings")
    if not tokens:
        raise keys.invalid("tokens is missing")
    types = _for_each(keys, "token_type", tokens, _NORMAL)
    # Unused ones fill the embedding's spare rows, and the original tokenizer has none of them.
    vocab = {x: n for n, x in enumerate(tokens) if x and types[n] != _UNUSED}

    def named(name: str, default: int | None = None) -> int | None:
        n: int | None = keys.get(f"{name}_token_id", default, lambda x: type(x) is int, "an id")
        if n in (None, -1, 2**32 - 1):
            return None
        if not is_integer(n, 0, len(tokens) - 1):
            raise keys.invalid(f"{name}_token_id is {n}, and there are {len(tokens)} tokens")
        return n

    defaults = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {name: named(name, defaults.get(name)) for name in (*_SPECIALS, "eot", "eom")}
    texts = {name: tokens[n] for name, n in ids.items() if n is not None and tokens[n] in vocab}
    if kind == "llama":
        description, adds_bos = _sentencepiece(keys, tokens, vocab, texts.get("unknown")), True
    else:
        splitting = _SPLITTINGS[keys.choice("pre", None, _SPLITTINGS)]
        description, adds_bos = _byte_level(keys, vocab, splitting), splitting.adds_bos
    bos, eos = (
        [texts[name]] if keys.flag(f"add_{name}_token", usual) and name in texts else []
        for name, usual in (("bos", adds_bos), ("eos", False))
    )
    description["post_processor"] = post_processor(bos, eos, vocab)
    description["added_tokens"] = [
        {"id": n, "content": x, "special": types[n] != _USER_DEFINED, "normalized": False}
        for x, n in vocab.items()
        if types[n] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    settings: Json = {"tokenizer_class": "TokenizersBackend", "chat_template": templates}
    # Naming an ordinary token would stop it from merging with its neighbours, and from being shown.
    for name, ours in _SPECIALS.items():
        if name in texts and (name in ("bos", "eos") or types[vocab[texts[name]]] != _NORMAL):
            settings[f"{ours}_token"] = texts[name]
    ends = [n for name in ("eos", "eot", "eom") if (n := ids[name]) is not None]
    ends += [vocab[x] for x in _ENDS if x in vocab and types[vocab[x]] == _CONTROL]
    return {
        "tokenizer.json": {"version": "1.0", **description},
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": ends},
    }


def _for_each(keys: Settings, name: str, tokens: list[str], default: float) -> list[Any]:
    are_numbers = list_of(lambda x: type(x) in (int, float))
    values: list[Any] = keys.get(name, [default] * len(tokens), are_numbers, "a list of numbers")
    if len(values) != len(tokens):
        raise keys.invalid(f"{name} has {len(values)} items, for {len(tokens)} tokens")
    return values


def _byte_level(keys: Settings, vocab: Mapping[str, int], splitting: _Splitting) -> Json:
    merges = keys.get("merges", [], list_of(is_text), "a list of strings")
    spaced = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False}
        for x in splitting.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", splitting.has_nfc) else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, {"type": "ByteLevel", **spaced}],
        },
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "ignore_merges": splitting.ignores_merges,
        },
        "decoder": {"type": "ByteLevel", **spaced},
    }


def _sentencepiece(
    keys: Settings, tokens: list[str], vocab: Mapping[str, int], unknown: str | None
) -> Json:
    """It joins the pair that makes the piece of the highest score, which is BPE in that order."""
    keys.require({"remove_extra_whitespaces": None})
    if max(map(len, tokens)) > _MAX_PIECE_LENGTH:
        raise keys.invalid(f"tokens has one of over {_MAX_PIECE_LENGTH} characters")
    scores = _for_each(keys, "scores", tokens, 0)
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(vocab, key=lambda x: -scores[vocab[x]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    scheme = "always" if keys.flag("add_space_prefix", True) else "never"
    if scheme != "never":
        scheme = keys.choice("metaspace.prepend_scheme", scheme, ("always", "first", "never"))
    # Unlike Metaspace, SentencePiece puts a space before a text that starts with one too.
    prepend = [{"type": "Prepend", "prepend": "▁"}] * (scheme == "always")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (scheme != "never"),
    ]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prepend, spaces]},
        "pre_tokenizer": metaspace if scheme == "first" else None,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, **options},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
