"""One client's events, taken in order. It never waits, but goes on when the model has stepped."""

import binascii
import functools
import json
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from legato.models import LiveStream
from legato.serving.errors import ApiError, blaming, refusal
from legato.serving.realtime.appended import Appended
from legato.serving.realtime.config import Config, Transcription, Update
from legato.serving.realtime.turns import Turns
from legato.serving.responses import new_id, to_json
from legato.serving.service import Service, on_this_loop
from legato.serving.speech.options import checked

_WITHIN = "session.audio.input.transcription."
# A stream is given each append as `push` would be, so its text does not depend on timing. Only once
# it is so far behind the clock does it catch up, with larger steps of about so many seconds.
_LATE_SECONDS, _CATCH_UP_SECONDS = 1, 10
# What an event other than audio counts for in `queued_bytes`, beside its text.
_EVENT_BYTES = 4096


class Session:
    """`changed` is called whenever it has got further, and so may have put events in `outbox`."""

    def __init__(self, service: Service, model: str | None, changed: Callable[[], None]) -> None:
        self._service, self._changed, self._id = service, changed, new_id("sess_")
        self.outbox: deque[str] = deque()
        #: Audio, or else an action and what it counts for.
        self._queue: deque[Appended | tuple[Callable[[], None], int]] = deque()
        self.queued_bytes = 0
        self._stream: LiveStream | None = None
        self._opened_at = 0.0
        #: The samples that the stream has had, and the bytes that are worth pushing next.
        self._pushed = self._wanted_bytes = 0
        #: While the stream is closing, whether its item is committed even if it has no text.
        self._commit: bool | None = None
        self._on_step = on_this_loop(self._advance)
        self._turns = Turns(self._emit, Config(Transcription(model=model)))
        self._configure(self._turns.config)
        self._emit("session.created", session=self._turns.config.body(self._id))

    @property
    def is_idle(self) -> bool:
        return not self._queue and self._commit is None

    def receive(self, text: str | None) -> None:
        event_id = None
        try:
            event = _parsed(text)
            event_id = given if isinstance(given := event.get("event_id"), str) else None
            _require_known_fields(event)
            if event.get("type") == "input_audio_buffer.append":
                return self._append(event)
            action = self._action(event)
        except ApiError as error:
            action = functools.partial(_raise, error)
        self._then(functools.partial(self._try, action, event_id), len(text or ""))

    def finish(self) -> None:
        """Give the text of all the audio so far."""
        self._then(functools.partial(self._close_stream, commits=False), 0)

    def cancel(self) -> None:
        self._queue.clear()
        self._drop_stream()

    def _action(self, event: dict[str, Any]) -> Callable[[], None]:
        match event.get("type"):
            case "session.update":
                return functools.partial(self._update, Update.read(event))
            case "input_audio_buffer.commit":
                return self._commit_buffer
            case "input_audio_buffer.clear":
                return self._clear
        kinds = "session.update, and input_audio_buffer's append, commit and clear"
        raise refusal("type", f"a transcription session takes only {kinds}")

    def _append(self, event: dict[str, Any]) -> None:
        try:
            data = binascii.a2b_base64(event["audio"], strict_mode=True)
        except (KeyError, TypeError, ValueError):
            raise refusal("audio", "it must be text in base64") from None
        if not (self._queue and isinstance(audio := self._queue[-1], Appended)):
            self._queue.append(audio := Appended())
        self.queued_bytes -= audio.nbytes
        audio.add(data)
        self.queued_bytes += audio.nbytes
        # Most pieces complete no step, and to store them here is far cheaper than to push them.
        if len(audio) >= self._wanted_bytes:
            self._advance()

    def _then(self, action: Callable[[], None], size: int) -> None:
        self._queue.append((action, size + _EVENT_BYTES))
        self.queued_bytes += size + _EVENT_BYTES
        self._advance()

    def _try(self, action: Callable[[], None], event_id: str | None) -> None:
        try:
            action()
        except ApiError as error:
            self._emit("error", error={**error.fields, "event_id": event_id})

    def _advance(self) -> None:
        while True:
            try:
                if not self._step():
                    break
            except Exception as error:
                self._emit("error", error=ApiError.of(error).fields)
                self._drop_stream()
        self._changed()

    def _step(self) -> bool:
        """Whether there may be more to do now."""
        if stream := self._stream:
            self._turns.add(stream.poll(), stream.heard)
        if stream and self._commit is not None:
            if stream.heard < math.inf:
                return False
            self._end_stream(self._commit or self._turns.has_text)
        if not self._queue:
            return False
        given = self._pushed / self._turns.config.format.sample_rate
        is_late = bool(stream) and time.monotonic() - self._opened_at - given > _LATE_SECONDS
        if stream and stream.is_busy and (not is_late or stream.backlog > _CATCH_UP_SECONDS):
            return False
        if isinstance(head := self._queue[0], Appended):
            return self._push(head, is_late)
        self._queue.popleft()
        self.queued_bytes -= head[1]
        head[0]()
        return True

    def _push(self, audio: Appended, is_late: bool) -> bool:
        form, is_followed = self._turns.config.format, len(self._queue) > 1
        if len(audio) < max(self._wanted_bytes, form.sample_bytes) and not is_followed:
            return False
        least = _CATCH_UP_SECONDS * form.sample_rate * form.sample_bytes * is_late
        self.queued_bytes -= audio.nbytes
        piece = audio.take(least or self._wanted_bytes, form.sample_bytes)
        if not piece:
            self._queue.popleft()
            return True
        self.queued_bytes += audio.nbytes
        stream = self._stream = self._stream or self._open()
        self._pushed += (count := len(piece) // form.sample_bytes)
        self._turns.add(stream.push(form.samples(piece), wait=False), stream.heard)
        self._wanted_bytes = stream.samples_wanted * form.sample_bytes
        self._service.metrics.audio_seconds.labels(self._name).inc(count / form.sample_rate)
        return bool(audio) or is_followed

    def _open(self) -> LiveStream:
        stream: LiveStream = self._model.live(
            self._turns.config.format.sample_rate, **self._options
        )
        stream.on_step, self._opened_at = self._on_step, time.monotonic()
        return stream

    def _update(self, update: Update) -> None:
        """A stream cannot change its model, options or format, so its text is finished first."""
        old, new = self._turns.config, self._turns.config.updated(update)
        self._check(new)
        if self._stream and (new.format, new.transcription) != (old.format, old.transcription):
            self._queue.appendleft((functools.partial(self._update, update), 0))
            return self._close_stream(commits=False)
        self._configure(new)
        self._emit("session.updated", session=self._turns.config.body(self._id))

    def _check(self, config: Config) -> tuple[str, Any, dict[str, Any]]:
        name, model = self._service.catalog.recognizer(config.transcription.model)
        options = checked(model, config.transcription.options(), _WITHIN)
        with blaming(_WITHIN + "keywords"):
            model.check(**options)
        return name, model, options

    def _configure(self, config: Config) -> None:
        self._name, self._model, self._options = self._check(config)
        config.transcription.model = config.transcription.model or self._name
        self._turns.config = config

    def _commit_buffer(self) -> None:
        if not self._stream:
            problem = "no audio was appended since the last commit"
            raise ApiError(problem, code="input_audio_buffer_commit_empty")
        self._close_stream(commits=True)

    def _clear(self) -> None:
        self._drop_stream()
        self._emit("input_audio_buffer.cleared")

    def _close_stream(self, commits: bool) -> None:
        if self._stream:
            self._commit = commits
            self._turns.add(self._stream.close(wait=False), self._stream.heard)

    def _drop_stream(self) -> None:
        if self._stream:
            self._stream.cancel()
        self._end_stream(commits=False)

    def _end_stream(self, commits: bool) -> None:
        self._turns.end_stream(self._pushed / self._turns.config.format.sample_rate, commits)
        self._stream, self._commit, self._pushed, self._wanted_bytes = None, None, 0, 0

    def _emit(self, kind: str, /, **fields: Any) -> None:
        self.outbox.append(to_json({"type": kind, "event_id": new_id("event_"), **fields}))


def _parsed(text: str | None) -> dict[str, Any]:
    try:
        if isinstance(event := json.loads(text or ""), dict):
            return event
    except (ValueError, RecursionError):
        pass
    raise ApiError("an event must be a JSON object, in a text frame", code="invalid_json")


def _require_known_fields(event: dict[str, Any]) -> None:
    """Those of `session.update` are `Update`'s to check."""
    kind = str(event.get("type"))
    if kind.startswith("input_audio_buffer."):
        known = {"type", "event_id", "audio" if kind.endswith(".append") else "type"}
        for name in sorted(event.keys() - known):
            raise refusal(name[:80], "this server has no such field", "unknown_parameter")


def _raise(error: ApiError) -> None:
    raise error
