"""The Realtime API's transcription sessions, through OpenAI's client."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
import soxr
from openai.types.realtime import RealtimeServerEvent
from websockets.exceptions import InvalidStatus

from legato.serving.realtime import session
from tests.serving.support import RATE, strictly, until
from tests.speech.voices import noise, placed, said

CLIPS = said("en-us")
TWO = placed(noise(12, 0.002), (0.5, CLIPS[0]), (7, CLIPS[4]))
DELTA, COMPLETED = (
    f"conversation.item.input_audio_transcription.{x}" for x in ("delta", "completed")
)


def pcm(samples, rate=24000):
    return (soxr.resample(samples, RATE, rate) * 32767).astype("<i2")


def update(connection, **given):
    connection.session.update(session={"type": "transcription", "audio": {"input": given}})


def send(connection, data, size=4801):
    for start in range(0, len(data), size):
        audio = base64.b64encode(data[start : start + size]).decode()
        connection.input_audio_buffer.append(audio=audio)


def events(connection):
    """All up to now, each of which must be one of `openai`'s. A mistake marks the end."""
    connection.send({"type": "response.create", "event_id": "end"})
    found = []
    while True:
        event = strictly(RealtimeServerEvent, json.loads(connection.recv_bytes()))
        if event.type == "error" and event.error.event_id == "end":
            return found
        found.append(event)


def of_type(kind, found):
    return [x for x in found if x.type == kind]


def live_text(model, samples, rate, size=2400, **options):
    stream, pieces = model.live(rate, **options), np.split(samples, range(size, len(samples), size))
    updates = [update for piece in pieces for update in stream.push(piece)] + stream.close()
    return "".join(x.text for x in updates if x.is_final).strip()


@pytest.fixture
def never_late(monkeypatch):
    """However busy this machine is."""
    monkeypatch.setattr(session, "_LATE_SECONDS", 1e9)


def test_pauses_make_items_whose_text_is_the_python_apis(client, models, never_late):
    with client.realtime.connect(model="gpt-realtime-whisper") as connection:
        update(connection, transcription={"language": "en"})
        send(connection, pcm(TWO).tobytes(), 96000)
        connection.input_audio_buffer.commit()
        found = events(connection)
    assert [x.type for x in found[:2]] == ["session.created", "session.updated"]
    items = [x for x in of_type(COMPLETED, found) if x.transcript]
    wanted = live_text(models["whisper"], pcm(TWO), 24000, 48000, language="en")
    assert " ".join(x.transcript for x in items) == wanted and "winter" in items[0].transcript
    assert len(items) == 2
    for item in items:
        deltas = (x.delta for x in of_type(DELTA, found) if x.item_id == item.item_id)
        assert "".join(deltas) == item.transcript
    starts = of_type("input_audio_buffer.speech_started", found)
    assert [x.audio_start_ms for x in starts] == pytest.approx([200, 6700], abs=300)
    committed = of_type("input_audio_buffer.committed", found)
    assert [x.previous_item_id for x in committed[:2]] == [None, items[0].item_id]


def test_without_turn_detection_each_commit_is_an_item_and_a_clear_is_none(
    client, models, never_late
):
    file = io.BytesIO()
    soundfile.write(file, pcm(CLIPS[2].samples, 8000), 8000, "ULAW", format="RAW")
    layout = {"samplerate": 8000, "channels": 1, "subtype": "ULAW", "format": "RAW"}
    telephone, _ = soundfile.read(io.BytesIO(file.getvalue()), dtype="int16", **layout)
    with client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        update(connection, turn_detection=None, transcription={"model": "parakeet"})
        send(connection, pcm(CLIPS[0].samples).tobytes())
        connection.input_audio_buffer.commit()
        send(connection, pcm(CLIPS[1].samples).tobytes())
        connection.input_audio_buffer.clear()
        update(connection, format={"type": "audio/pcmu"})
        send(connection, file.getvalue(), 160)
        connection.input_audio_buffer.commit()
        found = events(connection)
    assert [x.transcript for x in of_type(COMPLETED, found)] == [
        live_text(models["parakeet"], pcm(CLIPS[0].samples), 24000),
        live_text(models["parakeet"], telephone, 8000),
    ]
    assert not of_type("error", found) and of_type("input_audio_buffer.cleared", found)


def test_a_late_session_catches_up_and_gives_details_without_a_commit(client, monkeypatch):
    monkeypatch.setattr(session, "_LATE_SECONDS", -1e9)
    with client.realtime.connect(model="whisper") as connection:
        connection.session.update(session={"include": ["item.input_audio_transcription.details"]})
        found = []
        for seconds, is_last in (
            (slice(0, 2 * RATE), lambda x: getattr(x, "partial", None)),
            (slice(2 * RATE, 8 * RATE), lambda x: x.type == COMPLETED),
        ):
            send(connection, pcm(TWO[seconds]).tobytes())
            while not (found and is_last(found[-1])):
                found.append(connection.recv())
    deltas = [x.to_dict() for x in of_type(DELTA, found)]
    words = [word for x in deltas for word in x.get("words", ())]
    assert "".join(x["word"] for x in words).strip() == found[-1].transcript
    assert 0.4 < words[0]["start"] < words[-1]["end"] < 5


@pytest.mark.parametrize(
    ("param", "event"),
    [
        ("type", {"type": "conversation.item.create"}),
        ("audio", {"type": "input_audio_buffer.append", "audio": "?é"}),
        ("audio", {"type": "input_audio_buffer.append"}),
        (None, {"type": "input_audio_buffer.commit"}),
        ("audio", {"type": "input_audio_buffer.commit", "audio": ""}),
        ("session.type", {"session": {"type": "realtime"}}),
        ("session.audio.input.turn_detection.type", {"turn_detection": {"type": "semantic_vad"}}),
        ("session.audio.input.noise_reduction", {"noise_reduction": {"type": "far_field"}}),
        ("session.audio.input.transcription.language", {"transcription": {"language": "xx"}}),
        ("model", {"transcription": {"model": "some/other"}}),
    ],
)
def test_a_bad_event_gets_an_error_that_names_its_field_and_the_session_goes_on(
    client, param, event
):
    if "type" not in event:
        given = event.get("session", {"audio": {"input": event}})
        event = {"type": "session.update", "session": given}
    with client.realtime.connect(model="whisper") as connection:
        connection.send({**event, "event_id": "mine"})
        _, refused = events(connection)
    assert (refused.error.param, refused.error.event_id) == (param, "mine")


def test_an_unknown_model_is_refused_at_the_handshake(client):
    with pytest.raises(InvalidStatus, match="404"), client.realtime.connect(model="some/other"):
        pass


def test_a_client_that_leaves_ends_its_stream(client, served, models):
    with client.realtime.connect(model="parakeet") as connection:
        send(connection, np.resize(pcm(TWO), 24000 * 240).tobytes(), 1 << 20)
        next(x for x in connection if x.type == DELTA)
        assert served.metric("legato_live_sessions") == 1
        before = served.metric('legato_audio_seconds_total{model="parakeet"}')
    until(lambda: not (models["parakeet"]._batcher._thread or served.service.running["websocket"]))
    assert served.metric('legato_audio_seconds_total{model="parakeet"}') < before + 120
