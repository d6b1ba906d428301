"""JSON bodies and server-sent events."""

import json
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

#: Escapes keep it ASCII, so that no text can end an event's line or fail to encode.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def event(body: Any) -> str:
    return f"data: {to_json(body)}\n\n"


def event_stream(events: AsyncIterator[str]) -> Response:
    # The second header is for nginx, which would hold the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
