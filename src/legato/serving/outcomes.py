"""How a request ends: an error is answered, and each outcome is counted and logged."""

import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from legato.serving.admission import ClientLeft
from legato.serving.errors import ApiError, log
from legato.serving.metrics import Metrics
from legato.serving.responses import event

# The status with which nginx logs a client that left.
_LEFT = 499
_STATUS_OF = {"websocket.accept": 101, "websocket.close": 403}
# They are asked every few seconds.
_UNLOGGED = ("/health", "/metrics")


class Outcomes:
    """Only a path among `routes` is named, since any other could hold anything."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        status, start = 0, time.perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status
            status = status or message.get("status") or _STATUS_OF[message["type"]]
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except ClientLeft:
            status = _LEFT
        except Exception as raised:
            error, has_begun = ApiError.of(raised), bool(status)
            status = error.status
            await (_end(error, scope, send) if has_begun else _refuse(error, scope, receive, send))
        finally:
            seconds = time.perf_counter() - start
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status or _LEFT).inc()
            self._metrics.seconds.labels(route).observe(seconds)
            if route not in _UNLOGGED:
                log.info("%s %d %.0f ms", route, status or _LEFT, seconds * 1e3)


async def _refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", ()):
        await error.response()(scope, receive, send)
    else:
        await send({"type": "websocket.close"})


async def _end(error: ApiError, scope: Scope, send: Send) -> None:
    """Only an event stream can fail once it has begun. The server closes a WebSocket itself."""
    if scope["type"] == "http":
        body = event({"type": "error", "error": error.fields}).encode()
        await send({"type": "http.response.body", "body": body})
