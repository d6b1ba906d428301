"""`/v1/audio/transcriptions` and `/v1/audio/translations`"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from legato.models import Segment, Transcript
from legato.serving.admission import at_end
from legato.serving.errors import ApiError, blaming, refusal
from legato.serving.fields import only
from legato.serving.responses import event, event_stream
from legato.serving.service import Service, on_this_loop
from legato.serving.speech import bodies
from legato.serving.speech.options import Hints, Prompt, checked
from legato.serving.speech.uploads import Upload
from legato.speech.pipeline import CLIP_SECONDS
from legato.speech.scripts import joined

T = TypeVar("T")

_LISTS = {"include", "keywords", "languages", "timestamp_granularities"}
_MAX_FIELD_BYTES = 100_000


class _Form(Hints):
    model: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    #: As at OpenAI, 0 lets the model try higher ones on a loop.
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    stream: bool = False
    chunking_strategy: Annotated[str | None, only("auto")] = None
    chunking_type: Annotated[str | None, only("server_vad")] = Field(
        None, alias="chunking_strategy[type]"
    )
    include: list[Literal["subtitles"]] = Field(default_factory=list)
    #: These two are speaches'.
    hotwords: Prompt | None = None
    vad_filter: bool = True

    def options(self) -> dict[str, tuple[str, Any]]:
        given = super().options()
        if self.hotwords:
            given["hotwords"] = "hotwords", [*(self.keywords or ()), *self.hotwords.split(",")]
        if self.temperature:
            given["temperature"] = "temperature", self.temperature
        if "word" in self.timestamp_granularities:
            if self.response_format != "verbose_json":
                raise refusal("timestamp_granularities", "words need verbose_json")
            given["timestamp_granularities"] = "word_timestamps", True
        if self.include and not (self.stream or self.response_format.endswith("json")):
            raise refusal("include", "it needs a stream, or a response_format with JSON")
        if self.stream and self.response_format not in ("json", "text"):
            raise refusal("stream", "it needs a response_format of json or text")
        return given


async def transcriptions(request: Request) -> Response:
    return await _transcribe(request, {})


async def translations(request: Request) -> Response:
    return await _transcribe(request, {"model": ("task", "translate")})


async def _transcribe(request: Request, task: dict[str, tuple[str, Any]]) -> Response:
    service = Service.of(request)
    parts = await _parts(request)
    upload = _upload(request, parts, service.settings.limits.audio_seconds)
    form = _Form.read(_fields(parts))
    name, model = service.catalog.recognizer(form.model)
    given = task | form.options()
    events: asyncio.Queue[Segment | Transcript | BaseException] = asyncio.Queue()
    put = on_this_loop(events.put_nowait)

    def tell(news: Any) -> None:
        if form.stream or not isinstance(news, Segment):
            put(news)

    def prepare(samples: Any) -> tuple[dict[str, Any], Any]:
        options = checked(model, given)
        with blaming("file"):
            return options, upload.audio() if samples is None else samples

    async def next_event() -> Segment | Transcript:
        if isinstance(news := await events.get(), BaseException):
            with blaming("file"):
                raise news
        if isinstance(news, Transcript):
            service.metrics.audio_seconds.labels(name).inc(news.duration)
        return news

    def extras(transcript: Transcript) -> dict[str, Any]:
        return bodies.extras(transcript, upload.warnings, "subtitles" in form.include)

    def whole(transcript: Transcript) -> Response:
        granularities = form.timestamp_granularities or ["segment"]
        return bodies.response(transcript, form.response_format, granularities, extras(transcript))

    async def streamed(news: Segment | Transcript) -> AsyncIterator[str]:
        last = ""
        while isinstance(news, Segment):
            delta = joined([last, news.text])[len(joined([last])) :]
            last = news.text if delta else last
            times = {"start": news.start, "end": news.end, "channel": news.channel}
            yield event({"type": "transcript.text.delta", "delta": delta, **times})
            news = await next_event()
        more = await _formatted(extras, news)
        yield event({"type": "transcript.text.done", "text": news.text, **more})

    samples = upload.plain_samples()
    # Decoding would hold up the event loop, and so would the trie of many hotwords.
    is_slow = samples is None or any(option == "hotwords" for option, _ in given.values())
    options, audio = await asyncio.to_thread(prepare, samples) if is_slow else prepare(samples)
    at_end(request, model.submit(audio, tell, vad=form.vad_filter, **options).cancel)
    first = await next_event()
    if form.stream:
        return event_stream(streamed(first))
    assert isinstance(first, Transcript)
    return await _formatted(whole, first)


async def _formatted(write: Callable[[Transcript], T], transcript: Transcript) -> T:
    """Hours of subtitles would hold up the event loop."""
    if transcript.duration > CLIP_SECONDS:
        return await asyncio.to_thread(write, transcript)
    return write(transcript)


async def _parts(request: Request) -> FormData:
    try:
        return await request.form(max_files=1, max_part_size=_MAX_FIELD_BYTES)
    except HTTPException as error:  # It does not say which part is at fault.
        rule = f"Only file may have a filename, and must; others take {_MAX_FIELD_BYTES} bytes."
        raise ApiError(f"the form cannot be read: {error.detail} {rule}") from None


def _upload(request: Request, parts: FormData, max_seconds: float) -> Upload:
    if not isinstance(part := parts.get("file"), UploadFile):
        for _, other in parts.multi_items():
            if isinstance(other, UploadFile):
                other.file.close()
        problem = "send the audio itself, as a part of multipart/form-data that has a filename"
        raise refusal("file", problem, "missing_required_parameter")
    upload, loop = Upload(part.file, part.filename, max_seconds), asyncio.get_running_loop()
    at_end(request, lambda: upload.is_closed or loop.run_in_executor(None, upload.close))
    return upload


def _fields(parts: FormData) -> dict[str, Any]:
    """An empty field is one that was left out."""
    fields: dict[str, Any] = {}
    for key, value in parts.multi_items():
        if isinstance(value, str) and value:
            name = key.removesuffix("[]")
            fields[name] = [*fields.get(name, ()), value] if name in _LISTS else value
    return fields
