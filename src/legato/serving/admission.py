"""How much is let in, and ending the work of a client that has left."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from legato.serving.catalog import Catalog
from legato.serving.errors import ApiError
from legato.serving.settings import Limits

# A context of a million tokens fits.
_MAX_JSON_MIB = 16
# A body that pauses for so long gives up its place.
_MAX_PAUSE_SECONDS = 60
_CLEANUP = "legato.cleanup"


class ClientLeft(Exception):
    pass


def at_end(connection: HTTPConnection, callback: Callable[[], object]) -> None:
    """Call it however the request ends."""
    connection.scope[_CLEANUP].callback(callback)


class Admission:
    """`running` counts the requests and sessions, by the type of their scope."""

    def __init__(
        self, app: ASGIApp, limits: Limits, catalog: Catalog, running: Counter[str]
    ) -> None:
        self._app, self._limits, self._catalog, self._running = app, limits, catalog, running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if scope.get("path", "").startswith("/v1/") and not self._catalog.is_warm:
            raise ApiError("the models are still warming up", status=503, code="warming_up")
        if kind != "websocket" and scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        most = self._limits.requests if kind == "http" else self._limits.sessions
        if self._running[kind] >= most:
            what = "requests" if kind == "http" else "live sessions"
            problem = f"the server has its limit of {most} {what} under way; try again"
            raise ApiError(problem, status=429, code="server_overloaded")
        self._running[kind] += 1
        try:
            with contextlib.ExitStack() as scope[_CLEANUP]:
                if kind == "http":
                    await self._request(scope, receive, send)
                else:
                    await self._app(scope, receive, send)
        finally:
            self._running[kind] -= 1

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_upload = scope["path"].startswith("/v1/audio/")
        exchange = _Exchange(receive, send, self._limits.upload_mib if is_upload else _MAX_JSON_MIB)
        if (length := Headers(scope=scope).get("content-length", "")).isdecimal():
            exchange.require_room(int(length[:30]))
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            if exchange.has_left and not exchange.task.uncancel():
                raise ClientLeft from None
            raise
        finally:
            exchange.stop_watching()


class _Exchange:
    """It bounds a body. After that it watches the client, and cancels the handler if that goes."""

    def __init__(self, receive: Receive, send: Send, most_mib: int) -> None:
        self._receive, self._send, self._most_mib, self._received = receive, send, most_mib, 0
        task = asyncio.current_task()
        assert task
        self.task, self.has_left = task, False
        self._watching: asyncio.Task[None] | None = None

    def require_room(self, nbytes: int) -> None:
        if nbytes > self._most_mib << 20:
            problem = f"the request is over the limit of {self._most_mib} MiB"
            raise ApiError(problem, status=413, code="request_too_large")

    async def receive(self) -> Message:
        if self._watching:
            await asyncio.Future()
        try:
            async with asyncio.timeout(_MAX_PAUSE_SECONDS):
                message = await self._receive()
        except TimeoutError:
            problem = f"nothing of the request came for {_MAX_PAUSE_SECONDS} s"
            raise ApiError(problem, status=408, code="request_timeout") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        self._received += len(message.get("body", b""))
        self.require_room(self._received)
        if not message.get("more_body"):
            self._watching = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.stop_watching()
        await self._send(message)

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.has_left = True
        self.task.cancel()
