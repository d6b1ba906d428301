"""Writing a transcript in a model's own characters."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Set

import legato as lg

_APOSTROPHES = "'\u2019\u02bc"
# People type these for one too, which shows where they are inside a word.
_LOOKALIKES = "\u2018`\u00b4\u2032"
_CLOSING_QUOTES = {"'": "'", "\u2018": "\u2019"}
# Unicode counts these as punctuation, but they are read out.
_SPOKEN = "#%&@\u00a7\u2030"


def spelt(text: str, alphabet: Set[str]) -> str:
    """In the case that `alphabet` has, and without the punctuation that it lacks."""
    characters = _with_apostrophes(unicodedata.normalize("NFC", text), alphabet)
    return " ".join("".join(_character(x, alphabet) for x in characters).split())


def _with_apostrophes(text: str, alphabet: Set[str]) -> list[str]:
    """Single quotation marks become spaces, or they would be taken for apostrophes.

    A mark at a word's edge that has no partner is an apostrophe, as in "'tis" and "the dogs' bowl".
    """
    characters, opened = list(text), dict[str, int]()
    for found in re.finditer(f"[{_APOSTROPHES}{_LOOKALIKES}]", text):
        x, n = found[0], found.start()
        before, after = text[n - 1 : n], text[n + 1 : n + 2]
        if x != "'" and x in alphabet:
            continue
        if before.isalpha() and after.isalpha():
            characters[n] = x if x in _APOSTROPHES else "'"
        elif x in opened and not (after.isalpha() or before.isspace()):
            characters[opened.pop(x)] = characters[n] = " "
        elif not before.isalpha():
            if x in _CLOSING_QUOTES:
                opened[_CLOSING_QUOTES[x]] = n
            if x in _APOSTROPHES and not after.isalpha():
                characters[n] = " "
    return characters


def _character(x: str, alphabet: Set[str]) -> str:
    # A ligature or a letter of full width is its plain letters.
    plain = unicodedata.normalize("NFKC", x) if x.isalpha() else x
    forms = x, x.lower(), x.upper(), unicodedata.normalize("NFD", x)
    for form in (*forms, plain, plain.casefold(), plain.upper()):
        if alphabet >= set(form):
            return form
    if x in _APOSTROPHES:
        return "'" if "'" in alphabet else ""
    category = unicodedata.category(x)
    if category == "Cf":
        return ""
    if x.isspace() or (category.startswith("P") and x not in _SPOKEN):
        return " "
    raise lg.ArgumentError(f"the model has no token for {x!r}; write it in the model's letters")
