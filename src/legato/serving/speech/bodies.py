"""A transcript in each of OpenAI's response formats."""

import math
import zlib
from collections.abc import Collection
from typing import Any

from starlette.responses import Response

from legato.models import Segment, Transcript
from legato.serving.responses import json_response

_FILES = {"text": ("txt", "text/plain"), "srt": ("srt", "text/plain"), "vtt": ("vtt", "text/vtt")}


def response(
    transcript: Transcript, form: str, granularities: Collection[str], extras: dict[str, Any]
) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"}
    if "warnings" in extras:
        headers["Legato-Warning"] = ascii("; ".join(extras["warnings"]))[1:-1][:1000]
    if form in _FILES:
        kind, media_type = _FILES[form]
        return Response(transcript.format(kind), headers=headers, media_type=media_type)
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    body = {"text": transcript.text, "usage": usage, **extras}
    if form == "verbose_json":
        body |= {"language": transcript.language or "unknown", "duration": transcript.duration}
        if "segment" in granularities:
            body["segments"] = [_segment(n, x) for n, x in enumerate(transcript.segments)]
        if "word" in granularities:
            body["words"] = [
                {"word": x.text.strip(), "start": x.start, "end": x.end}
                | {"probability": x.probability, "channel": segment.channel}
                for segment in transcript.segments
                for x in segment.words or ()
            ]
    return json_response(body, headers=headers)


def extras(transcript: Transcript, warnings: list[str], subtitles: bool) -> dict[str, Any]:
    """The fields that OpenAI lacks."""
    files = {kind: transcript.format(kind) for kind in ("srt", "vtt") if subtitles}
    return {**files, **({"warnings": warnings} if warnings else {})}


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    text = segment.text.encode()
    return {
        "id": number,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": segment.no_speech_prob,
        "channel": segment.channel,
    }
