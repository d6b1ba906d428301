"""Writing a transcript in a model's own characters."""

from __future__ import annotations

import unicodedata
from collections.abc import Set

import legato as lg

_APOSTROPHES = "'\u2019\u02bc"
# Unicode counts these as punctuation, but they are read out.
_SPOKEN = "#%&@\u00a7\u2030"


def spelt(text: str, alphabet: Set[str]) -> str:
    """In the case that `alphabet` has, and without the punctuation that it lacks."""
    composed = unicodedata.normalize("NFC", text)
    return " ".join("".join(_character(x, alphabet) for x in composed).split())


def _character(x: str, alphabet: Set[str]) -> str:
    for form in (x, x.lower(), x.upper(), unicodedata.normalize("NFD", x)):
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
