"""A transcript as the text of a file."""

from __future__ import annotations

import dataclasses
import html
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from legato.speech.scripts import joined
from legato.speech.subtitles import Layout, cues

if TYPE_CHECKING:
    from legato.speech.transcript import Transcript

# SRT has no escapes, and players read the markup of ASS in either format. A word joiner
# breaks up what would be markup, and neither shows nor lets a line break there.
_JOINER = "\u2060"
_INSIDE_ASS_MARKUP = re.compile(r"(?<=[{\\])")
_INSIDE_SRT_MARKUP = re.compile(r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=#?\w+;)")


def _clock(milliseconds: int, point: str) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{rest:03}"


def _labels(transcript: Transcript) -> dict[int | None, str]:
    """Channels are named only if there are several to tell apart."""
    channels = {segment.channel for segment in transcript.segments} - {None}
    return {channel: f"[ch {channel}] " for channel in channels if len(channels) > 1}


def _cues(transcript: Transcript, layout: Layout, point: str) -> Iterator[tuple[str, str]]:
    """The times and the text of each, in order. A cue must end after it starts."""
    labels = _labels(transcript)
    found = (cues(x, layout, labels.get(x.channel, "")) for x in transcript.segments)
    for cue in sorted(itertools.chain.from_iterable(found), key=lambda cue: cue.start):
        start, end = round(cue.start * 1000), round(cue.end * 1000)
        times = f"{_clock(start, point)} --> {_clock(max(end, start + 1), point)}"
        yield times, "\n".join(cue.lines)


def _srt_text(text: str) -> str:
    # libass hides all that is between braces, joiner or not, unless the first has a backslash.
    before, brace, after = _INSIDE_SRT_MARKUP.sub(_JOINER, text).rpartition("}")
    return before.replace("{", "\\{") + brace + after


def _srt(transcript: Transcript, layout: Layout) -> str:
    numbered = enumerate(_cues(transcript, layout, ","), 1)
    return "".join(f"{n}\n{times}\n{_srt_text(text)}\n\n" for n, (times, text) in numbered)


def _vtt(transcript: Transcript, layout: Layout) -> str:
    blocks = (
        f"{times}\n{_INSIDE_ASS_MARKUP.sub(_JOINER, html.escape(text, False))}\n\n"
        for times, text in _cues(transcript, layout, ".")
    )
    return "WEBVTT\n\n" + "".join(blocks)


def _txt(transcript: Transcript, layout: Layout) -> str:
    text = transcript.text
    if labels := _labels(transcript):
        turns = itertools.groupby(transcript.segments, lambda segment: segment.channel)
        text = " ".join(labels.get(n, "") + joined(x.text for x in turn) for n, turn in turns)
    return " ".join(text.splitlines()) + "\n"


def _json(transcript: Transcript, layout: Layout) -> str:
    return json.dumps(dataclasses.asdict(transcript), ensure_ascii=False) + "\n"


FORMATS: dict[str, Callable[[Transcript, Layout], str]] = {
    "txt": _txt,
    "json": _json,
    "srt": _srt,
    "vtt": _vtt,
}
