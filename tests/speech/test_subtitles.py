"""How segments are laid out as cues."""

import itertools
import json
import math
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from legato.models import Segment, Transcript, Word
from legato.speech.subtitles import Layout, cues

USUAL = Layout(42, 2, 7)


def segment(text, seconds, words=None, **facts):
    scores = {"tokens": [], "avg_logprob": 0, "no_speech_prob": 0, "temperature": 0}
    return Segment(start=0, end=seconds, text=text, words=words, **scores, **facts)


def timed(*spans):
    words = [Word(start=start, end=end, text=text) for text, start, end in spans]
    return segment("".join(word.text for word in words), words[-1].end, words)


def lines(*arguments):
    return [cue.lines for cue in cues(*arguments)]


def test_lines_and_cues_break_at_clauses():
    text = (
        " When Dr. Lee had read the whole letter twice, she put it back in the drawer and went out."
        " Nobody saw her go, though the street was full of people."
    )
    assert lines(segment(text, 9), USUAL) == [
        ["When Dr. Lee had read", "the whole letter twice,"],
        ["she put it back in the", "drawer and went out."],
        ["Nobody saw her go,", "though the street was full of people."],
    ]


def test_cues_take_their_times_from_their_words_and_break_at_a_pause():
    found = cues(timed((" one", 0, 1), (" two", 1, 2), (" three", 6, 7), (" four", 7, 8)), USUAL)
    assert [(x.start, x.end, x.lines) for x in found] == [
        (0, 2, ["one two"]),
        (6, 8, ["three four"]),
    ]


def test_an_edited_text_is_shown_and_not_its_old_words():
    edited = replace(timed((" one", 0, 1), (" too", 1, 2)), text=" one two")
    assert lines(edited, USUAL) == [["one two"]]


def test_a_segment_that_was_moved_takes_its_cues_along():
    moved = replace(timed((" one", 0, 1), (" two", 1, 2)), start=0.5, end=2.5)
    assert [(cue.start, cue.end) for cue in cues(moved, USUAL)] == [(0.5, 2.5)]


def test_words_that_were_not_asked_for_time_the_cues_and_are_in_no_file():
    whole = timed((" one", 0, 1), (" two", 7, 8))
    (plain := replace(whole, words=None))._keep_aligned(whole.words.copy)
    assert cues(pickle.loads(pickle.dumps(plain)), USUAL) == cues(whole, USUAL)
    result = Transcript(text="one two", language="en", segments=[plain], duration=8)
    assert "_aligned" not in result.format("json")
    assert json.loads(result.format("json"))["segments"][0]["words"] is None


def test_a_script_without_spaces_breaks_after_its_punctuation_and_counts_double():
    text = "今日はとても良い天気なので、みんなで公園へ散歩に行きました。"
    text += "そして、午後には図書館で「日本の歴史」という本を読みました。"
    found = lines(segment(text, 10), USUAL)
    assert found[0] == ["今日はとても良い天気なので、", "みんなで公園へ散歩に行きました。"]
    shown = list(itertools.chain(*found))
    assert "".join(shown) == text and max(map(len, shown)) <= 21
    assert not any(line[0] in "、。」" or line[-1] == "「" for line in shown)


def test_thai_is_never_broken_between_a_letter_and_its_vowel_or_tone():
    text = "วันนี้อากาศดีมากเราจะไปเที่ยวที่ทะเลกับเพื่อนและครอบครัวของเรา" * 3
    shown = list(itertools.chain(*lines(segment(text, 6), Layout(12, 2, 7))))
    assert "".join(shown) == text
    assert all(x[0].isalpha() and x[0] not in "ะาำ" and x[-1] not in "เแโใไ" for x in shown)


@given(
    st.lists(
        st.tuples(st.text("ab ,.\n語ก้", max_size=60), st.floats(0, 9)), min_size=1, max_size=12
    ),
    st.integers(12, 50),
    st.integers(1, 3),
    st.floats(0.5, 8),
    st.sampled_from(["", "[ch 12] "]),
)
def test_any_text_keeps_within_the_limits_and_loses_nothing(spans, width, count, seconds, label):
    edges = itertools.pairwise(itertools.accumulate((x[1] for x in spans), initial=0))
    whole = timed(*((text, *edge) for (text, _), edge in zip(spans, edges, strict=True)))
    found = cues(whole, Layout(width, count, seconds), label)
    for cue in found:
        assert len(cue.lines) <= count and all(0 < len(line) <= width for line in cue.lines)
        assert 0 <= cue.end - cue.start <= seconds + 1e-9
    assert all(a.end <= b.start + 1e-9 for a, b in itertools.pairwise(found))
    shown = "".join("".join(cue.lines).removeprefix(label) for cue in found)
    assert "".join(shown.split()) == "".join(whole.text.split())


def test_wide_limits_give_a_cue_for_each_segment():
    assert lines(segment(" word" * 50, 30), Layout(1000, 1, math.inf)) == [
        [" ".join(["word"] * 50)]
    ]


@pytest.mark.parametrize(
    "limits",
    [{"max_line_width": 3}, {"max_lines": 0}, {"max_lines": 1.5}, {"max_seconds": math.nan}],
)
def test_a_bad_limit_is_named(limits):
    with pytest.raises(ValueError, match=f"{next(iter(limits))} must be"):
        Transcript(text="", language=None, segments=[], duration=0).format("srt", **limits)
