"""What differs between writing systems: where words and sentences end, and how long they last."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from legato.speech.frames import frames_in

# Thai, Lao, Tibetan, Myanmar and Khmer, and then the punctuation, kana and characters of CJK.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff01-\uff9f\U00020000-\U0003ffff]"
)
# Kana, Chinese characters, Hangul and Ethiopic.
_SYLLABLE = re.compile("[\u1200-\u137f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]")
_NOT_LETTERS = re.compile(r"[\W_]+")
_DIGIT = re.compile(r"\d")
_CLOSERS = "\"')]}\u00bb\u2019\u201d\u300d\u300f\uff09 "
_SENTENCE_ENDS = tuple(".?!\u2026\u3002\uff01\uff1f\u061f\u06d4\u0964\u104b\u17d4")
_CLAUSE_ENDS = tuple(",;:\u2013\u2014\u3001\uff0c\uff1a\uff1b\u060c\u061b\u104a")
# Titles, initials and ordinals.
_SHORTENED = re.compile(r"(?:(?:\w\.)*\w|\d\d|Mr|Mrs|Ms|Dr|Prof|St|Sr|Sra|Mme|Nr|vs)\.")


def is_unspaced(character: str) -> bool:
    """Whether it is of a script that sets no spaces between words."""
    return bool(_UNSPACED.match(character))


def is_shortened(word: str) -> bool:
    return bool(_SHORTENED.fullmatch(word.strip())) and not is_unspaced(word.strip()[0])


def ends_sentence(word: str, following: str) -> bool:
    is_closed = word.rstrip(_CLOSERS).endswith(_SENTENCE_ENDS) and not is_shortened(word)
    return is_closed and not following.lstrip()[:1].islower()


def ends_clause(word: str, following: str) -> bool:
    # In Thai a space does.
    is_gap = following[:1] == " " and is_unspaced(word[-1:]) and is_unspaced(following[1:2])
    return is_gap or word.rstrip(_CLOSERS).endswith(_CLAUSE_ENDS + _SENTENCE_ENDS)


@functools.lru_cache(4096)
def letters(text: str) -> str:
    """Without case, spaces or punctuation."""
    return _NOT_LETTERS.sub("", text.casefold())


@functools.lru_cache(4096)
def spoken_length(text: str) -> int:
    """About how many Latin letters take as long to say. Speech has 8 to 18 a second."""
    return len(letters(text)) + 2 * len(_SYLLABLE.findall(text)) + 4 * len(_DIGIT.findall(text))


def longest_word(text: str) -> int:
    """The most frames that it may take to say."""
    return frames_in(0.5 + 0.11 * spoken_length(text))


def opens_word(before: str, text: str) -> bool:
    """Whether a token's `text` starts a word, after the text `before`."""
    first = text[:1]
    return first.isspace() or (first.isalnum() and any(map(is_unspaced, before[-1:] + first)))


def split_words(texts: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each word with the space before it and its punctuation, and the range of its tokens.

    `texts` has each token's. That of a token which ends no character is empty. In a script
    without spaces, each token that ends one is a word.
    """
    start, first, word = 0, 0, ""
    for after, text in enumerate(texts, 1):
        if not text:
            continue
        if opens_word(word, text) and any(map(str.isalnum, word)):
            yield word, start, first
            start, word = first, ""
        first, word = after, word + text
    if word:
        yield word, start, len(texts)


def joined(texts: Iterable[str]) -> str:
    """The texts of segments, with a space wherever two words would run together."""
    parts: list[str] = []
    for text in filter(None, texts):
        ends = (parts[-1][-1] if parts else " ", text[0])
        is_apart = any(map(str.isspace, ends)) or any(map(is_unspaced, ends))
        parts.append(text if is_apart else " " + text)
    return "".join(parts).strip()
