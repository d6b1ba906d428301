"""A session's settings, and the event that changes them."""

import io
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import soundfile
from pydantic import Field

from legato.serving.errors import refusal
from legato.serving.fields import Fields, only
from legato.serving.speech.options import Hints

#: What `include` takes, for deltas to have the partial text and the times of their words too.
DETAILS = "item.input_audio_transcription.details"
_G711, _G711_RATE = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}, 8000
_Milliseconds = Annotated[int, Field(ge=0, le=3_600_000)]


class Format(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    #: OpenAI takes only the default.
    rate: Annotated[int, Field(ge=8000, le=192_000)] = 24_000

    @property
    def sample_rate(self) -> int:
        return _G711_RATE if self.type in _G711 else self.rate

    @property
    def sample_bytes(self) -> int:
        return 1 if self.type in _G711 else 2

    def samples(self, data: bytes | bytearray) -> Any:
        if self.type not in _G711:
            return np.frombuffer(data, "<i2")
        layout = {"samplerate": _G711_RATE, "channels": 1, "subtype": _G711[self.type]}
        return soundfile.read(io.BytesIO(data), dtype="int16", format="RAW", **layout)[0]


class Transcription(Hints):
    model: str | None = None
    delay: Annotated[str | None, only("medium")] = None


class TurnDetection(Fields):
    type: Literal["server_vad"] = "server_vad"
    silence_duration_ms: _Milliseconds = 500
    #: The model always hears what came before, so this only moves `audio_start_ms`.
    prefix_padding_ms: _Milliseconds = 300
    threshold: Annotated[float | None, only(0.5)] = 0.5
    idle_timeout_ms: Annotated[int | None, only()] = None
    #: As at OpenAI, they mean nothing to a transcription session.
    create_response: bool | None = None
    interrupt_response: bool | None = None


class _Input(Fields):
    format: Format | None = None
    noise_reduction: Annotated[Any, only()] = None
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None


class _Audio(Fields):
    input: _Input | None = None


class _Session(Fields):
    type: Literal["transcription"] = "transcription"
    audio: _Audio | None = None
    include: list[Literal["item.input_audio_transcription.details"]] | None = None
    #: They are there when a client sends the session back as it got it.
    id: str | None = None
    object: str | None = None


class Update(Fields):
    type: str
    event_id: str | None = None
    session: _Session


@dataclass(frozen=True)
class Config:
    transcription: Transcription
    format: Format = field(default_factory=Format)
    turn_detection: TurnDetection | None = field(default_factory=TurnDetection)
    has_details: bool = False

    def updated(self, update: Update) -> "Config":
        """What the update leaves out stays as it is."""
        config, session = self, update.session
        if "include" in session.model_fields_set:
            config = replace(config, has_details=bool(session.include))
        given = session.audio and session.audio.input
        if not given:
            return config
        if given.format:
            if (
                "rate" in given.format.model_fields_set
                and given.format.rate != given.format.sample_rate
            ):
                raise refusal("session.audio.input.format.rate", f"G.711 has {_G711_RATE}")
            config = replace(config, format=given.format)
        if given.transcription:
            changes = given.transcription.model_dump(exclude_unset=True)
            config = replace(config, transcription=self.transcription.model_copy(update=changes))
        if "turn_detection" in given.model_fields_set:
            config = replace(config, turn_detection=given.turn_detection)
        return config

    def body(self, session_id: str) -> dict[str, Any]:
        detection = self.turn_detection
        given = {
            "format": self.format.model_dump(
                exclude={"rate"} if self.format.type in _G711 else None
            ),
            "transcription": self.transcription.model_dump(exclude_none=True),
            "turn_detection": detection and detection.model_dump(exclude_none=True),
        }
        names = {"type": "transcription", "object": "realtime.transcription_session"}
        include = [DETAILS] * self.has_details
        return {**names, "id": session_id, "audio": {"input": given}, "include": include}
