"""The text of each token of a Wav2Vec2CTCTokenizer, which is mostly a letter."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from legato.models.checkpoint import Checkpoint
from legato.models.settings import MAX_VOCAB_SIZE, Settings, is_integer, is_text

_SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def read_pieces(checkpoint: Checkpoint, size: int, blank: int) -> list[str]:
    """The delimiter of words is a space, and special tokens have no text."""
    settings, old = (
        checkpoint.settings(file, required=False)
        for file in ("tokenizer_config.json", "special_tokens_map.json")
    )
    if settings.text("tokenizer_class") != "Wav2Vec2Tokenizer":
        settings.require({"tokenizer_class": "Wav2Vec2CTCTokenizer"})
    settings.require({"target_lang": None, "replace_word_delimiter_char": " "})

    texts: dict[int, str] = {}
    for file in ("added_tokens.json", "vocab.json"):
        vocab = checkpoint.settings(file, required=file == "vocab.json")
        if not all(is_integer(x, 0, MAX_VOCAB_SIZE) for x in vocab.values.values()):
            raise vocab.invalid("it must give an integer id for each token")
        texts |= {number: text for text, number in vocab.values.items()}
    added = settings.section("added_tokens_decoder")
    texts |= {int(n): _token(added, n, "") for n in added.values if n.isdecimal() and len(n) < 10}

    specials = {_token(settings, name, _token(old, name, x)) for name, x in _SPECIALS.items()}
    delimiter = _token(settings, "word_delimiter_token", _token(old, "word_delimiter_token", "|"))
    changed = dict.fromkeys(specials, "") | {delimiter: " "}
    pieces = [changed.get(x, x) for x in (texts.get(n, "") * (n != blank) for n in range(size))]
    if not any(map(str.strip, pieces)):
        raise checkpoint.invalid("vocab.json", "it has no text for any of the model's tokens")
    return [x.lower() for x in pieces] if settings.flag("do_lower_case") else pieces


def longest_match(pieces: Sequence[str]) -> Callable[[str], list[int]]:
    """A tokenizer that takes the longest piece that fits, and skips what none does."""
    ids = {piece: n for n, piece in reversed(list(enumerate(pieces))) if piece}
    pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
    return lambda text: [ids[piece] for piece in pattern.findall(text)]


def _token(settings: Settings, name: str, default: str) -> str:
    if isinstance(settings.values.get(name), dict):
        settings, name = settings.section(name), "content"
    text: str = settings.get(name, default, is_text, "text")
    return text
