import json
from dataclasses import replace

import pytest

from legato.models import Segment, Transcript
from tests.ffmpeg import ffmpeg, needs_ffmpeg


def transcript(*texts):
    facts = {"tokens": [], "avg_logprob": 0, "no_speech_prob": 0, "temperature": 0, "words": None}
    spans = (0.0, 1.9996), (3723.5, 3723.5)
    segments = [
        Segment(start=a, end=b, text=x, **facts) for (a, b), x in zip(spans, texts, strict=False)
    ]
    return Transcript(text="".join(texts).strip(), language="fr", segments=segments, duration=4000)


def test_each_format():
    result = transcript(" Déjà <vu>", " a --> b\n\nc")
    assert result.format("txt") == "Déjà <vu> a --> b  c\n"
    assert result.format("srt") == (
        "1\n00:00:00,000 --> 00:00:02,000\nDéjà <\u2060vu>\n\n"
        "2\n01:02:03,500 --> 01:02:03,501\na --\u2060> b c\n\n"
    )
    assert result.format("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\nDéjà &lt;vu&gt;\n\n"
        "01:02:03.500 --> 01:02:03.501\na --&gt; b c\n\n"
    )
    assert json.loads(result.format("json"))["segments"][1]["start"] == 3723.5
    assert (transcript().format("srt"), transcript().format("vtt")) == ("", "WEBVTT\n\n")
    with pytest.raises(ValueError, match="unknown format"):
        result.format("doc")


@needs_ffmpeg
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_text_that_looks_like_markup_is_read_back_as_text(kind, tmp_path):
    texts = [
        "a ---> b",
        "00:00:01,000 --> 00:00:02,000",
        "<i>a</i> < b> <font color=red> <br> <00:01.000>",
        "{\\an8}a {y:i}b {}",
        "a & b &amp; &lt;",
        "a\\Nb\\nc\\hd",
        "a\n\n2\r\nb\0c",
        "42",
    ]
    (first,) = transcript("").segments
    segments = [replace(first, start=n, end=n + 1, text=text) for n, text in enumerate(texts)]
    (path := tmp_path / f"a.{kind}").write_text(
        replace(transcript(), segments=segments).format(kind, max_line_width=80)
    )
    # The codec "text" drops whatever was taken for markup.
    cues = ffmpeg("-i", path, "-c:s", "text", "-f", "srt", "-").decode().split("\n\n")[:-1]
    found = [cue.split("\n", 2)[2].replace("\u2060", "") for cue in cues]
    # FFmpeg leaves the escapes of libass on braces.
    found = [x.replace("\\{", "{").replace("\\}", "}") for x in found]
    assert found == [*texts[:-2], "a 2 b c", "42"]
    assert path.read_text().count("-->") == len(texts)


@needs_ffmpeg
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_libass_draws_what_is_between_braces(kind, tmp_path):
    def picture(text):
        (path := tmp_path / f"a.{kind}").write_text(transcript(text, "").format(kind))
        source = f"color=s=320x240:d=0.04,subtitles={path},format=gray"
        return ffmpeg("-f", "lavfi", "-i", source, "-f", "rawvideo", "-")

    if picture("a") == picture("b"):
        pytest.skip("needs a font")
    texts = ["ab", "a{x}b", "a{y}b", "a{\\an8}b", "a{\\an7}b"]
    assert len(set(map(picture, texts))) == len(texts)
