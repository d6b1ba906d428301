"""From a window's tokens to phrases and timed words."""

import codecs

import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from legato.models.whisper.alignment import entry_frames
from legato.models.whisper.window import phrases
from legato.speech.repetition import is_loop
from legato.speech.scripts import split_words
from tests.support import normal

STAMP = 1000  # The timestamp for 0 s. Each later one is a frame on.


@pytest.mark.parametrize(
    ("tokens", "spans"),
    [
        ([], []),
        ([5, 6], [(0, 400)]),
        ([1000, 5, 1010], [(0, 10)]),
        ([1000, 5, 1010, 1020, 6, 1030], [(0, 10), (20, 30)]),
        ([1000, 5, 1010, 1010, 6], [(0, 10), (10, 400)]),
        ([1000, 5, 1500], [(0, 400)]),
    ],
)
def test_timestamps_cut_tokens_into_phrases_that_end_with_the_audio(tokens, spans):
    found = phrases(tokens, STAMP, 400)
    assert [(phrase.start, phrase.end) for phrase in found] == spans
    assert [token for phrase in found for token in phrase.tokens] == tokens


@pytest.mark.parametrize(
    ("pieces", "wanted"),
    [
        (
            [b' "', b"Hi", b",", b" -", b" y", b"ou", b"."],
            [(' "Hi,', 0, 3), (" - you.", 3, 7)],
        ),
        (
            [b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode()],
            [("你", 0, 2), ("好。", 2, 4)],
        ),
        ([b" a", b"\xe4"], [(" a\ufffd", 0, 2)]),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(pieces, wanted):
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [decoder.decode(x, final=n == len(pieces)) for n, x in enumerate(pieces, 1)]
    assert list(split_words(texts)) == wanted


@pytest.mark.parametrize("shape", [(1, 5), (4, 1), (7, 3), (9, 40)])
def test_the_path_through_the_frames_is_that_of_transformers(shape):
    gains = normal(*shape)
    rows, frames = _dynamic_time_warping(-gains.astype(float))
    assert entry_frames(gains) == [frames[rows == row].min() for row in range(shape[0])]


def test_a_loop_is_told_from_sentences_that_are_only_alike():
    alike = "".join(
        f" The little girl tried to find some fresh bread on day {n}." for n in range(6)
    )
    assert not is_loop(alike, is_cut=False) and is_loop(alike, is_cut=True)
    assert is_loop(" So" + " a little bit of" * 9, is_cut=False)
    assert not is_loop(" No, no, no, no.", is_cut=True) and not is_loop("", is_cut=False)
