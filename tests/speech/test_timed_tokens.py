"""Phrases and words from tokens that have their own frames."""

import pytest

from legato.speech.timed_tokens import TimedTokens


def timed(texts, starts=None):
    starts = starts or list(range(len(texts)))
    return TimedTokens(
        list(range(len(texts))), texts, starts, [x + 1 for x in starts], [0.5] * len(texts)
    )


@pytest.mark.parametrize(
    ("texts", "sentences"),
    [
        ([" Go", ".", " Now", "!"], [" Go.", " Now!"]),
        ([" M", "r", ".", " Li", " left", "."], [" Mr. Li left."]),
        ([" Pi", " is", " ", "3", ".", "1", "4"], [" Pi is 3.14"]),
        ([".", " Go", ".", " ", "."], [" . Go. ."]),
        (["行", "く", "。", "今"], ["行く。", "今"]),
        (["", " ", "."], []),
    ],
)
def test_sentences_keep_every_token_and_their_words_make_up_their_text(texts, sentences):
    found = timed(texts)
    phrases = found.phrases(found.sentence_starts())
    assert [x.text for x in phrases] == sentences
    assert ["".join(word.text for word in x.words) for x in phrases] == sentences
    assert [n for x in phrases for word in x.words for n in word.tokens] == found.tokens[
        : 99 * len(phrases)
    ]


def test_spaces_and_punctuation_time_no_word_and_a_pause_ends_a_phrase():
    found = timed(
        [*" NO  WAY", ",", *" SIR "], [0, 10, 11, 12, 20, 22, 23, 70, 80, 90, 120, 121, 122, 140]
    )
    phrases = found.phrases(found.pauses())
    words = [[(x.text, x.start, x.end) for x in phrase.words] for phrase in phrases]
    assert words == [[(" NO", 10, 12), (" WAY,", 22, 71)], [(" SIR", 120, 123)]]
