"""From a live stream's words to the items of a conversation, and their events."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from legato.models import Update, Word
from legato.serving.realtime.config import Config
from legato.serving.responses import new_id

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
# With turn detection, speech that never pauses is cut into items of about so many seconds.
_LONGEST_TURN = 60


class Turns:
    """Deltas are final text, so they come before their item is committed, and never change.

    `emit` takes an event's type and its fields. Times count from the start of the session.
    """

    def __init__(self, emit: Callable[..., None], config: Config) -> None:
        self._emit, self.config = emit, config
        #: Where the stream started.
        self._offset = 0.0
        self._previous: str | None = None
        self._partial: Sequence[Word] = ()
        self._end: float
        self._begin(0)

    def add(self, updates: Sequence[Update], heard: float) -> None:
        """`heard` is how many seconds of the stream they cover."""
        for update in updates:
            self._partial = () if update.is_final else update.words
            words: list[Word] = []
            for word in update.words if update.is_final else ():
                if self._ends_before(word.start) or self._is_too_long(word):
                    self._send(words)
                    words = []
                    self._complete(self._end)
                self._start_if_new(word)
                words.append(word)
                self._end = self._offset + word.end
            self._send(words)
        if heard < math.inf and self._ends_before(
            self._partial[0].start if self._partial else heard
        ):
            self._complete(self._end)
        if updates and self.config.has_details:
            self._delta("", partial="".join(word.text for word in self._partial))

    def end_stream(self, seconds: float, commits: bool) -> None:
        """The stream lasted so long. Without a commit, any item that it had begun is dropped."""
        self._offset += seconds
        if commits:
            self._complete(self._offset)
        self._partial = ()
        self._begin(self._offset)

    @property
    def has_text(self) -> bool:
        return self._first is not None

    def _begin(self, since: float) -> None:
        self._id, self._texts, self._since = new_id("item_"), list[str](), since
        #: The start of its first word, and the end of its last.
        self._first: float | None = None
        self._end = since

    def _ends_before(self, seconds: float) -> bool:
        detection = self.config.turn_detection
        pause = round(1000 * (self._offset + seconds - self._end))
        return bool(detection and self.has_text and pause >= max(detection.silence_duration_ms, 1))

    def _is_too_long(self, word: Word) -> bool:
        is_detected = self.config.turn_detection and self._first is not None
        return bool(is_detected) and self._offset + word.start - (self._first or 0) > _LONGEST_TURN

    def _start_if_new(self, word: Word) -> None:
        if self._first is not None:
            return
        self._first = self._offset + word.start
        if detection := self.config.turn_detection:
            start = max(1000 * self._first - detection.prefix_padding_ms, 1000 * self._since)
            fields = {"audio_start_ms": round(start), "item_id": self._id}
            self._emit("input_audio_buffer.speech_started", **fields)

    def _send(self, words: Sequence[Word]) -> None:
        if not words:
            return
        text, details = "".join(word.text for word in words), dict[str, Any]()
        self._texts.append(text if self._texts else text.lstrip())
        if self.config.has_details:
            times = (
                {"word": x.text, "start": self._offset + x.start, "end": self._offset + x.end}
                for x in words
            )
            details["words"] = list(times)
        self._delta(self._texts[-1], **details)

    def _delta(self, text: str, **details: Any) -> None:
        place = {"item_id": self._id, "content_index": 0}
        self._emit(f"{_TRANSCRIPTION}.delta", **place, delta=text, **details)

    def _complete(self, until: float) -> None:
        emit, own, previous = self._emit, self._id, self._previous
        if self.config.turn_detection and self.has_text:
            end = round(1000 * self._end)
            emit("input_audio_buffer.speech_stopped", audio_end_ms=end, item_id=own)
        emit("input_audio_buffer.committed", item_id=own, previous_item_id=previous)
        item = {"id": own, "object": "realtime.item", "type": "message", "role": "user"}
        item_body = {**item, "status": "completed", "content": [{"type": "input_audio"}]}
        for kind in ("added", "done"):
            emit(f"conversation.item.{kind}", item=item_body, previous_item_id=previous)
        usage = {"type": "duration", "seconds": max(until - self._since, 0)}
        fields = {"content_index": 0, "transcript": "".join(self._texts), "usage": usage}
        emit(f"{_TRANSCRIPTION}.completed", item_id=own, **fields)
        self._previous = own
        self._begin(until)
